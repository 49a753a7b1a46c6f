"""Attention a block of scores at a time, in plain JAX, so its memory is linear in the length.

As in FlashAttention (arXiv 2205.14135), the softmax is taken as the keys go by, and the backward
pass rebuilds the weights from each query's log-sum-exp.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from slicewise.ops.attention import MASKED, Keys, Queries, Scoring, Segments, softcap
from slicewise.ops.matmul import einsum32
from slicewise.parallel.sharding import kernels

_MOST_UNROLLED = 4  # blocks. A short row is faster with no loop


def blocked_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, scoring: Scoring
) -> Queries:
    (batch, seq, _, head_dim), kv_heads, stride = q.shape, k.shape[2], scoring.stride
    count = -(-seq * stride // kernels().attention_block)
    size = -(-seq // count)  # of a block, in queries

    def in_blocks(x: Array, size: int) -> Array:
        # Padding comes last, so the causal mask hides it.
        x = jnp.pad(x, [(0, 0), (0, count * size - x.shape[1])] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

    def heads_first(x: Array, size: int) -> Array:
        # The queries that share a key head become extra rows of one product.
        x = in_blocks(x, size).reshape(count, batch, size, kv_heads, -1, head_dim)
        return x.swapaxes(2, 3).reshape(count, batch, kv_heads, -1, head_dim)

    keys = (heads_first(x, size * stride) for x in (k, v))
    out = _blocked(heads_first(q, size), *keys, in_blocks(segments, size * stride), scoring)
    out = out.reshape(count, batch, kv_heads, size, -1, head_dim).transpose(1, 0, 3, 2, 4, 5)
    return out.reshape(batch, count * size, -1, head_dim)[:, :seq]


def _over_pairs(step: Callable[..., Any], state: Any, k: Array, scoring: Scoring) -> Any:
    """`step(state, i, j)` for each block i of queries, and each block j of keys that it can see.
    The state is a tuple of arrays, each with a first axis of blocks."""
    i, j = np.tril_indices(len(k))
    near = (i - j - 1) * k.shape[3] + 1 < (scoring.window or np.inf)
    pairs = i[near], j[near]
    if len(k) > _MOST_UNROLLED:
        return jax.lax.scan(lambda state, pair: (step(state, *pair), None), state, pairs)[0]
    state = tuple(list(x) for x in state)
    for pair in zip(*pairs, strict=True):
        state = step(state, *pair)
    return tuple(jnp.stack(x) for x in state)


def _with(blocks: Any, index: Any, block: Array) -> Any:
    if isinstance(blocks, list):
        return [*blocks[:index], block, *blocks[index + 1 :]]
    return jax.lax.dynamic_update_index_in_dim(blocks, block, index, 0)


def _scores(
    q: Array, k: Array, segments: Array, scoring: Scoring, i: Array, j: Array
) -> tuple[Array, Array]:
    """Masked, and not."""
    rows, keys = q.shape[3], k.shape[3]
    group = rows * scoring.stride // keys
    places = scoring.places(np.arange(rows) // group)
    near = scoring.visible((i - j) * keys + places[:, None] - jnp.arange(keys))
    visible = near & (segments[i][:, places, None] == segments[j][:, None])
    scores = einsum32("bhqd,bhkd->bhqk", q[i], k[j]) * q.shape[-1] ** -0.5
    scores = softcap(scores, scoring.softcap)
    return jnp.where(visible[:, None], scores, MASKED), scores


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blocked(q: Array, k: Array, v: Array, segments: Array, scoring: Scoring) -> Array:
    return _forward(q, k, v, segments, scoring)[0]


def _forward(q: Array, k: Array, v: Array, segments: Array, scoring: Scoring) -> tuple[Array, Any]:
    def step(state: Any, i: Array, j: Array) -> Any:
        out, top, total = (x[i] for x in state)
        scores, _ = _scores(q, k, segments, scoring, i, j)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fading = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        out = out * fading + einsum32("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[j])
        new = out, new_top, total * fading + weights.sum(-1, keepdims=True)
        return tuple(_with(x, i, block) for x, block in zip(state, new, strict=True))

    zeros = jnp.zeros((*q.shape[:-1], 1))
    out, top, total = _over_pairs(step, (jnp.zeros(q.shape), zeros + MASKED, zeros), k, scoring)
    out = checkpoint_name((out / total).astype(q.dtype), "attended")
    return out, (q, k, v, segments, out, checkpoint_name(top + jnp.log(total), "attended"))


def _backward(scoring: Scoring, saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, segments, out, log_sum = saved
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def step(sums: Any, i: Array, j: Array) -> Any:
        dq, dk, dv = sums
        masked, scores = _scores(q, k, segments, scoring, i, j)
        weights = jnp.exp(masked - log_sum[i])
        d_weights = einsum32("bhqd,bhkd->bhqk", d_out[i], v[j])
        d_scores = weights * (d_weights - expected[i]) * q.shape[-1] ** -0.5
        if scoring.softcap:
            d_scores *= 1 - jnp.square(scores / scoring.softcap)
        weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
        return (
            _with(dq, i, dq[i] + einsum32("bhqk,bhkd->bhqd", d_scores, k[j])),
            _with(dk, j, dk[j] + einsum32("bhqk,bhqd->bhkd", d_scores, q[i])),
            _with(dv, j, dv[j] + einsum32("bhqk,bhqd->bhkd", weights, d_out[i])),
        )

    sums = _over_pairs(step, tuple(jnp.zeros(x.shape) for x in (q, k, v)), k, scoring)
    return *(x.astype(q.dtype) for x in sums), None


_blocked.defvjp(_forward, _backward)
