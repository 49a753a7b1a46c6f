"""An item of an Orbax checkpoint, read and written with TensorStore, on a disk or in a bucket.

`_METADATA` lists the leaves of a tree. Each array is in Zarr, under its keys joined by dots, in a
key-value store (OCDBT) that packs many chunks in a file. Each host writes a store of its own, and
the item's store points into those. Orbax itself can't reach S3, and is slow to import.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts

from slicewise.files.bucket import BucketPath
from slicewise.files.kvstores import kvstore
from slicewise.files.paths import AnyPath, write_whole

Keys = tuple[int | str, ...]  # from a tree's root to a leaf; an int is a position in a sequence
_FILE_BYTES = 400 * 2**20  # a bucket takes a file in one request
_EMPTY_TYPES: dict[type, str] = {dict: "Dict", list: "List", tuple: "Tuple"}  # others are "None"


class HostArray(NamedTuple):
    """What one host writes of an array: blocks of a grid that all hosts agree on."""

    shape: tuple[int, ...]
    dtype: np.dtype
    block_shape: tuple[int, ...]
    blocks: Sequence[tuple[tuple[int, ...], np.ndarray]]  # each with the index of its first corner


def array_name(keys: Keys) -> str:
    return ".".join(map(str, keys))


def host_folder(item: AnyPath, host: int) -> AnyPath:
    return item / f"ocdbt.process_{host}"


class Reader:
    def __init__(self, item: AnyPath) -> None:
        metadata = json.loads((item / "_METADATA").read_bytes())
        self.names = [
            array_name(tuple(key["key"] for key in leaf["key_metadata"]))
            for leaf in metadata["tree_metadata"].values()
            if leaf["value_metadata"]["value_type"] not in ("None", *_EMPTY_TYPES.values())
        ]
        packed = metadata.get("use_ocdbt", (item / "manifest.ocdbt").exists())
        self._store = ts.KvStore.open(_ocdbt(item) if packed else _files(item)).result()
        self._spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            # Older checkpoints leave out chunks of zeros. In newer ones, a missing chunk is lost.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
        }

    def open(self, name: str) -> "ts.Future[ts.TensorStore]":
        """No values are read until they are asked for."""
        return ts.open(self._spec, kvstore=self._store / f"{name}/", read=True, open=True)


def write_host(item: AnyPath, host: int, leaves: Mapping[Keys, Any]) -> None:
    """One host's blocks of the leaves that are a `HostArray`. The others are empty nodes."""
    transaction = ts.Transaction(atomic=True)  # one commit, and so few files and one error
    store = _open_to_write(host_folder(item, host)).with_transaction(transaction)
    writes = []
    for keys, leaf in leaves.items():
        if not isinstance(leaf, HostArray):
            continue
        # Compression would take a core for seconds, to save a few percent of float32.
        metadata = {"shape": leaf.shape, "chunks": _chunk_shape(leaf), "compressor": None}
        spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
        own = store / f"{array_name(keys)}/"
        array = ts.open(spec, kvstore=own, dtype=leaf.dtype, create=True).result()
        for corner, values in leaf.blocks:
            index = tuple(slice(n, n + size) for n, size in zip(corner, values.shape, strict=True))
            writes.append(array[index].write(values, can_reference_source_data_indefinitely=True))
    for write in writes:
        write.result()
    transaction.commit_sync()


def finish_item(item: AnyPath, hosts: int, leaves: Mapping[Keys, Any]) -> None:
    """On one host, once all have written. Only references to their chunks are copied."""
    context, transaction = ts.Context(), ts.Transaction(atomic=True)
    merged = _open_to_write(item, context).with_transaction(transaction)
    stores = [ts.KvStore.open(_ocdbt(host_folder(item, n)), context=context) for n in range(hosts)]
    for copy in [store.result().experimental_copy_range_to(merged) for store in stores]:
        copy.result()
    transaction.commit_sync()
    tree = {str(tuple(map(str, keys))): _describe(keys, leaf) for keys, leaf in leaves.items()}
    metadata = {
        "tree_metadata": tree,
        "use_ocdbt": True,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    write_whole(item / "_METADATA", json.dumps(metadata).encode())


def _describe(keys: Keys, leaf: Any) -> dict[str, Any]:
    """An array is listed as NumPy's, so that Orbax needs no mesh to read it, and takes any."""
    empty = not isinstance(leaf, HostArray)
    return {
        "key_metadata": [{"key": str(k), "key_type": 1 if isinstance(k, int) else 2} for k in keys],
        "value_metadata": {
            "value_type": _EMPTY_TYPES.get(type(leaf), "None") if empty else "np.ndarray",
            "skip_deserialize": empty,
        },
    }


def _chunk_shape(array: HostArray) -> list[int]:
    """It divides a block, so no two hosts write one chunk, and is halved until it fits a file."""
    chunk = list(array.block_shape)
    for axis in range(len(chunk)):
        while chunk[axis] % 2 == 0 and math.prod(chunk) * array.dtype.itemsize > _FILE_BYTES:
            chunk[axis] //= 2
    return chunk


def _files(folder: AnyPath) -> dict[str, Any]:
    if isinstance(folder, BucketPath):
        return kvstore(f"{folder}/")
    # Each file has one writer and no reader before the checkpoint is whole, so it needs no lock.
    return {"driver": "file", "path": f"{folder}/", "file_io_locking": {"mode": "non_atomic"}}


def _ocdbt(folder: AnyPath) -> dict[str, Any]:
    spec: dict[str, Any] = {"driver": "ocdbt", "base": _files(folder)}
    spec["cache_pool"] = {"total_bytes_limit": 10**8}  # for the index
    if isinstance(folder, BucketPath):  # neighbouring chunks are fetched in one request
        spec["experimental_read_coalescing_threshold_bytes"] = 10**6
        spec["experimental_read_coalescing_merged_bytes"] = _FILE_BYTES
        spec["experimental_read_coalescing_interval"] = "1ms"
    return spec


def _open_to_write(folder: AnyPath, context: ts.Context | None = None) -> ts.KvStore:
    """With Orbax's settings: Zarr's metadata inside the index, and the index in one node."""
    config = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
    settings = {
        "config": config | {"manifest_kind": "single"},
        "assume_config": True,
        "target_data_file_size": _FILE_BYTES,
    }
    return ts.KvStore.open(_ocdbt(folder) | settings, context=context).result()
