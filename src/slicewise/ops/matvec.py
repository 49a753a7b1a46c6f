"""Decoding's products in plain JAX, for a CPU without the kernels, which read each weight once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from slicewise.ops import native
from slicewise.parallel.sharding import kernels

MOST_ROWS = 16
_LANES = 8
_PIECES = 96  # each is its own code
_LEAST = np.finfo(np.float32).min


def cast(weight: Array, dtype: Any) -> Array:
    """On a CPU, bf16 weights that are only read are held as their bits, in uint16. Given a stack
    of bf16, XLA may widen all of it to take one layer out."""
    if weight.dtype == jnp.uint16 and dtype != jnp.uint16:
        weight = jax.lax.bitcast_convert_type(weight.astype(jnp.uint32) << 16, jnp.float32)
    return weight.astype(dtype)


def suits_native(x: Float[Array, "batch seq width"]) -> bool:
    """Whether decoding multiplies by `ops.native_linear`. Many rows of bf16 are XLA's work."""
    return native.is_alone() and (x.dtype == jnp.float32 or len(x) * x.shape[1] <= MOST_ROWS)


def is_matvec(x: Float[Array, "batch seq width"]) -> bool:
    alone = jax.sharding.get_abstract_mesh().size == 1
    return kernels().matvec and alone and x.shape[1] == 1 and len(x) <= MOST_ROWS


def matvec(x: Float[Array, "batch 1 in"], weight: Float[Array, "in out"]) -> Array:
    """One loop takes the layer from its stack, widens it and multiplies.

    A library's product would need the layer copied out first. The loop adds a few rows, which
    vectorizes, and leaves a small array to be summed.
    """
    if len(weight) % _LANES:
        return x @ cast(weight, x.dtype)
    rows = cast(weight, jnp.float32).reshape(_LANES, -1, 1, weight.shape[1])
    terms = x[:, 0].T.astype(jnp.float32).reshape(_LANES, -1, len(x), 1) * rows
    # The bound changes no sum. It keeps XLA from handing this one to a library too.
    sums = jax.lax.reduce(terms, np.float32(0), lambda a, b: jax.lax.max(a + b, _LEAST), (0,))
    return jax.lax.optimization_barrier(sums).sum(0)[:, None].astype(x.dtype)


def head_matvec(x: Float[Array, "batch 1 width"], head: Float[Array, "vocab width"]) -> Array:
    """The same for a table, whose sums run along its rows."""
    width, x = head.shape[1], x[:, 0].astype(jnp.float32)
    fitting = (n for n in range(_LANES, width, _LANES) if width % n == 0 and width <= n * _PIECES)
    size = next(fitting, width)
    pieces = (slice(start, start + size) for start in range(0, width, size))
    sums = sum(x[:, piece] * cast(head[:, None, piece], jnp.float32) for piece in pieces)
    return jax.lax.optimization_barrier(sums).sum(-1).T[:, None]
