"""Products for decoding on a CPU, where a token's time is that of reading the weights once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from slicewise.ops import native
from slicewise.ops.native import InStack
from slicewise.parallel.sharding import kernels

MOST_ROWS = 16
_IN_PART = 2**16  # elements of a weight, enough for a thread's turn
_LANES = 8
_PIECES = 96  # each is its own code
_LEAST = np.finfo(np.float32).min


def cast(weight: Array, dtype: Any) -> Array:
    """On a CPU, bf16 weights that are only read are held as their bits, in uint16. Given a stack
    of bf16, XLA may widen all of it to take one layer out."""
    if weight.dtype == jnp.uint16 and dtype != jnp.uint16:
        weight = jax.lax.bitcast_convert_type(weight.astype(jnp.uint32) << 16, jnp.float32)
    return weight.astype(dtype)


def is_matvec(x: Float[Array, "batch seq width"]) -> bool:
    alone = jax.sharding.get_abstract_mesh().size == 1
    return kernels().matvec and alone and x.shape[1] == 1 and len(x) <= MOST_ROWS


def native_matvec(x: Float[Array, "rows in"], weight: Array | InStack, summed: int) -> Array:
    """By `native/matvec.h`, in float32. `summed` is the weight's axis that meets `x`."""
    weight = InStack.of(weight)
    (rows, size), out = x.shape, weight.stack.shape[2 - summed]
    assert size == weight.stack.shape[1 + summed]  # the kernel reads by these, and checks none
    parts = 1 if summed else max(min(size * out // _IN_PART, size // (8 * rows)), 1)
    result = native.floats(parts, rows, out)
    return native.call("matvec", result, jnp.float32(x), *weight, by_rows=summed == 1).sum(0)


def matvec(x: Float[Array, "batch 1 in"], weight: Float[Array, "in out"] | InStack) -> Array:
    """Without the native kernel, one loop takes the layer from its stack, widens it and multiplies.

    A library's product would need the layer copied out first. The loop adds a few rows, which
    vectorizes, and leaves a small array to be summed.
    """
    if isinstance(weight, InStack):
        return native_matvec(x[:, 0], weight, 0)[:, None].astype(x.dtype)
    if len(weight) % _LANES:
        return x @ cast(weight, x.dtype)
    rows = cast(weight, jnp.float32).reshape(_LANES, -1, 1, weight.shape[1])
    terms = x[:, 0].T.astype(jnp.float32).reshape(_LANES, -1, len(x), 1) * rows
    # The bound changes no sum. It keeps XLA from handing this one to a library too.
    sums = jax.lax.reduce(terms, np.float32(0), lambda a, b: jax.lax.max(a + b, _LEAST), (0,))
    return jax.lax.optimization_barrier(sums).sum(0)[:, None].astype(x.dtype)


def head_matvec(x: Float[Array, "batch 1 width"], head: Float[Array, "vocab width"]) -> Array:
    """The same for a table, whose sums run along its rows."""
    if native.is_available():
        return native_matvec(x[:, 0], head, 1)[:, None]
    width, x = head.shape[1], x[:, 0].astype(jnp.float32)
    fitting = (n for n in range(_LANES, width, _LANES) if width % n == 0 and width <= n * _PIECES)
    size = next(fitting, width)
    pieces = (slice(start, start + size) for start in range(0, width, size))
    sums = sum(x[:, piece] * cast(head[:, None, piece], jnp.float32) for piece in pieces)
    return jax.lax.optimization_barrier(sums).sum(-1).T[:, None]
