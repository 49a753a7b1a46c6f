"""cuDNN's flash attention for GPUs. All use of JAX's private wrapper for it is here."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jaxtyping import Array, Int

from slicewise.ops.attention import Keys, Queries, Scoring, Segments, blocked_attention

# The packed kernel is compiled for a most documents in a row, and works on a float32 copy of the
# queries for each of them.
_MOST_DOCUMENTS = 32
_WORKSPACE_BYTES = 2**32


def cudnn_attention(q: Queries, k: Keys, v: Keys, segments: Segments, scoring: Scoring) -> Queries:
    """The device's rows choose a kernel at every step, so any packing gives the right result."""
    most = min(max(_WORKSPACE_BYTES // (4 * q.size), 4), _MOST_DOCUMENTS)
    flash = partial(
        wrapper.dot_product_attention,
        scale=q.shape[-1] ** -0.5,
        sliding_window_length=scoring.window or None,
    )

    def whole(q: Queries, k: Keys, v: Keys) -> Any:
        return flash(q, k, v, mask_type=wrapper.MaskType.CAUSAL)

    def packed(q: Queries, k: Keys, v: Keys) -> Any:
        starts, lengths = _documents(segments, most)
        mask = wrapper.MaskType.PADDING_CAUSAL
        spans: Any = dict(q_seqlen=lengths, kv_seqlen=lengths, q_offsets=starts, kv_offsets=starts)
        return flash(q, k, v, mask_type=mask, **spans)

    @jax.checkpoint  # or every layer would save room for what this rare case keeps
    def crowded(q: Queries, k: Keys, v: Keys) -> Any:
        def one(row: list[Array]) -> Array:
            q, k, v, segments = (x[None] for x in row)
            return blocked_attention(q, k, v, segments, scoring)[0]

        return jax.lax.map(one, [q, k, v, segments])

    count = _numbered(segments).max() + 1
    return jax.lax.switch(jnp.int32(count > 1) + (count > most), [whole, packed, crowded], q, k, v)


def _numbered(segments: Segments) -> Segments:
    """From 0 in each row. Padding counts as one more document."""
    return jnp.pad(jnp.cumsum(segments[:, 1:] != segments[:, :-1], axis=1), ((0, 0), (1, 0)))


def _documents(
    segments: Segments, most: int
) -> tuple[Int[Array, "batch most+1"], Int[Array, "batch most"]]:
    """Where each starts, and its length, with -1 for those that a row doesn't have."""
    lengths = (_numbered(segments)[:, :, None] == jnp.arange(most + 1)).sum(1, dtype=jnp.int32)
    starts = jnp.cumsum(lengths, axis=1) - lengths
    return jnp.where(lengths, starts, -1), jnp.where(lengths, lengths, -1)[:, :-1]


def assume_hopper() -> None:
    """For a GPU that is not there: the wrapper would ask this machine what it has."""
    setattr(wrapper, "check_cudnn_version", lambda: 91200)  # noqa: B010
    setattr(wrapper, "check_compute_capability", lambda least: float(least) <= 9.0)  # noqa: B010
