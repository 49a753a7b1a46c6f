"""A CPU's half precision: float32 matrices, rounded to 16-bit integers to be multiplied.

Each row or column that a product sums along is cut into blocks of up to 512. A block's scale brings
its norm under the root of 2^31, so no sum overflows an int32, and a typical value has 12 bits. The
kernels are `native/pack.h` and `native/matmul.h`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from slicewise.ops import native
from slicewise.ops.matvec import cast

_MOST_DEPTH, _MOST_VALUE, _MOST_NORM = 512, 16383, 46300


class InStack(NamedTuple):
    """A matrix that a kernel reads where it lies. XLA would copy it out first."""

    stack: Float[Array, "layers rows columns"]
    place: Int[Array, ""]


class Packed(NamedTuple):
    """One side of a product. Without the native kernels, its values are the reference's."""

    values: Array
    lines: int  # the result's rows, or its columns


def reference_round(x: Float[Array, "lines summed"]) -> Float[Array, "lines summed"]:
    blocks, depth = _blocks(x.shape[1])
    cut = jnp.pad(x, ((0, 0), (0, blocks * depth - x.shape[1]))).reshape(len(x), blocks, depth)
    top = jnp.maximum(jnp.abs(cut).max(-1, keepdims=True), 1e-30)
    norm = jnp.linalg.norm(cut / top, axis=-1, keepdims=True)
    scale = top * jnp.maximum(1 / _MOST_VALUE, norm / _MOST_NORM)
    return (jnp.round(cut / scale) * scale).reshape(len(x), -1)[:, : x.shape[1]]


def left(x: Array | InStack, summed: int) -> Packed:
    return _pack(x, summed, native.LANES // 2)


def right(x: Array | InStack, summed: int) -> Packed:
    return _pack(x, summed, native.LANES * 2)


def multiply(a: Packed, b: Packed, onto: Array | None = None) -> Float[Array, "rows columns"]:
    """The product, added to `onto` in place if there is one."""
    if not native.is_available():
        product = jnp.matmul(a.values, b.values.T, precision="highest")
        return product if onto is None else onto + product
    result = native.floats(a.lines, b.lines)
    if onto is None:
        return native.call("multiply", result, a.values, b.values)
    return native.call("multiply", result, a.values, b.values, onto, overwrites=2)


def _pack(x: Any, summed: int, width: int) -> Packed:
    stack, index = x if isinstance(x, InStack) else (x[None], 0)
    lines, (blocks, depth) = stack.shape[2 - summed], _blocks(stack.shape[1 + summed])
    if not native.is_available():
        matrix = cast(stack[index], jnp.float32)
        return Packed(reference_round(matrix if summed else matrix.T), lines)
    if stack.dtype != jnp.uint16:  # the bits of bf16, which the kernel widens
        stack = stack.astype(jnp.float32)
    strips = (lines + -lines % (2 * native.LANES)) // width
    words = jax.ShapeDtypeStruct((blocks, strips, depth // 2 + 2, width), jnp.uint32)
    return Packed(native.call("pack", words, stack, jnp.int32(index), by_rows=summed == 1), lines)


def _blocks(summed: int) -> tuple[int, int]:
    """Their number, and their depth."""
    blocks = -(-summed // _MOST_DEPTH)
    return blocks, -(-summed // (8 * blocks)) * 8
