"""The block of experts: an MLP for each, of which a router chooses a few for every token."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from slicewise.model.layer import Hidden, Layer
from slicewise.model.mlp import feed_forward
from slicewise.ops.experts import through_experts
from slicewise.parallel.exchange import add_up
from slicewise.parallel.sharding import between_blocks, in_use, layout_of, names, per_device, shard
from slicewise.spec.axes import CONTEXT_AXES
from slicewise.spec.model import ModelConfig


class Routing(NamedTuple):
    chosen: Int[Array, "batch seq k"]
    gates: Float[Array, "batch seq k"]
    load: Float[Array, "batch seq experts"]  # whose mean is 1 for an even share
    balance_loss: Float[Array, "batch seq"]
    z_loss: Float[Array, "batch seq"]


def experts(x: Hidden, layer: Layer) -> Hidden:
    model, own = layer.model, between_blocks(x)
    routing = route(own, layer.weights["router"], layer.loss_mask, model)
    layer.log("expert_load", routing.load)
    layer.add_loss("balance_loss", routing.balance_loss, model.balance_loss)
    layer.add_loss("router_z_loss", routing.z_loss, model.router_z_loss)

    matrices = ("gate", "up", "down") if model.gated_mlp else ("up", "down")
    weights = {name: layer.stored(f"expert_{name}") for name in matrices}
    mlp = partial(feed_forward, model)
    # Padding goes to no expert. Its tokens are all alike, and would crowd the same few.
    chosen = jnp.where(layer.segments[..., None] > 0, routing.chosen, model.experts)
    y = through_experts(mlp, weights, own, chosen, routing.gates, layer.compute)
    if model.shared_experts:
        y += mlp(x, lambda x, *wanted: layer.linear(x, *(f"shared_{name}" for name in wanted)))
    return y


def route(
    x: Float[Array, "batch seq width"],
    router: Float[Array, "width experts"],
    loss_mask: Bool[Array, "batch seq"],
    model: ModelConfig,
) -> Routing:
    """Each token's best experts and their gates, always in float32.

    The balance loss is the Switch Transformer's (arXiv 2101.03961), which is 1 when even. It is
    taken within each sequence, so that it does not depend on how a batch is split.
    """
    by_token = jax.sharding.PartitionSpec(*layout_of(x)[:2])
    in_sequence = (
        *in_use(CONTEXT_AXES),
        *names(by_token[1]),
    )  # the devices that have its other tokens

    def local(x: Array, router: Array, loss_mask: Array) -> Routing:
        scores = jnp.matmul(x.astype(jnp.float32), router, precision="highest")
        scores = checkpoint_name(scores, "router")
        probs = jax.nn.softmax(scores)
        # Always saved: computed again, a near tie could fall the other way.
        chosen = checkpoint_name(jax.lax.top_k(scores, model.experts_per_token)[1], "indices")
        picks = jax.nn.one_hot(chosen, model.experts)
        gates = (picks * probs[:, :, None]).sum(-1)
        if model.normalize_gates:
            gates /= gates.sum(-1, keepdims=True)
        counts = add_up((loss_mask[..., None] * picks.sum(2)).sum(1, keepdims=True), in_sequence)
        shares = counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)
        return Routing(
            chosen,
            gates,
            load=model.experts * picks.mean(2),
            balance_loss=model.experts * (shares * probs).sum(-1),
            z_loss=jnp.square(jax.nn.logsumexp(scores, axis=-1)),
        )

    loss_mask = jax.sharding.reshard(loss_mask, by_token)
    return per_device(local, by_token)(x, shard(router, None, None), loss_mask)
