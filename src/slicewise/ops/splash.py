"""Splash attention, JAX's flash-attention kernel for TPUs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from slicewise.ops.attention import Scoring, query_segments
from slicewise.parallel.sharding import device_kind, kernels
from slicewise.spec.hardware import find_device_kind

_LANES = 128
# A block's scores must fit in the vector memory that a kernel gets by default. Larger blocks
# keep the larger matrix units busy.
_LARGEST_BLOCK = {"tpu-v5p": 1024, "tpu-v6e": 1024, "tpu-v7x": 1024}
_USUAL_BLOCK = 512  # also the keys that are multiplied at a time
_MOST_FUSED_BLOCKS = 4  # the fused backward pass keeps a gradient of the queries for each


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
    mask: Any = splash.CausalMask(shape)
    if scoring.window:
        mask = splash.LocalMask(shape, (scoring.window - 1, 0), offset=0)
    mask.q_sequence = scoring.places(mask.q_sequence)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        attn_logits_soft_cap=scoring.softcap or None,
        block_sizes=_block_sizes(*shape, head_dim),
        residual_checkpoint_name="attended",
        interpret=kernels().interprets_pallas,
    )

    def pad(x: Array) -> Array:
        extra = shape[x.shape[1] == keys] - x.shape[1]
        return jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))

    q, k, v = (pad(x).swapaxes(1, 2) for x in (q * head_dim**-0.5, k, v))
    out = jax.vmap(kernel)(
        q, k, v, splash.SegmentIds(pad(query_segments(segments, scoring)), pad(segments))
    )
    return out.swapaxes(1, 2)[:, :seq]


def _block_sizes(queries: int, keys: int, head_dim: int) -> Any:
    chip = find_device_kind(device_kind())
    largest = _LARGEST_BLOCK.get(chip.name if chip and head_dim <= 128 else "", _USUAL_BLOCK)
    # With a single block, none of the masked half would be skipped.
    block = math.gcd(queries, largest if queries >= 2 * largest else _USUAL_BLOCK)
    at_a_time, fused = min(block, _USUAL_BLOCK), keys <= _MOST_FUSED_BLOCKS * block
    return splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=at_a_time,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=at_a_time,
        block_q_dq=None if fused else block,
        block_kv_dq=None if fused else block,
        use_fused_bwd_kernel=fused,
    )
