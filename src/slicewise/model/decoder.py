"""The decoder: one forward pass, for training and for decoding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from slicewise.data.batch import Batch
from slicewise.model.blocks import block
from slicewise.model.cache import Cache
from slicewise.model.layer import Hidden, Ids, Layer, Weights, norm
from slicewise.model.rope import rotation
from slicewise.ops import loss
from slicewise.ops.embedding import look_up
from slicewise.spec.config import ComputeConfig, ModelConfig

# What each `compute.remat` policy keeps of a layer for the backward pass, besides its input.
# The default, `matmuls`, redoes only elementwise work, which is as cheap as storing its results.
_QKV = ("query", "key", "value")
KEPT = {"attention": (*_QKV, "attended", "attention_out"), "qkv": _QKV, "full": ()}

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
    if model.scale_embeddings:
        x *= model.width**0.5
    if model.positions == "learned":
        x += look_up(weights["positions"], positions, compute.dtype)
    ropes = dict.fromkeys(map(model.rope, (False, True))) if model.positions == "rope" else ()
    rotations = [rotation(positions, model.head_dim, *rope) for rope in ropes]

    def one_layer(carry: Carry, inputs: tuple[Array, Weights]) -> tuple[Carry, None]:
        (x, cache), (index, own) = carry, inputs
        layer = Layer(model, compute, own, index, positions, segments, rotations, cache)
        for place, name in (("attention", model.attention_block), ("mlp", model.mlp_block)):
            y = x if model.norm_placement == "post" else layer.norm(x, f"{place}_norm")
            y = block(name)(y, layer)
            x += y if model.norm_placement == "pre" else layer.norm(y, f"{place}_out_norm")
        return (x, layer.cache), None

    stacked = {
        path.removeprefix("layers."): weight
        for path, weight in weights.items()
        if path.startswith("layers.")
    }
    body = one_layer
    if compute.remat != "none":
        kept = KEPT.get(compute.remat, (*stacked, "attended"))
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        body = jax.checkpoint(one_layer, policy=policy, prevent_cse=False)
    (x, cache), _ = jax.lax.scan(body, (x, cache), (jnp.arange(model.layers), stacked))
    return norm(x, weights, "final_norm", model), cache


def logits(weights: Weights, hidden: Hidden, model: ModelConfig) -> Float[Array, "batch seq vocab"]:
    return loss.logits(hidden, _head(weights, model), model.logit_softcap)


def summed_loss(
    weights: Weights, batch: Batch[Array], model: ModelConfig, compute: ComputeConfig
) -> tuple[Array, Array]:
    """The objective and the plain cross-entropy, each summed over the counted tokens."""
    hidden, _ = decoder(weights, batch.tokens, batch.positions, batch.segments, model, compute)
    head, cap = _head(weights, model), model.logit_softcap
    return loss.cross_entropy(hidden, head, batch.targets, batch.counted, model.z_loss, cap)


def _head(weights: Weights, model: ModelConfig) -> Array:
    return weights["embedding" if model.tie_embeddings else "head"]
