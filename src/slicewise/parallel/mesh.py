"""The mesh, and batches placed on it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AxisType, Mesh

from slicewise.data.batch import Batch
from slicewise.parallel.devices import Device
from slicewise.parallel.sharding import described
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.config import MeshConfig
from slicewise.spec.errors import InputError
from slicewise.spec.mesh import splittable
from slicewise.spec.model import ModelConfig


def slice_of(device: Device) -> int:
    """On TPUs the slice, on GPUs the NVLink domain, and on CPUs the process."""
    if device.platform == "gpu" and len(getattr(device, "coords", ())) == 3:
        return int(device.coords[0])  # domain, host and card; an absent GPU has no other index
    index = device.process_index if device.platform == "cpu" else getattr(device, "slice_index", 0)
    return int(index or 0)


def count_slices(wanted: MeshConfig, devices: Sequence[Device]) -> int:
    """The hardware's slices. Simulated devices can be cut into as many as the config asks for."""
    sizes = Counter(map(slice_of, devices))
    if len(set(sizes.values())) > 1:
        raise InputError(
            f"the slices have from {min(sizes.values())} to {max(sizes.values())} devices; "
            "give each the same number"
        )
    if devices[0].platform == "cpu":
        asked = math.prod(map(abs, wanted.dcn.model_dump().values()))
        simulated = len(sizes) == 1 and len(devices) % asked == 0
        return wanted.slices or (asked if simulated else len(sizes))
    if wanted.slices not in (None, len(sizes)):
        raise InputError(
            f"mesh.slices={wanted.slices}, but the devices are in {len(sizes)}; "
            f"use mesh.slices={len(sizes)}, or start the other slices"
        )
    return len(sizes)


def make_mesh(shape: Mapping[str, int], devices: Sequence[Device]) -> Mesh:
    """The ICI axes follow each slice's own links, and only the DCN axes lead to other slices."""
    ici = [degree for axis, degree in shape.items() if not axis.startswith("dcn_")]
    ordered, size = sorted(devices, key=slice_of), math.prod(ici)
    slices = [
        create_device_mesh(ici, ordered[first : first + size], allow_split_physical_axes=True)
        for first in range(0, len(ordered), size)
    ]
    grid = np.stack(slices).reshape(tuple(shape.values()))
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Explicit,) * len(shape))


def inference_mesh(model: ModelConfig, devices: Sequence[Device]) -> Mesh:
    """As much tensor parallelism as the model allows, since it moves no weights."""
    tensor = math.gcd(splittable(model), len(devices))
    degrees = {"fsdp": len(devices) // tensor, "tensor": tensor}
    return make_mesh(dict.fromkeys(MESH_AXES, 1) | degrees, devices)


def describe_batch(mesh: Mesh, rows: int, seq_len: int) -> Batch[jax.ShapeDtypeStruct]:
    ids, mask = (described(mesh, ("examples", None), (rows, seq_len), t) for t in (np.int32, bool))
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
