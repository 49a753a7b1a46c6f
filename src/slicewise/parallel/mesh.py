"""The mesh, and batches placed on it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AxisType, Mesh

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


def describe_batch(mesh: Mesh, examples: int, example: Any) -> Any:
    """For any pytree of arrays. Only their first axis is split, so an example stays together."""

    def one(x: Any) -> jax.ShapeDtypeStruct:
        axes, dtype = ("examples", *[None] * np.ndim(x)), np.asarray(x).dtype
        return described(mesh, axes, (examples, *np.shape(x)), canonicalize_dtype(dtype))

    return jax.tree.map(one, example)


def own_examples(like: Any) -> list[int]:
    """Those of a batch that this host's devices hold."""
    first = jax.tree.leaves(like)[0]
    parts = first.sharding.addressable_devices_indices_map(first.shape).values()
    return sorted({row for part in parts for row in range(first.shape[0])[part[0]]})


def on_devices(own: Any, like: Any) -> Any:
    """The whole batch, from each host's own examples."""

    def place(x: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        local = np.asarray(x, like.dtype)
        return jax.make_array_from_process_local_data(like.sharding, local, like.shape)

    return jax.tree.map(place, own, like)


def batch_reader(read: Callable[[list[int]], Any], like: Any) -> Callable[[int], Any]:
    """A function from a batch's first example to the batch. A host reads only its own examples."""
    own = own_examples(like)
    return lambda first: on_devices(read([first + row for row in own]), like)
