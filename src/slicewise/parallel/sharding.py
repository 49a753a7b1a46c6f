"""Logical axes to shardings, on the mesh in use."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from slicewise.spec.axes import mesh_axes
from slicewise.spec.errors import InputError
from slicewise.spec.kernels import KERNELS, Kernels

Function = TypeVar("Function", bound=Callable[..., Any])


def degrees() -> dict[str, int]:
    """The mesh's axes, less those that an enclosing `shard_map` has taken."""
    return _axes_of_type(AxisType.Explicit)


def in_use(axes: Sequence[str]) -> tuple[str, ...]:
    """Those of these mesh axes that have more than one device."""
    return tuple(axis for axis in axes if degrees().get(axis, 1) > 1)


def _axes_of_type(kind: AxisType) -> dict[str, int]:
    mesh = jax.sharding.get_abstract_mesh()
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return {name: size for name, size in mesh.shape.items() if kinds[name] == kind}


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


def between_blocks(x: Array) -> Array:
    """[batch, seq, width] with a part of each sequence on each device along `tensor`, so that norms
    and residuals need no exchange (arXiv 2205.05198)."""
    return shard(x, "batch", "tokens", None)


def summable(array: Array) -> Array:
    """For an array whose gradient `shard_map` will add up over devices, as it does for one that is
    copied or gathered. In bf16, that sum crashes XLA's CPU compiler."""
    return (
        array if kernels().native_bfloat16 or array.dtype != "bfloat16" else array.astype("float32")
    )


def fenced(arrays: Any) -> Any:
    """For the two ends of a turn of an outer loop. Otherwise the compiler moves work into the turn
    before, which holds two turns' activations at once, and loses count of the turns."""
    return jax.lax.optimization_barrier(arrays) if kernels().overlaps_loop_turns else arrays


def per_device(
    kernel: Callable[..., Any], out_specs: Any, every_axis: bool = False, scatters: bool = False
) -> Callable[..., Any]:
    """Run `kernel` on each device's own part of its arguments, as they are laid out.

    Axes of size 1 are left out, or the backward pass would run collectives over them. Pallas
    kernels need `every_axis` all the same, and so does JAX 0.11 for a kernel that `scatters`.
    """
    every_axis = every_axis or (scatters and jax.sharding.get_abstract_mesh().size > 1)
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


def on_each_device(kernel: Callable[..., Any], out_specs: Any, *trees: Any, **how: bool) -> Any:
    """`per_device`, called on arguments that are pytrees."""
    arrays, tree = jax.tree.flatten(trees)
    return per_device(lambda *own: kernel(*jax.tree.unflatten(tree, own)), out_specs, **how)(
        *arrays
    )


def as_on_one_device(function: Callable[[], Any], is_plugin: bool = True) -> Any:
    """Run code that was written with no mesh in mind.

    With explicit axes, much plain JAX fails to type, such as indexing a table. A plugin's function
    then runs again with the compiler laying out its arrays. These are split by rows alone, since
    the compiler can crash on more. They come in through `for_plugin`, and our functions that it
    calls are `sharded`. The function must have no effect that a second call doesn't undo.
    """
    try:
        return function()
    except Exception as error:
        alone = max(degrees().values(), default=1) == 1
        if alone or not is_plugin or isinstance(error, InputError):
            raise
    with _with_axis_type(degrees(), AxisType.Auto):
        return function()


def for_plugin(tree: Any, rows: str | None = None) -> Any:
    """Its arrays as `as_on_one_device` needs them. `rows` is their first axis, if it is split."""
    if not (automatic := _axes_of_type(AxisType.Auto)):
        return tree
    with _with_axis_type(automatic, AxisType.Explicit):
        tree = _by_rows(tree, rows)
    return _laid_out(tree, [])


def sharded(*axes: str | None) -> Callable[[Function], Function]:
    """For a function of ours that a plugin calls. Its arrays are given these first axes."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not (automatic := _axes_of_type(AxisType.Auto)):
                return function(*arguments, **keywords)
            with _with_axis_type(automatic, AxisType.Explicit):
                by_rows = _by_rows((arguments, keywords), axes[0])
                arguments, keywords = _laid_out(by_rows, axes)
                result = function(*arguments, **keywords)
            return for_plugin(result, axes[0])

        return call

    return decorate


def _with_axis_type(axes: Collection[str], kind: AxisType) -> AbstractContextManager[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(axes, kind)))


def _by_rows(tree: Any, rows: str | None) -> Any:
    """Over the tensor axis too. Inside a `shard_map`, XLA aborts on indexing rows that are split
    along one axis and copied along another, so there they are split along all or none."""
    mesh = degrees()

    def one(x: Any) -> Any:
        if not (isinstance(x, Array) and x.ndim and rows):
            return _laid_out(x, [])
        axes, tensor = mesh_axes(rows, len(x), mesh), mesh.get("tensor", 1)
        if tensor > 1 and len(x) // math.prod(mesh[name] for name in axes) % tensor == 0:
            axes += ("tensor",)
        elif tensor > 1 and _axes_of_type(AxisType.Manual):
            axes = ()
        return jax.sharding.reshard(x, PartitionSpec(axes or None, *[None] * (x.ndim - 1)))

    return jax.tree.map(one, tree)


def _laid_out(tree: Any, axes: Sequence[str | None]) -> Any:
    def one(x: Any) -> Any:
        return shard(x, *[*axes, *[None] * x.ndim][: x.ndim]) if isinstance(x, Array) else x

    return jax.tree.map(one, tree)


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
