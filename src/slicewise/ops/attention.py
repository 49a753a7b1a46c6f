"""Causal attention within packed documents, with grouped heads."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from slicewise.ops.matmul import einsum32
from slicewise.parallel.context import stripe_count, whole_keys
from slicewise.parallel.sharding import layout_of, per_device

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Segments = Int[Array, "batch keys"]

MASKED = -1e30
_MODULES = {
    "blocked": "blocked",
    "splash": "splash",
    "cudnn": "cudnn",
    "triton": "triton_attention",
}
_ON_GPUS = ("cudnn", "triton")


class Scoring(NamedTuple):
    # The tokens that one sees, itself included; 0 for all before it. A GPU's kernels take an array.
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
) -> Queries:
    """Rows and heads are independent, so each device attends over those that it holds.

    `windowed` says whether the window applies, in a scan over layers of which only some have it.
    """
    if windowed is not None and kernel not in _ON_GPUS:  # where a branch would wait for the host
        attend = partial(attention, q, k, v, segments, kernel)
        whole = scoring._replace(window=0)
        return jax.lax.cond(windowed, lambda: attend(scoring), lambda: attend(whole))
    local, stride = _implementation(kernel), stripe_count()

    def scored(q: Queries, k: Keys, v: Keys, segments: Segments, *windowed: Array) -> Queries:
        if stride > 1:
            k, v, segments = whole_keys(k, v, segments, stride)
        window = scoring.window * windowed[0] if windowed else scoring.window
        return local(q, k, v, segments, scoring._replace(window=window, stride=stride))

    arrays = [q, k, v, segments] + ([] if windowed is None else [windowed])
    return per_device(scored, layout_of(q), every_axis=kernel in ("splash", *_ON_GPUS))(*arrays)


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
