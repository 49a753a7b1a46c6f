"""Causal attention within packed documents, with grouped heads."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from slicewise.ops.matmul import einsum32
from slicewise.parallel.context import stripe_count, whole_keys
from slicewise.parallel.sharding import layout_of, per_device
from slicewise.spec.kernels import ATTENTION_BLOCKS

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Segments = Int[Array, "batch keys"]

_MASKED = -1e30
_SMALLEST_BLOCK = 128


class Scoring(NamedTuple):
    window: int = 0  # the tokens that one sees, itself included; 0 for all before it
    softcap: float = 0.0
    stride: int = 1  # one query for every N keys, at the last one's place

    def places(self, queries: Any) -> Any:
        return (queries + 1) * self.stride - 1

    def visible(self, distance: Array) -> Array:
        """`distance` is a query's place less a key's."""
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0


def query_segments(segments: Segments, scoring: Scoring) -> Int[Array, "batch seq"]:
    return segments.reshape(len(segments), -1, scoring.stride)[:, :, -1]


def softcap(x: Array, cap: float) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, kernel: str, scoring: Scoring
) -> Queries:
    """Rows and heads are independent, so each device attends over those that it holds."""
    local = reference_attention if kernel == "reference" else blocked_attention
    if kernel == "splash":
        from slicewise.ops.splash import splash_attention as local  # Pallas is slow to import
    elif kernel == "cudnn":
        from slicewise.ops.cudnn import cudnn_attention as local
    stride = stripe_count()

    def scored(q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
        if stride > 1:
            k, v, segments = whole_keys(k, v, segments, stride)
        return local(q, k, v, segments, scoring._replace(stride=stride))

    return per_device(scored, layout_of(q), every_axis=kernel in ("splash", "cudnn"))(
        q, k, v, segments
    )


def reference_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, scoring: Scoring
) -> Queries:
    places = scoring.places(jnp.arange(q.shape[1]))
    visible = scoring.visible(places[:, None] - jnp.arange(k.shape[1]))
    visible &= query_segments(segments, scoring)[:, :, None] == segments[:, None]
    return masked_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible, scoring.softcap)


def masked_attention(
    q: Queries,
    k: Float[Array, "batch kv_heads keys head_dim"],
    v: Float[Array, "batch kv_heads keys head_dim"],
    visible: Bool[Array, "batch seq keys"],
    cap: float,
) -> Queries:
    batch, seq, _, head_dim = q.shape
    grouped = q.reshape(batch, seq, k.shape[1], -1, head_dim)
    scores = einsum32("bqhgd,bhkd->bhgqk", grouped, k) * head_dim**-0.5
    scores = jnp.where(visible[:, None, None], softcap(scores, cap), _MASKED)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bhkd->bqhgd", weights, v).reshape(q.shape).astype(q.dtype)


def blocked_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, scoring: Scoring
) -> Queries:
    """Each block of queries meets only the keys from its window's start to its own end.

    As in FlashAttention (arXiv 2205.14135), the backward pass rebuilds the weights from each
    query's log-sum-exp, so nothing of size seq x seq is saved.
    """
    batch, seq, heads, head_dim = q.shape
    group = heads // k.shape[2]

    def heads_first(x: Array) -> Array:
        # The queries that share a key head become extra rows of one product.
        x = x.reshape(*x.shape[:2], k.shape[2], -1, head_dim).transpose(0, 2, 1, 3, 4)
        return x.reshape(batch, k.shape[2], -1, head_dim)

    out = _blocked(heads_first(q), heads_first(k), heads_first(v), segments, scoring)
    return out.reshape(batch, -1, seq, group, head_dim).transpose(0, 2, 1, 3, 4).reshape(q.shape)


def _blocks(q: Array, k: Array, scoring: Scoring) -> list[tuple[slice, slice]]:
    """For each block, its rows of `q` and the keys that they can see."""
    stride, length = scoring.stride, k.shape[2]
    seq, group = length // stride, q.shape[2] * stride // length
    size = max(_SMALLEST_BLOCK // stride, -(-seq // ATTENTION_BLOCKS))
    edges = [(start, min(start + size, seq)) for start in range(0, seq, size)]
    reach = scoring.window or length
    return [
        (slice(start * group, stop * group), slice(max(start * stride - reach, 0), stop * stride))
        for start, stop in edges
    ]


def _scores(
    q: Array, k: Array, segments: Segments, rows: slice, keys: slice, scoring: Scoring
) -> tuple[Array, Array]:
    """Masked, and not."""
    group, own = q.shape[2] * scoring.stride // k.shape[2], query_segments(segments, scoring)
    places = scoring.places(jnp.arange(rows.start, rows.stop) // group)
    owners = jnp.repeat(own[:, rows.start // group : rows.stop // group], group, axis=1)
    near = scoring.visible(places[:, None] - jnp.arange(keys.start, keys.stop))
    visible = near & (owners[:, :, None] == segments[:, None, keys])
    scores = einsum32("bhqd,bhkd->bhqk", q[:, :, rows], k[:, :, keys]) * q.shape[-1] ** -0.5
    scores = softcap(scores, scoring.softcap)
    return jnp.where(visible[:, None], scores, _MASKED), scores


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blocked(q: Array, k: Array, v: Array, segments: Segments, scoring: Scoring) -> Array:
    return _blocked_forward(q, k, v, segments, scoring)[0]


def _blocked_forward(
    q: Array, k: Array, v: Array, segments: Segments, scoring: Scoring
) -> tuple[Array, tuple[Array, ...]]:
    outs, log_sums = [], []
    for rows, keys in _blocks(q, k, scoring):
        scores, _ = _scores(q, k, segments, rows, keys, scoring)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        outs.append(einsum32("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[:, :, keys]) / total)
        log_sums.append(top + jnp.log(total))
    out = checkpoint_name(jnp.concatenate(outs, axis=2).astype(q.dtype), "attended")
    log_sum = checkpoint_name(jnp.concatenate(log_sums, axis=2), "attended")
    return out, (q, k, v, segments, out, log_sum)


def _blocked_backward(
    scoring: Scoring, saved: tuple[Array, ...], d_out: Array
) -> tuple[Array, Array, Array, None]:
    q, k, v, segments, out, log_sum = saved
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    dq, dk, dv = [], jnp.zeros(k.shape), jnp.zeros(v.shape)
    for rows, keys in _blocks(q, k, scoring):
        masked, scores = _scores(q, k, segments, rows, keys, scoring)
        weights = jnp.exp(masked - log_sum[:, :, rows])
        d_weights = einsum32("bhqd,bhkd->bhqk", d_out[:, :, rows], v[:, :, keys])
        d_scores = weights * (d_weights - expected[:, :, rows]) * q.shape[-1] ** -0.5
        if scoring.softcap:
            d_scores *= 1 - jnp.square(scores / scoring.softcap)
        weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
        unseen = ((0, 0), (0, 0), (keys.start, k.shape[2] - keys.stop), (0, 0))
        dq.append(einsum32("bhqk,bhkd->bhqd", d_scores, k[:, :, keys]))
        dk += jnp.pad(einsum32("bhqk,bhqd->bhkd", d_scores, q[:, :, rows]), unseen)
        dv += jnp.pad(einsum32("bhqk,bhqd->bhkd", weights, d_out[:, :, rows]), unseen)
    return jnp.concatenate(dq, axis=2).astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_blocked.defvjp(_blocked_forward, _blocked_backward)
