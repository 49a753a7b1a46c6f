"""A CPU's half precision: float32 matrices, rounded to 16-bit integers to be multiplied.

Each row or column that a product sums along is cut into blocks of up to 640. A block's scale brings
its norm under the root of 2^31, so no sum overflows an int32, and a typical value has 12 bits. The
kernels are in `native/matmul.h`.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from slicewise.ops import native
from slicewise.ops.matvec import cast
from slicewise.ops.native import InStack

_MOST_DEPTH, _MOST_VALUE, _MOST_NORM = 640, 16383, 46300


class Packed(NamedTuple):
    """One side of a product. Without the native kernels, its values are the reference's."""

    values: Array
    lines: int  # the result's rows, or its columns
    summed: int


def reference_round(x: Float[Array, "lines summed"]) -> Float[Array, "lines summed"]:
    blocks, depth = _blocks(x.shape[1])
    cut = jnp.pad(x, ((0, 0), (0, blocks * depth - x.shape[1]))).reshape(len(x), blocks, depth)
    top = jnp.maximum(jnp.abs(cut).max(-1, keepdims=True), 1e-30)
    norm = jnp.linalg.norm(cut / top, axis=-1, keepdims=True)
    scale = top * jnp.maximum(1 / _MOST_VALUE, norm / _MOST_NORM)
    return (jnp.round(cut / scale) * scale).reshape(len(x), -1)[:, : x.shape[1]]


def left(x: Array | InStack, summed: int) -> Packed:
    return _pack(x, summed, native.PACKING.left)


def right(x: Array | InStack, summed: int) -> Packed:
    return _pack(x, summed, native.PACKING.right)


def multiply(
    *terms: tuple[Packed, Packed], onto: Array | None = None
) -> Float[Array, "rows columns"]:
    """The sum of the pairs' products, added to `onto` in place if there is one."""
    shape = tuple(side.lines for side in terms[0])
    # The kernel reads by these sizes, and checks none.
    assert all((a.lines, b.lines) == shape and a.summed == b.summed for a, b in terms)
    assert onto is None or onto.shape == shape
    start = [] if onto is None else [onto]
    if not native.is_available():
        products = [jnp.matmul(a.values, b.values.T, precision="highest") for a, b in terms]
        return reduce(jnp.add, start + products)
    result = native.floats(*shape)
    sides = [side.values for term in terms for side in term]
    return native.call(
        "multiply", result, *sides, *start, overwrites={len(sides): 0} if start else {}
    )


def _pack(x: Array | InStack, summed: int, width: int) -> Packed:
    stack, index = InStack.of(x)
    lines, size = stack.shape[2 - summed], stack.shape[1 + summed]
    if not native.is_available():
        matrix = cast(stack[index], jnp.float32)
        return Packed(reference_round(matrix if summed else matrix.T), lines, size)
    blocks, depth = _blocks(size)
    depth += -depth % native.PACKING.step
    strips = (lines + -lines % native.PACKING.right) // width
    words = jax.ShapeDtypeStruct((blocks, strips, depth // 2 + 2, width), jnp.uint32)
    return Packed(native.call("pack", words, stack, index, by_rows=summed == 1), lines, size)


def _blocks(summed: int) -> tuple[int, int]:
    """Their number, and their depth."""
    blocks = -(-summed // _MOST_DEPTH)
    return blocks, -(-summed // (8 * blocks)) * 8
