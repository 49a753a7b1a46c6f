"""Products for decoding on a CPU, where a token's time is that of reading the weights once."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from slicewise.parallel.sharding import on_cpu

_MOST_ROWS = 2
_STREAMS = 16


def cast(weight: Array, dtype: Any) -> Array:
    """On a CPU, bf16 weights that are only read are held as their bits, in uint16. Given a stack
    of bf16, XLA may widen all of it to take one layer out."""
    if weight.dtype == jnp.uint16 and dtype != jnp.uint16:
        weight = jax.lax.bitcast_convert_type(weight.astype(jnp.uint32) << 16, jnp.float32)
    return weight.astype(dtype)


def is_matvec(x: Float[Array, "batch seq width"]) -> bool:
    alone = jax.sharding.get_abstract_mesh().size == 1
    return on_cpu() and alone and x.shape[1] == 1 and len(x) <= _MOST_ROWS


def matvec(x: Float[Array, "batch 1 in"], weight: Float[Array, "in out"]) -> Array:
    size = -(-len(weight) // _STREAMS)
    if len(weight) % _STREAMS:
        return x @ cast(weight, x.dtype)
    parts = [slice(start, start + size) for start in range(0, len(weight), size)]
    sums = sum(x[:, 0, part, None] * cast(weight[part], jnp.float32) for part in parts)
    return jax.lax.optimization_barrier(sums).sum(1, keepdims=True).astype(x.dtype)


def head_matvec(x: Float[Array, "batch 1 width"], head: Float[Array, "vocab width"]) -> Array:
    return (x[:, :, None].astype(jnp.float32) * cast(head, jnp.float32)).sum(-1)
