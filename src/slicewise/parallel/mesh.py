"""The mesh, and batches placed on it."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from slicewise.data.batch import Batch
from slicewise.parallel.devices import Device
from slicewise.parallel.sharding import described


def make_mesh(shape: Mapping[str, int], devices: Sequence[Device]) -> Mesh:
    grid = np.array(devices).reshape(tuple(shape.values()))
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Explicit,) * len(shape))


def describe_batch(mesh: Mesh, rows: int, seq_len: int) -> Batch[jax.ShapeDtypeStruct]:
    ids, mask = (described(mesh, ("batch", None), (rows, seq_len), t) for t in (np.int32, bool))
    return Batch(ids, ids, ids, ids, mask)


def batch_reader(
    read: Callable[[list[int]], Batch[np.ndarray]], like: Batch[jax.ShapeDtypeStruct]
) -> Callable[[int], Batch[jax.Array]]:
    """A function from a batch's first example to the batch, on the devices.

    A host reads only the rows that its own devices hold.
    """
    shape, sharding = like.tokens.shape, like.tokens.sharding
    parts = sharding.addressable_devices_indices_map(shape).values()
    rows = sorted({row for part in parts for row in range(shape[0])[part[0]]})

    def batch_at(first: int) -> Batch[jax.Array]:
        local = read([first + row for row in rows])
        return Batch(*(jax.make_array_from_process_local_data(sharding, x, shape) for x in local))

    return batch_at
