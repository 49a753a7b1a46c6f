"""Splash attention, JAX's flash-attention kernel for TPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from slicewise.ops.attention import Scoring, query_segments
from slicewise.parallel.sharding import on_cpu

_LANES = 128
_BLOCKS = (512, 256, 128)  # the largest that divides the length is used


def splash_attention(
    q: Float[Array, "batch seq heads head_dim"],
    k: Float[Array, "batch keys kv_heads head_dim"],
    v: Float[Array, "batch keys kv_heads head_dim"],
    segments: Int[Array, "batch keys"],
    scoring: Scoring,
) -> Float[Array, "batch seq heads head_dim"]:
    """On a CPU the kernel is interpreted, which is slow but lets it be tested."""
    _, seq, heads, head_dim = q.shape
    # The kernel takes whole blocks. Padding comes last, so the causal mask hides it.
    keys, padded = k.shape[1], seq + -seq % _LANES
    shape = (padded, padded * scoring.stride)
    block = next(size for size in _BLOCKS if padded % size == 0)
    mask: Any = splash.CausalMask(shape)
    if scoring.window:
        mask = splash.LocalMask(shape, (scoring.window - 1, 0), offset=0)
    mask.q_sequence = scoring.places(mask.q_sequence)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        attn_logits_soft_cap=scoring.softcap or None,
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        residual_checkpoint_name="attended",
        interpret=on_cpu(),
    )

    def pad(x: Array) -> Array:
        extra = shape[x.shape[1] == keys] - x.shape[1]
        return jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))

    q, k, v = (pad(x).swapaxes(1, 2) for x in (q * head_dim**-0.5, k, v))
    out = jax.vmap(kernel)(
        q, k, v, splash.SegmentIds(pad(query_segments(segments, scoring)), pad(segments))
    )
    return out.swapaxes(1, 2)[:, :seq]
