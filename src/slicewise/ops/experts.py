"""Send each token to its experts, and add up what they return. None is ever dropped."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from slicewise.ops.dispatch import dispatched, moved, occurrences, sorting
from slicewise.ops.grouped import grouped_matmul
from slicewise.ops.matvec import cast
from slicewise.parallel.exchange import (
    Axes,
    add_up,
    fsdp_axes,
    gather,
    own_share,
    scatter,
    size_of,
    whole,
)
from slicewise.parallel.sharding import (
    between_blocks,
    layout_of,
    names,
    per_device,
    summable,
)
from slicewise.spec.config import ComputeConfig

Linear = Callable[..., list[Array]]  # as `Layer.linear`
Mlp = Callable[[Array, Linear], Array]
Weights = Mapping[str, Float[Array, "experts _in _out"]]


def through_experts(
    mlp: Mlp,
    weights: Weights,
    x: Float[Array, "batch seq width"],
    chosen: Int[Array, "batch seq k"],
    gates: Float[Array, "batch seq k"],
    compute: ComputeConfig,
) -> Float[Array, "batch seq width"]:
    """`mlp` must end with the matrix `down`. The result is laid out as ("batch", "tokens", None).
    A choice of the expert past the last one takes no room and no work, and adds nothing.

    A tensor device has its own tokens, and a part of each expert's MLP. It sends those tokens over
    the expert axis, and only then do the tensor devices pool the rows that they have received.
    """
    x, chosen, gates = map(between_blocks, (x, chosen, gates))
    layouts = {name: layout_of(weight) for name, weight in weights.items()}
    expert_axes, tensor = (names(entry) for entry in layouts["down"][:2])
    pooled = tensor if layout_of(x)[1] else ()  # or each of them has all the tokens already

    def pool(rows: Array) -> Array:
        return gather(summable(rows), 0, pooled).astype(rows.dtype) if pooled else rows

    def received(own: Weights, rows: Array, expert: Array, gates: Array) -> Array:
        out = _by_expert(mlp, compute, own, pool(rows), pool(expert), pool(gates))
        return scatter(out[:, 0], 0, pooled)

    def local(x: Array, chosen: Array, gates: Array, *shards: Array) -> Array:
        own = {
            name: _whole(cast(weight, x.dtype), layouts[name], 2 if name == "down" else 1, x)
            for name, weight in zip(weights, shards, strict=True)
        }
        rows, chosen, gates = (jax.lax.collapse(array, 0, 2) for array in (x, chosen, gates))
        if expert_axes:
            inputs = rows, gates, own
            y = dispatched(received, inputs, chosen, len(shards[0]), expert_axes, pooled)
        else:
            outputs = _by_expert(mlp, compute, own, pool(rows), pool(chosen))
            y = scatter((outputs * pool(gates)[..., None]).sum(1).astype(x.dtype), 0, pooled)
        return add_up(y, () if pooled else tensor).reshape(x.shape)

    in_pallas = compute.grouped_matmul in ("megablox", "triton")
    scatters = any(entry for layout in layouts.values() for entry in layout[1:])
    return per_device(local, layout_of(x), in_pallas, scatters)(x, chosen, gates, *weights.values())


def _whole(weight: Array, layout: PartitionSpec, width_dimension: int, x: Array) -> Array:
    """This device's experts, with FSDP undone and their width cut to that of `x`."""
    split: list[Axes] = [(), *fsdp_axes(layout)[1:]]
    stored, used = weight.shape, tuple(axis for axes in split for axis in axes)
    shape = [size * size_of(axes) for size, axes in zip(stored, split, strict=True)]
    shape[width_dimension] = x.shape[-1]
    if tuple(shape) == stored and not used:
        return weight
    gathered = jax.custom_vjp(lambda weight: whole(weight, split, shape))
    gathered.defvjp(
        lambda weight: (gathered(weight), None), lambda _, d: (own_share(d, split, stored, used),)
    )
    return gathered(weight)


def _by_expert(
    mlp: Mlp,
    compute: ComputeConfig,
    weights: Weights,
    x: Float[Array, "rows width"],
    chosen: Int[Array, "rows k"],
    gates: Float[Array, "rows k"] | None = None,
) -> Float[Array, "rows k width"]:
    """What each row's experts return, times any gates. A choice past the last expert gives 0."""
    order, places = (x[:, None] for x in sorting(chosen))
    sizes = occurrences(chosen, len(weights["down"]))

    def linear(rows: Array, *wanted: str) -> list[Array]:
        own = dict(weights)
        if gates is not None and wanted == ("down",):  # which is linear, so they may come before it
            rows = (rows * moved(gates.reshape(-1, 1), order, places)).astype(rows.dtype)
            rows, own["down"] = _gradients_together(rows, own["down"])
        elif gates is not None:
            (rows,) = _gradients_together(rows)
        kernel, quantize = compute.grouped_matmul, compute.operands
        product = partial(grouped_matmul, rows, sizes=sizes, kernel=kernel, quantize=quantize)
        return [checkpoint_name(product(own[name]), f"expert_{name}") for name in wanted]

    outputs = mlp(moved(x, order // chosen.shape[1], places.reshape(chosen.shape)), linear)
    return moved(outputs, places, order).reshape(*chosen.shape, -1)


@jax.custom_vjp
def _gradients_together(*arrays: Array) -> tuple[Array, ...]:
    """Their gradients are complete before the backward pass goes on. A GPU's compiler would put
    work off, to hide an all-to-all behind it, and hold five buffers of rows where three do."""
    return arrays


_gradients_together.defvjp(
    lambda *arrays: (arrays, None), lambda _, d: jax.lax.optimization_barrier(d)
)
