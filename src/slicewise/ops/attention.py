"""Causal attention within packed documents, with grouped heads."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from slicewise.parallel.sharding import layout_of, per_device

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Segments = Int[Array, "batch seq"]

_MASKED = -1e30
_SMALLEST_BLOCK = 128
_MOST_BLOCKS = 8  # each block is its own code, so this bounds the compile time


def attention(q: Queries, k: Keys, v: Keys, segments: Segments, kernel: str) -> Queries:
    """Rows and heads are independent, so each device attends over those that it holds."""
    local = reference_attention if kernel == "reference" else blocked_attention
    if kernel == "splash":
        from slicewise.ops.splash import splash_attention as local  # Pallas is slow to import
    return per_device(local, layout_of(q), every_axis=kernel == "splash")(q, k, v, segments)


def reference_attention(q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
    causal = jnp.tri(q.shape[1], dtype=bool)
    return masked_attention(q, k, v, causal & (segments[:, :, None] == segments[:, None, :]))


def masked_attention(
    q: Queries, k: Keys, v: Keys, visible: Bool[Array, "batch seq keys"]
) -> Queries:
    batch, seq, _, head_dim = q.shape
    grouped = q.reshape(batch, seq, k.shape[2], -1, head_dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None, None], scores * head_dim**-0.5, _MASKED)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)


def blocked_attention(q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
    """Each block of queries meets only the keys up to its own end.

    As in FlashAttention (arXiv 2205.14135), the backward pass rebuilds the weights from each
    query's log-sum-exp, so nothing of size seq x seq is saved.
    """
    batch, seq, heads, head_dim = q.shape
    group = heads // k.shape[2]

    def heads_first(x: Array) -> Array:
        # The queries that share a key head become extra rows of one product.
        x = x.reshape(batch, seq, k.shape[2], -1, head_dim).transpose(0, 2, 1, 3, 4)
        return x.reshape(batch, k.shape[2], -1, head_dim)

    out = _blocked(heads_first(q), heads_first(k), heads_first(v), segments)
    return out.reshape(batch, -1, seq, group, head_dim).transpose(0, 2, 1, 3, 4).reshape(q.shape)


def _blocks(q: Array, k: Array) -> list[tuple[slice, int]]:
    """For each block, its rows of `q` and the number of keys that they can see."""
    seq, group = k.shape[2], q.shape[2] // k.shape[2]
    size = max(_SMALLEST_BLOCK, -(-seq // _MOST_BLOCKS))
    edges = [(start, min(start + size, seq)) for start in range(0, seq, size)]
    return [(slice(start * group, stop * group), stop) for start, stop in edges]


def _einsum(formula: str, a: Array, b: Array) -> Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def _scores(q: Array, k: Array, segments: Segments, rows: slice, stop: int) -> Array:
    group = q.shape[2] // k.shape[2]
    places = jnp.arange(rows.start, rows.stop) // group
    owners = jnp.repeat(segments[:, rows.start // group : stop], group, axis=1)
    causal = places[:, None] >= jnp.arange(stop)
    visible = causal & (owners[:, :, None] == segments[:, None, :stop])
    scores = _einsum("bhqd,bhkd->bhqk", q[:, :, rows], k[:, :, :stop])
    return jnp.where(visible[:, None], scores * q.shape[-1] ** -0.5, _MASKED)


@jax.custom_vjp
def _blocked(q: Array, k: Array, v: Array, segments: Segments) -> Array:
    return _blocked_forward(q, k, v, segments)[0]


def _blocked_forward(
    q: Array, k: Array, v: Array, segments: Segments
) -> tuple[Array, tuple[Array, ...]]:
    outs, log_sums = [], []
    for rows, stop in _blocks(q, k):
        scores = _scores(q, k, segments, rows, stop)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        outs.append(_einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[:, :, :stop]) / total)
        log_sums.append(top + jnp.log(total))
    out = checkpoint_name(jnp.concatenate(outs, axis=2).astype(q.dtype), "attended")
    log_sum = checkpoint_name(jnp.concatenate(log_sums, axis=2), "attended")
    return out, (q, k, v, segments, out, log_sum)


def _blocked_backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, segments, out, log_sum = saved
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    dq, dk, dv = [], jnp.zeros(k.shape), jnp.zeros(v.shape)
    for rows, stop in _blocks(q, k):
        weights = jnp.exp(_scores(q, k, segments, rows, stop) - log_sum[:, :, rows])
        d_weights = _einsum("bhqd,bhkd->bhqk", d_out[:, :, rows], v[:, :, :stop])
        d_scores = weights * (d_weights - expected[:, :, rows]) * q.shape[-1] ** -0.5
        weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
        unseen = ((0, 0), (0, 0), (0, k.shape[2] - stop), (0, 0))
        dq.append(_einsum("bhqk,bhkd->bhqd", d_scores, k[:, :, :stop]))
        dk += jnp.pad(_einsum("bhqk,bhqd->bhkd", d_scores, q[:, :, rows]), unseen)
        dv += jnp.pad(_einsum("bhqk,bhqd->bhkd", weights, d_out[:, :, rows]), unseen)
    return jnp.concatenate(dq, axis=2).astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_blocked.defvjp(_blocked_forward, _blocked_backward)
