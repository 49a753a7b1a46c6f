"""The decoder: one forward pass, for training and for decoding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from slicewise.data.batch import Batch
from slicewise.model import blocks
from slicewise.model.blocks import Hidden, Weights
from slicewise.model.cache import Cache
from slicewise.ops.attention import attention
from slicewise.ops.embedding import look_up
from slicewise.ops.loss import cross_entropy
from slicewise.spec.config import ComputeConfig, ModelConfig

# What each `compute.remat` policy keeps of a layer for the backward pass, besides its input.
# The default, `matmuls`, redoes only elementwise work, which is as cheap as storing its results.
_QKV = ("query", "key", "value")
KEPT = {
    "matmuls": (*_QKV, "attended", "attention_out", "gate", "up"),
    "attention": (*_QKV, "attended", "attention_out"),
    "qkv": _QKV,
    "full": (),
}

Ids = Int[Array, "batch seq"]
Carry = tuple[Hidden, Cache | None]


def decoder(
    weights: Weights,
    tokens: Ids,
    positions: Ids,
    segments: Ids,
    model: ModelConfig,
    compute: ComputeConfig,
    cache: Cache | None = None,
) -> Carry:
    """The final hidden states. A token sees those before it in its segment, or in the cache."""
    x = look_up(weights["embedding"], tokens, compute.dtype)
    if model.positions == "learned":
        x += look_up(weights["positions"], positions, compute.dtype)
    rope = blocks.rotation(positions, model) if model.positions == "rope" else None

    def layer(carry: Carry, inputs: tuple[Array, Weights]) -> tuple[Carry, None]:
        (x, cache), (index, own) = carry, inputs
        normed = blocks.norm(x, own, "attention_norm", model)
        q, k, v = blocks.queries_keys_values(normed, own, rope, model)
        if cache is None:
            attended = attention(q, k, v, segments, compute.attention)
        else:
            attended, cache = cache.attend(index, q, k, v, positions)
        x += blocks.linear(attended.reshape(*tokens.shape, -1), own, "attention_out")[0]
        x += blocks.mlp(blocks.norm(x, own, "mlp_norm", model), own, model)
        return (x, cache), None

    body = layer
    if compute.remat != "none":
        policy = jax.checkpoint_policies.save_only_these_names(*KEPT[compute.remat])
        body = jax.checkpoint(layer, policy=policy, prevent_cse=False)
    stacked = {
        path.removeprefix("layers."): weight
        for path, weight in weights.items()
        if path.startswith("layers.")
    }
    (x, cache), _ = jax.lax.scan(body, (x, cache), (jnp.arange(model.layers), stacked))
    return blocks.norm(x, weights, "final_norm", model), cache


def head(weights: Weights, model: ModelConfig) -> Array:
    return weights["embedding" if model.tie_embeddings else "head"]


def summed_loss(
    weights: Weights, batch: Batch[Array], model: ModelConfig, compute: ComputeConfig
) -> tuple[Array, Array]:
    """The objective and the plain cross-entropy, each summed over the counted tokens."""
    hidden, _ = decoder(weights, batch.tokens, batch.positions, batch.segments, model, compute)
    return cross_entropy(hidden, head(weights, model), batch.targets, batch.counted, model.z_loss)
