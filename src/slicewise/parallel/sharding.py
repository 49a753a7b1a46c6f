"""Logical axes to shardings, on the mesh in use."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from slicewise.spec.axes import mesh_axes
from slicewise.spec.kernels import KERNELS, Kernels


def degrees() -> dict[str, int]:
    """The mesh's axes, less those that an enclosing `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return {name: size for name, size in mesh.shape.items() if kinds[name] == AxisType.Explicit}


def layout(axes: Sequence[str | None], shape: Sequence[int]) -> PartitionSpec:
    mesh = degrees()
    pairs = zip(axes, shape, strict=True)
    return PartitionSpec(*(mesh_axes(axis, size, mesh) or None for axis, size in pairs))


def layout_of(array: Array) -> PartitionSpec:
    return jax.typeof(array).sharding.spec


def names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def gather_over(array: Array, axes: Collection[str]) -> Array:
    """The same array, with copies along these mesh axes where it had shards."""
    kept = (tuple(name for name in names(entry) if name not in axes) for entry in layout_of(array))
    return jax.sharding.reshard(array, PartitionSpec(*(entry or None for entry in kept)))


def shard(array: Array, *axes: str | None) -> Array:
    return jax.sharding.reshard(array, layout(axes, array.shape))


def summable(array: Array) -> Array:
    """For an array whose gradient `shard_map` will add up over devices, as it does for one that is
    copied or gathered. In bf16, that sum crashes XLA's CPU compiler."""
    return (
        array if kernels().native_bfloat16 or array.dtype != "bfloat16" else array.astype("float32")
    )


def per_device(
    kernel: Callable[..., Any], out_specs: Any, every_axis: bool = False
) -> Callable[..., Any]:
    """Run `kernel` on each device's own part of its arguments, as they are laid out.

    Axes of size 1 are left out, or the backward pass would run collectives over them. Pallas
    kernels need `every_axis` all the same.
    """
    axes = {name for name, size in degrees().items() if size > 1 or every_axis}

    def mapped(*arrays: Array) -> Any:
        def local(*parts: Array) -> Any:
            return kernel(*(x.astype(like.dtype) for x, like in zip(parts, arrays, strict=True)))

        in_specs = tuple(layout_of(array) for array in arrays)
        split = [axes <= {name for entry in spec for name in names(entry)} for spec in in_specs]
        return jax.shard_map(
            local, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
        )(*(x if whole else summable(x) for x, whole in zip(arrays, split, strict=True)))

    return mapped if axes else kernel


def described(
    mesh: jax.sharding.Mesh, axes: Sequence[str | None], shape: Sequence[int], dtype: Any
) -> jax.ShapeDtypeStruct:
    """An array that doesn't exist yet, with the sharding that it will have on `mesh`."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        sharding = NamedSharding(mesh, layout(axes, shape))
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding)


def precision(dtype: str) -> AbstractContextManager[Any]:
    """Make float32 mean float32: left alone, TPUs multiply it as bf16 and GPUs as TF32."""
    return jax.default_matmul_precision("highest") if dtype == "float32" else nullcontext()


def device_kind() -> str:
    """Of the program being traced, which the host's own back end can't tell."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return "cpu" if device is None else device.device_kind


def kernels() -> Kernels:
    """The kernel table's row for the program being traced."""
    if (kind := device_kind()) == "cpu":
        return KERNELS["cpu"]
    return KERNELS["tpu" if kind.startswith("TPU") else "gpu"]
