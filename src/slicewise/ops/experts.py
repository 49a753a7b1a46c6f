"""Send each token to its experts, and add up what they return. None is ever dropped."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from slicewise.ops.grouped import grouped_matmul
from slicewise.ops.matvec import cast
from slicewise.parallel.sharding import (
    gather_over,
    kernels,
    layout_of,
    names,
    per_device,
    shard,
    summable,
)
from slicewise.spec.axes import RULES
from slicewise.spec.config import ComputeConfig

Linear = Callable[..., list[Array]]  # as `Layer.linear`


def through_experts(
    mlp: Callable[[Array, Linear], Array],
    weights: Mapping[str, Float[Array, "experts _in _out"]],
    x: Float[Array, "batch seq width"],
    chosen: Int[Array, "batch seq k"],
    gates: Float[Array, "batch seq k"],
    compute: ComputeConfig,
) -> Float[Array, "batch seq width"]:
    """The devices along `expert` pool their tokens, and each runs those that chose its experts.

    Its part of the result is added to the others', and to the other tensor-parallel parts.
    """
    layouts = {name: layout_of(weight) for name, weight in weights.items()}
    split = {axis for spec in layouts.values() for entry in spec for axis in names(entry)}
    partial_over = tuple(axis for axis in ("expert", "tensor") if axis in split)
    pooled = [gather_over(array, partial_over) for array in (x, chosen, gates)]

    def local(x: Array, chosen: Array, gates: Array, *shards: Array) -> Array:
        own = {
            name: _whole(cast(weight, x.dtype), layouts[name])
            for name, weight in zip(weights, shards, strict=True)
        }
        count = len(shards[0])
        first = jax.lax.axis_index("expert") * count if "expert" in split else 0
        flat = (array.reshape(-1, array.shape[2]) for array in (x, chosen - first, gates))
        return _on_device(mlp, own, count, compute, *flat).reshape(1, *x.shape)

    out = PartitionSpec(partial_over or None, layout_of(pooled[0])[0])
    in_pallas = compute.grouped_matmul in ("megablox", "triton")
    parts = per_device(local, out, every_axis=in_pallas)(*pooled, *weights.values())
    return shard(jax.lax.reduce_sum(parts, (0,)), "batch", None, "features")


def _whole(weight: Array, layout: PartitionSpec) -> Array:
    """Undo FSDP here, where the gradient's way back is a reduce-scatter."""
    for dimension, entry in enumerate(layout):
        if axes := tuple(axis for axis in names(entry) if axis in RULES["expert_width"]):
            gather = partial(jax.lax.all_gather, summable(weight), axes)
            if kernels().gathers_first_axis:  # or the compiler transposes the stack of all layers
                shape = (*weight.shape[:dimension], -1, *weight.shape[dimension + 1 :])
                whole = jnp.moveaxis(gather(), 0, dimension).reshape(shape)
            else:
                whole = gather(axis=dimension, tiled=True)
            weight = whole.astype(weight.dtype)
    return weight


def _on_device(
    mlp: Callable[[Array, Linear], Array],
    weights: Mapping[str, Array],
    count: int,
    compute: ComputeConfig,
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
) -> Float[Array, "tokens width"]:
    tokens, k = chosen.shape
    # Sorted by expert, with the choices of other devices' experts last.
    expert = jnp.where((chosen >= 0) & (chosen < count), chosen, count).reshape(-1)
    order = jnp.argsort(expert)
    places = jnp.argsort(order).reshape(tokens, k)
    order = order[: tokens * min(k, count)]  # a token chooses an expert once
    sizes = (expert[:, None] == jnp.arange(count)).sum(0, dtype=jnp.int32)

    def linear(rows: Array, *wanted: str) -> list[Array]:
        kernel, quantize = compute.grouped_matmul, compute.quantize
        product = partial(grouped_matmul, rows, sizes=sizes, kernel=kernel, quantize=quantize)
        return [checkpoint_name(product(weights[name]), f"expert_{name}") for name in wanted]

    outputs = mlp(_moved(x, order // k, places), linear)
    back = _moved(outputs, places.reshape(-1), order[:, None]).reshape(tokens, k, -1)
    return (back * gates[..., None]).sum(1).astype(x.dtype)


@jax.custom_vjp
def _moved(x: Array, sources: Int[Array, "new"], places: Int[Array, "old copies"]) -> Array:
    """`x[sources]`. Told where each row goes, the backward pass is a gather too, not a scatter."""
    return x.at[sources].get(mode="fill", fill_value=0)


_moved.defvjp(
    lambda x, sources, places: (_moved(x, sources, places), places),
    lambda places, d: (d.at[places].get(mode="fill", fill_value=0).sum(1), None, None),
)
