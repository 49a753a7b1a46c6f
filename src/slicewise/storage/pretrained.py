"""Hugging Face weights, streamed from their files to their shards on the devices."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from slicewise.families.family import Tensor
from slicewise.families.tensor_files import Stored
from slicewise.spec.parameters import Table

_ALIGNMENT = 64  # a CPU device takes over an array that is aligned so, and copies any other
_READERS = 8


def read_pretrained(
    tensors: Mapping[Tensor, Stored], table: Table, like: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """The host holds one device's shard of one parameter at a time, and reads only its own."""
    weights: dict[str, jax.Array] = {}
    with ThreadPoolExecutor(_READERS) as readers:
        for path, wanted in like.items():
            own = [tensor for tensor in tensors if path in tensor.paths]
            before = sum(
                table[other].shape[-1] for other in own[0].paths[: own[0].paths.index(path)]
            )
            made: dict[str, jax.Array] = {}
            shards = []
            for device, index in wanted.sharding.addressable_devices_indices_map(
                wanted.shape
            ).items():
                if str(index) not in made:
                    part = [
                        slice(*s.indices(n)[:2]) for s, n in zip(index, wanted.shape, strict=True)
                    ]
                    shard = _empty([s.stop - s.start for s in part], wanted.dtype)
                    part[-1] = slice(part[-1].start + before, part[-1].stop + before)
                    list(readers.map(partial(_fill, shard, part), own, map(tensors.get, own)))
                    made[str(index)] = jax.device_put(shard, device).block_until_ready()
                shards.append(jax.device_put(made[str(index)], device))
            weights[path] = jax.make_array_from_single_device_arrays(
                wanted.shape, wanted.sharding, shards
            )
    return weights


def _fill(shard: np.ndarray, part: list[slice], tensor: Tensor, stored: Stored) -> None:
    target = shard.view(jnp.bfloat16) if shard.dtype == np.uint16 else shard
    for index in tensor.place:
        if not part[0].start <= index < part[0].stop:
            return
        target, part = target[index - part[0].start], part[1:]
    if tensor.transposed:
        target, part = target.T, part[::-1]
    bits = f"u{target.itemsize}"  # NumPy transposes its own types far faster than bf16
    for first, rows in stored.chunks(part[0]):
        values = rows[(slice(None), *part[1:])].astype(target.dtype, copy=False)
        target.view(bits)[first : first + len(rows)] = values.view(bits)


def _empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
