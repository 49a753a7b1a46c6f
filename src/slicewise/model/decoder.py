"""The decoder: one forward pass, for training and for decoding."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from slicewise.data.batch import Batch
from slicewise.model.blocks import block
from slicewise.model.cache import Cache
from slicewise.model.layer import Hidden, Ids, Layer, Rows, Weights, norm
from slicewise.model.rope import rotation
from slicewise.model.router import Routing, no_routing
from slicewise.model.stack import Carry, run_layers
from slicewise.ops import loss
from slicewise.ops.embedding import look_up
from slicewise.parallel.context import striped
from slicewise.spec.config import ComputeConfig
from slicewise.spec.model import ModelConfig


class Sums(NamedTuple):
    """Over the counted tokens."""

    nats: Float[Array, ""]
    routing: Routing | None
    spread: Array | None = None  # of the gradient's parts, for the noise scale


def decoder(
    weights: Weights,
    tokens: Ids,
    positions: Ids,
    segments: Ids,
    counted: Ids,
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
    rows = Rows(
        positions, segments, counted, [rotation(positions, model.head_dim, *r) for r in ropes]
    )

    def one_layer(carry: Carry, rows: Rows, index: Array, own: Weights) -> Carry:
        x, layer = carry.x, Layer(model, compute, own, index, rows, carry.cache, carry.routing)
        mlp = "experts" if "router" in own else model.mlp_block
        for place, name in (("attention", model.attention_block), ("mlp", mlp)):
            with jax.named_scope(name):
                y = x if model.norm_placement == "post" else layer.norm(x, f"{place}_norm")
                y = block(name)(y, layer)
                x += y if model.norm_placement == "pre" else layer.norm(y, f"{place}_out_norm")
        return Carry(x, layer.cache, layer.routing)

    last = run_layers(one_layer, Carry(x, cache, no_routing(model)), rows, weights, model, compute)
    return last._replace(x=norm(last.x, weights, "final_norm", model))


def logits(weights: Weights, hidden: Hidden, model: ModelConfig) -> Float[Array, "batch seq vocab"]:
    return loss.logits(hidden, _head(weights, model), model.logit_softcap)


def summed_loss(
    weights: Weights, batch: Batch[Array], model: ModelConfig, compute: ComputeConfig
) -> tuple[Array, Sums]:
    """The objective, summed over the counted tokens, and what is reported."""
    tokens, targets, segments, positions, counted = jax.tree.map(striped, batch)
    hidden, _, routing = decoder(weights, tokens, positions, segments, counted, model, compute)
    head, cap = _head(weights, model), model.logit_softcap
    objective, nats = loss.cross_entropy(hidden, head, targets, counted, model.z_loss, cap)
    if routing:
        penalty = model.balance_loss * routing.balance + model.router_z_loss * routing.z
        objective += penalty / len(model.sparse_layers)
    return objective, Sums(nats, routing)


def _head(weights: Weights, model: ModelConfig) -> Array:
    return weights["embedding" if model.tie_embeddings else "head"]
