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
    stripe_count,
    to_heads,
    to_stripes,
    whole_keys,
    whole_segments,
)
from slicewise.parallel.sharding import layout_of, per_device
from slicewise.spec.context import split_context

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Segments = Int[Array, "batch keys"]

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
) -> Queries:
    """Rows and heads are independent, so each device attends over those that it holds.

    `windowed` says whether the window applies, in a scan over layers of which only some have it.
    `normed` says that the queries and keys have been through a norm since their projections.
    """

    def local(q: Queries, k: Keys, v: Keys, segments: Segments, *windowed: Array) -> Queries:
        if stripes == 1:
            return _attend(q, k, v, segments, kernel, scoring, *windowed)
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
        out = _attend(q, k, v, segments, kernel, scoring._replace(stride=split.stripes), *windowed)
        return to_stripes(out, split)

    stripes, arrays = stripe_count(), [q, k, v, segments] + ([] if windowed is None else [windowed])
    in_pallas = kernel in ("splash", *_ON_GPUS)
    return per_device(local, layout_of(q), in_pallas, scatters=stripes > 1)(*arrays)


def _attend(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    kernel: str,
    scoring: Scoring,
    windowed: Bool[Array, ""] | None = None,
) -> Queries:
    attend = partial(_implementation(kernel), q, k, v, segments)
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
    scores = jnp.where(visible[:, None, None], softcap(scores, cap), MASKED)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bhkd->bqhgd", weights, v).reshape(q.shape).astype(q.dtype)
