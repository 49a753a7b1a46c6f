"""Orbax in a bucket. It knows only gs://, though TensorStore, which it writes with, has S3 too."""

import os
from functools import cache
from typing import Any

from etils import epath
from orbax.checkpoint._src.path import gcs_utils
from orbax.checkpoint._src.serialization import tensorstore_utils

from slicewise.files.bucket import BucketPath
from slicewise.files.clients import LONGEST_PAUSE, client, patience
from slicewise.files.places import in_bucket

_gcs_store, _normalized = gcs_utils.get_kvstore_for_gcs, tensorstore_utils._normalize_path


@cache
def teach_orbax() -> None:
    """Three private functions decide where arrays go. Small files go through our own paths."""
    epath.register_path_cls(BucketPath)
    tensorstore_utils._use_gcs_driver = in_bucket
    tensorstore_utils._normalize_path = lambda path: _normalized(path).replace("s3:/", "s3://", 1)
    gcs_utils.get_kvstore_for_gcs = _store


def _store(address: Any) -> dict[str, Any]:
    scheme, _, bucket, path = str(address).split("/", 3)
    retries = {"max_retries": int(patience() / LONGEST_PAUSE) + 3, "max_delay": f"{LONGEST_PAUSE}s"}
    if scheme == "gs:":
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            # Or Orbax would ask Google what kind of bucket it is, and TensorStore write there.
            os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
            url = emulator if "://" in emulator else f"http://{emulator}"
            os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", url)
        store = _gcs_store(address)
        return store | {"gcs_request_retries": retries} if store["driver"] == "gcs" else store
    store = {"driver": "s3", "bucket": bucket, "path": path, "s3_request_retries": retries}
    # botocore has read the endpoint from wherever AWS's tools keep it.
    found = client("s3").s3.meta
    if not found.endpoint_url.endswith(".amazonaws.com"):
        store |= {"endpoint": found.endpoint_url.rstrip("/"), "aws_region": found.region_name}
    return store
