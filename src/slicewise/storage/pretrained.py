"""Another trainer's weights, streamed from their files to their shards on the devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from slicewise.families.source import Checkpoint, Pretrained

_ALIGNMENT = 64  # a CPU device takes over an array that is aligned so, and copies any other


def read_pretrained(
    source: Pretrained | Checkpoint, path: str, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """One parameter. The host holds one device's shard of it at a time, and reads only its own."""
    made: dict[str, jax.Array] = {}
    shards = []
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        if str(index) not in made:
            part = [slice(*cut.indices(n)[:2]) for cut, n in zip(index, like.shape, strict=True)]
            shard = _empty([cut.stop - cut.start for cut in part], like.dtype)
            source.fill(shard.view(jnp.bfloat16) if like.dtype == np.uint16 else shard, path, part)
            made[str(index)] = jax.device_put(shard, device).block_until_ready()
        shards.append(jax.device_put(made[str(index)], device))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def _empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
