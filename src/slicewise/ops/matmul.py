"""The one function that every weight matmul of a layer goes through."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, reshard
from jaxtyping import Array, Float

from slicewise.ops.matvec import cast, is_matvec, matvec
from slicewise.ops.quantize import Scaled, quantized, scaled_dot
from slicewise.parallel.sharding import (
    degrees,
    gather_over,
    kernels,
    layout,
    layout_of,
    per_device,
    summable,
)
from slicewise.spec.axes import RULES

# A layer's three products, by the axis of each operand that is summed over.
FORWARD, TO_INPUT, TO_WEIGHT = (1, 0), (1, 1), (0, 0)  # x and w; dy and w; x and dy
Over = tuple[int, int]


def reference_matmul(
    x: Float[Array, "batch seq in"], weights: Sequence[Float[Array, "in _out"]]
) -> list[Float[Array, "batch seq _out"]]:
    return [x @ weight.astype(x.dtype) for weight in weights]


def matmul(
    x: Float[Array, "batch seq in"],
    weights: Sequence[Float[Array, "in _out"]],
    quantize: str = "none",
) -> list[Float[Array, "batch seq _out"]]:
    """`x @ weight` for each weight, fused into one product in the precision of `x`.

    The weights stay separate parameters, as optimizers and other tools expect. Joining them
    costs nothing, since a layer's weights are copied anyway, to be cast or cut from their stack.
    """
    if is_matvec(x):
        return [matvec(x, weight) for weight in weights]
    batch, seq, width = x.shape
    outputs = _product(quantize, x.reshape(batch * seq, width), list(weights))
    return [output.reshape(batch, seq, -1) for output in outputs]


def einsum32(formula: str, a: Array, b: Array) -> Array:
    """Summed and returned in float32, whatever the operands' precision."""
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def gathered(weight: Array, dtype: Any) -> Array:
    """A weight as it is used: cast first, so that FSDP gathers the fewer bytes."""
    return gather_over(cast(weight, dtype), RULES["width"])


def gradient_dtype(compute: Any) -> Any:
    """In which devices add up a matrix's gradient. On accelerators, bf16 halves that traffic."""
    return compute if kernels().native_bfloat16 else jnp.float32


# Autodiff would save each joined and gathered weight for the backward pass, and would choose its
# products' types. This rule saves only the shards that exist anyway.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(quantize: str, x: Float[Array, "rows in"], weights: list[Array]) -> list[Array]:
    whole, (inputs, _) = _operand(_join(weights), x.dtype, FORWARD, quantize)
    out = PartitionSpec(layout_of(x)[0], *layout(["features"], [sum(w.shape[1] for w in weights)]))
    return _part(_dot(FORWARD, quantize, _columns_as(x, inputs), whole, x.dtype, out), weights)


def _product_backward(
    quantize: str, saved: tuple[Array, list[Array]], d_outputs: list[Array]
) -> tuple[Array, list[Array]]:
    x, weights = saved
    joined = _join(weights)
    whole, (inputs, outputs) = _operand(joined, x.dtype, TO_INPUT, quantize)
    dy, summed_as = _columns_as(_join(d_outputs), outputs), gradient_dtype(x.dtype)
    dx = _dot(TO_INPUT, quantize, dy, whole, x.dtype, layout_of(x))
    dw = _dot(TO_WEIGHT, quantize, _columns_as(x, inputs), dy, summed_as, layout_of(joined))
    return dx, _part(dw.astype(joined.dtype), weights)


_product.defvjp(lambda *given: (_product(*given), given[1:]), _product_backward)


def _operand(weight: Array, dtype: Any, over: Over, quantize: str) -> tuple[Any, PartitionSpec]:
    """The gathered weight, and its layout. In 8 bits, that is also how it travels."""
    if quantize == "none":
        whole = gathered(weight, dtype)
        return whole, layout_of(whole)
    shards = quantized(cast(weight, dtype), over[1], quantize)
    small = Scaled(*(gather_over(part, RULES["width"]) for part in shards))
    return small, layout_of(small.values)


def _join(matrices: list[Array]) -> Array:
    """Side by side. Each tensor-parallel device joins its own columns, so that none moves."""
    if len(matrices) == 1:
        return matrices[0]
    rows, devices = len(matrices[0]), degrees().get("tensor", 1)
    pieces = [matrix.reshape(rows, devices, -1) for matrix in matrices]
    return jnp.concatenate(pieces, axis=-1).reshape(rows, -1)


def _part(joined: Array, like: list[Array]) -> list[Array]:
    if len(like) == 1:
        return [joined]
    rows, devices = len(joined), degrees().get("tensor", 1)
    edges = list(accumulate(matrix.shape[1] // devices for matrix in like[:-1]))
    pieces = jnp.split(joined.reshape(rows, devices, -1), edges, axis=-1)
    return [piece.reshape(rows, -1) for piece in pieces]


def _columns_as(x: Array, split: Any) -> Array:
    return reshard(x, PartitionSpec(layout_of(x)[0], split))


def _dot(over: Over, quantize: str, a: Array, b: Any, dtype: Any, out: PartitionSpec) -> Array:
    if quantize == "none" and not (over == TO_WEIGHT and kernels().per_device_gradients):
        return _float_dot(over, a, b, dtype, out)
    # Each device scales its own part, so no scale waits for another's, and floats are added up.
    # In this form a large TPU slice also reduce-scatters a gradient that it would all-reduce.
    parts, operand = jax.tree.flatten(b)

    def local(a: Array, *parts: Array) -> Array:
        return local_dot(over, quantize, a, jax.tree.unflatten(operand, parts), dtype)[None]

    left, right = layout_of(a), layout_of(parts[0])
    shares = PartitionSpec(left[over[0]], left[1 - over[0]], right[1 - over[1]])
    return reshard(
        jax.lax.reduce_sum(summable(per_device(local, shares)(a, *parts)), (0,)), out
    ).astype(dtype)


def local_dot(over: Over, quantize: str, a: Array, b: Any, dtype: Any = jnp.float32) -> Array:
    """One of the three products, on one device. `b` may be in 8 bits already."""
    if quantize == "none":
        return jnp.tensordot(a, b, ([over[0]], [over[1]]), preferred_element_type=dtype)
    if not isinstance(b, Scaled):
        b = quantized(b, over[1], quantize, gradient=over == TO_WEIGHT)
    return scaled_dot(quantized(a, over[0], quantize, gradient=over == TO_INPUT), b, over, dtype)


def _float_dot(over: Over, a: Array, b: Array, dtype: Any, out: PartitionSpec) -> Array:
    rows, columns, summed = a.shape[1 - over[0]], b.shape[1 - over[1]], a.shape[over[0]]
    if kernels().wide_side_right and a.dtype == jnp.float32 and rows > columns and summed > 1024:
        # Over a long sum, the CPU's float32 kernel is a fifth faster with the wide side on the
        # right. The barrier keeps the compiler from folding the transpose back in.
        flipped = _float_dot((over[1], over[0]), b, a, dtype, PartitionSpec(out[1], out[0]))
        return jax.lax.optimization_barrier(flipped).T
    # The CPU's fast bf16 kernel writes float32. Accelerators sum in float32 whatever they write.
    written = dtype if kernels().native_bfloat16 else jnp.float32
    dimensions = (((over[0],), (over[1],)), ((), ()))
    product = jax.lax.dot_general(
        a, b, dimensions, preferred_element_type=written, out_sharding=out
    )
    return product.astype(dtype)
