"""Causal attention within packed documents, with grouped heads."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from slicewise.ops.matmul import einsum32
from slicewise.parallel.context import (
    own_heads,
    stripe_count,
    to_heads,
    to_stripes,
    whole_keys,
    whole_segments,
)
from slicewise.parallel.sharding import layout_of, on_each_device
from slicewise.spec.context import split_context
from slicewise.spec.kernels import ANY_VALUE_SIZE

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Segments = Int[Array, "batch keys"]
Sinks = Float[Array, "heads"] | None

MASKED = -1e30
_MODULES = {
    "native": "native_attention",
    "blocked": "blocked",
    "splash": "splash",
    "cudnn": "cudnn",
    "triton": "triton_attention",
}
_ON_GPUS = ("cudnn", "triton")


class Scoring(NamedTuple):
    # The tokens that one sees, itself included; 0 for all before it. Some kernels take an array.
    window: Any = 0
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
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    kernel: str,
    scoring: Scoring,
    windowed: Bool[Array, ""] | None = None,
    normed: bool = False,
    sinks: Sinks = None,
) -> Queries:
    """Rows and heads are independent, so each device attends over those that it holds.

    `windowed` says whether the window applies, in a scan over layers of which only some have it.
    `normed` says that the queries and keys have been through a norm since their projections.
    `sinks` are laid out as the queries' heads are. Values may have another size than keys.
    """

    def local(
        q: Queries, k: Keys, v: Keys, segments: Segments, windowed: Any, sinks: Sinks
    ) -> Queries:
        if stripes == 1:
            return _attend(q, k, v, segments, kernel, scoring, windowed, sinks)
        split = split_context(q.shape[2], k.shape[2], stripes)
        q = to_heads(q, split)
        k, v = (to_heads(x, split, split.key_copies) for x in (k, v))
        # A remat policy that keeps the projections keeps these in their place, and so sends them
        # only once. That would cost memory where keys are copied, or a norm needs its input too.
        if not normed:
            q = checkpoint_name(q, "query")
        if split.key_copies == 1:
            k, v = k if normed else checkpoint_name(k, "key"), checkpoint_name(v, "value")
        k, v = whole_keys(k, split), whole_keys(v, split)
        segments = checkpoint_name(whole_segments(segments, split), "indices")
        sinks = None if sinks is None else own_heads(sinks, split)
        strided = scoring._replace(stride=split.stripes)
        return to_stripes(_attend(q, k, v, segments, kernel, strided, windowed, sinks), split)

    stripes, in_pallas = stripe_count(), kernel in ("splash", *_ON_GPUS)
    arrays = q, k, v, segments, windowed, sinks
    return on_each_device(local, layout_of(q), *arrays, every_axis=in_pallas, scatters=stripes > 1)


def _attend(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    kernel: str,
    scoring: Scoring,
    windowed: Bool[Array, ""] | None,
    sinks: Sinks,
) -> Queries:
    size, value_size = q.shape[3], v.shape[3]
    if size != value_size and kernel not in ANY_VALUE_SIZE:
        widest = max(size, value_size)
        if size < widest:  # the kernel divides the scores by the root of the size that it sees
            q = (q.astype(jnp.float32) * (widest / size) ** 0.5).astype(q.dtype)
        q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, widest - x.shape[3])]) for x in (q, k, v))
        return _attend(q, k, v, segments, kernel, scoring, windowed, sinks)[..., :value_size]
    attend = partial(_implementation(kernel), q, k, v, segments, sinks=sinks)
    if windowed is None:
        return attend(scoring)
    if kernel in ("native", *_ON_GPUS):  # on a GPU, a branch would wait for the host
        return attend(scoring._replace(window=scoring.window * windowed))
    whole = scoring._replace(window=0)
    return jax.lax.cond(windowed, lambda: attend(scoring), lambda: attend(whole))


def _implementation(kernel: str) -> Callable[..., Queries]:
    """Imported only when it is chosen, since Pallas takes a while."""
    if kernel == "reference":
        return reference_attention
    return getattr(import_module(f"slicewise.ops.{_MODULES[kernel]}"), f"{kernel}_attention")


def reference_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, scoring: Scoring, sinks: Sinks = None
) -> Queries:
    places = scoring.places(jnp.arange(q.shape[1]))
    visible = scoring.visible(places[:, None] - jnp.arange(k.shape[1]))
    visible &= query_segments(segments, scoring)[:, :, None] == segments[:, None]
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    batch, seq, heads, head_dim = q.shape
    grouped = q.reshape(batch, seq, k.shape[1], -1, head_dim)
    scores = einsum32("bqhgd,bhkd->bhgqk", grouped, k) * head_dim**-0.5
    scores = jnp.where(visible[:, None, None], softcap(scores, scoring.softcap), MASKED)
    if sinks is None:
        weights = jax.nn.softmax(scores)
    else:
        log_sums = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        weights = jnp.exp(scores - jnp.logaddexp(log_sums, sinks.reshape(k.shape[1], -1, 1, 1)))
    out = jnp.einsum("bhgqk,bhkd->bqhgd", weights.astype(v.dtype), v)
    return out.reshape(batch, seq, heads, -1).astype(q.dtype)


# A sink is one more key, with a fixed score and a value of zero. So it only adds to a query's
# log-sum-exp and shrinks its result, and a flash kernel's backward pass, given those two, is right.


def with_sinks(
    out: Queries, log_sums: Float[Array, "batch heads seq"], sinks: Sinks
) -> tuple[Queries, Float[Array, "batch heads seq"]]:
    if sinks is None:
        return out, log_sums
    share = jax.nn.sigmoid(log_sums - sinks[:, None]).swapaxes(1, 2)[..., None]
    return (out * share).astype(out.dtype), jnp.logaddexp(log_sums, sinks[:, None])


def sinks_gradient(
    out: Queries, log_sums: Float[Array, "batch heads seq"], sinks: Sinks, d_out: Queries
) -> Sinks:
    """From what `with_sinks` has returned."""
    if sinks is None:
        return None
    expected = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)
    return -(jnp.exp(sinks[:, None] - log_sums) * expected).sum((0, 2))
