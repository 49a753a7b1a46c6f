"""Orbax in a bucket. It knows only gs://, though TensorStore, which it writes with, has S3 too."""

from functools import cache
from typing import Any

from slicewise.files.bucket import BucketPath
from slicewise.files.clients import kvstore
from slicewise.files.places import in_bucket


@cache
def teach_orbax() -> None:
    """Three private functions decide where arrays go. Small files go through our own paths.

    They are imported here, so that an Orbax which has moved them still saves to a disk.
    """
    from etils import epath
    from orbax.checkpoint._src.path import gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    gcs_store, normalized = gcs_utils.get_kvstore_for_gcs, tensorstore_utils._normalize_path

    def store(address: Any) -> dict[str, Any]:
        ours = kvstore(str(address))
        if ours["driver"] == "gcs" and (native := gcs_store(address))["driver"] != "gcs":
            return native  # a zonal bucket, which speaks only gRPC
        return ours

    epath.register_path_cls(BucketPath)
    tensorstore_utils._use_gcs_driver = in_bucket
    tensorstore_utils._normalize_path = lambda path: normalized(path).replace("s3:/", "s3://", 1)
    gcs_utils.get_kvstore_for_gcs = store
