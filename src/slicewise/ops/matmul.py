"""The one function that every weight matmul of a layer goes through."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, reshard
from jaxtyping import Array, Float

from slicewise.ops.matvec import cast, is_matvec, matvec
from slicewise.parallel.sharding import degrees, gather_over, layout, layout_of, on_cpu
from slicewise.spec.axes import RULES


def reference_matmul(
    x: Float[Array, "batch seq in"], weights: Sequence[Float[Array, "in _out"]]
) -> list[Float[Array, "batch seq _out"]]:
    return [x @ weight.astype(x.dtype) for weight in weights]


def matmul(
    x: Float[Array, "batch seq in"], weights: Sequence[Float[Array, "in _out"]]
) -> list[Float[Array, "batch seq _out"]]:
    """`x @ weight` for each weight, fused into one product in the precision of `x`.

    The weights stay separate parameters, as optimizers and other tools expect. Joining them
    costs nothing, since a layer's weights are copied anyway, to be cast or cut from their stack.
    """
    if is_matvec(x):
        return [matvec(x, weight) for weight in weights]
    batch, seq, width = x.shape
    outputs = _product(x.reshape(batch * seq, width), list(weights))
    return [output.reshape(batch, seq, -1) for output in outputs]


def einsum32(formula: str, a: Array, b: Array) -> Array:
    """Summed and returned in float32, whatever the operands' precision."""
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def gathered(weight: Array, dtype: Any) -> Array:
    """A weight as it is used: cast first, so that FSDP gathers the fewer bytes."""
    return gather_over(cast(weight, dtype), RULES["width"])


def gradient_dtype(compute: Any) -> Any:
    """In which devices add up a matrix's gradient. On accelerators, bf16 halves that traffic."""
    return jnp.float32 if on_cpu() else compute


# Autodiff would save each joined and gathered weight for the backward pass, and would choose its
# products' types. This rule saves only the shards that exist anyway.
@jax.custom_vjp
def _product(x: Float[Array, "rows in"], weights: list[Array]) -> list[Array]:
    whole = gathered(_join(weights), x.dtype)
    out = PartitionSpec(layout_of(x)[0], *layout(["features"], whole.shape[1:]))
    return _part(_dot(_columns_as(x, layout_of(whole)[0]), whole, (1, 0), x.dtype, out), weights)


def _product_backward(
    saved: tuple[Array, list[Array]], d_outputs: list[Array]
) -> tuple[Array, list[Array]]:
    x, weights = saved
    joined = _join(weights)
    whole = gathered(joined, x.dtype)
    inputs, outputs = layout_of(whole)
    dy = _columns_as(_join(d_outputs), outputs)
    dx = _dot(dy, whole, (1, 1), x.dtype, layout_of(x))
    dw = _dot(_columns_as(x, inputs), dy, (0, 0), gradient_dtype(x.dtype), layout_of(joined))
    return dx, _part(dw.astype(joined.dtype), weights)


_product.defvjp(lambda x, weights: (_product(x, weights), (x, weights)), _product_backward)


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


def _dot(a: Array, b: Array, over: tuple[int, int], dtype: Any, out: PartitionSpec) -> Array:
    rows, columns, summed = a.shape[1 - over[0]], b.shape[1 - over[1]], a.shape[over[0]]
    if on_cpu() and a.dtype == jnp.float32 and rows > columns and summed > 1024:
        # Over a long sum, the CPU's float32 kernel is a fifth faster with the wide side on the
        # right. The barrier keeps the compiler from folding the transpose back in.
        flipped = _dot(b, a, (over[1], over[0]), dtype, PartitionSpec(out[1], out[0]))
        return jax.lax.optimization_barrier(flipped).T
    # The CPU's fast bf16 kernel writes float32. Accelerators sum in float32 whatever they write.
    written = jnp.float32 if on_cpu() else dtype
    dimensions = (((over[0],), (over[1],)), ((), ()))
    product = jax.lax.dot_general(
        a, b, dimensions, preferred_element_type=written, out_sharding=out
    )
    return product.astype(dtype)
