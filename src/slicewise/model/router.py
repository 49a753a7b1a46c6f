"""Which experts a token goes to, and how evenly the tokens are spread over them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from slicewise.ops.matvec import cast
from slicewise.parallel.context import stripe_count
from slicewise.parallel.sharding import layout_of, per_device, shard
from slicewise.spec.model import ModelConfig


class Routing(NamedTuple):
    """Sums over the counted tokens. The losses are also summed over the layers."""

    balance: Float[Array, ""]
    z: Float[Array, ""]
    load: Float[Array, "layers experts"]


def no_routing(model: ModelConfig) -> Routing | None:
    zero, load = jnp.zeros(()), jnp.zeros((model.layers, model.experts))
    return Routing(zero, zero, load) if model.sparse_layers else None


def route(
    x: Float[Array, "batch seq width"],
    router: Float[Array, "width experts"],
    counted: Bool[Array, "batch seq"],
    layer: Int[Array, ""],
    model: ModelConfig,
) -> tuple[Int[Array, "batch seq k"], Float[Array, "batch seq k"], Routing]:
    """Each token's best experts and their gates, always in float32.

    The balance loss is the Switch Transformer's (arXiv 2101.03961), which is 1 when even. It is
    taken within each sequence, so that it does not depend on how a batch is split.
    """
    stripes = stripe_count()

    def local(x: Array, router: Array, counted: Array) -> tuple[Array, ...]:
        scores = jnp.matmul(x.astype(jnp.float32), cast(router, jnp.float32), precision="highest")
        chances = jax.nn.softmax(scores)
        # Always saved: computed again, a near tie could fall the other way.
        chosen = checkpoint_name(jax.lax.top_k(scores, model.experts_per_token)[1], "routed")
        picks = jax.nn.one_hot(chosen, model.experts)
        gates = (picks * chances[:, :, None]).sum(-1)
        if model.normalize_gates:
            gates /= gates.sum(-1, keepdims=True)
        load, mass = ((counted[..., None] * y).sum(1) for y in (picks.sum(2), chances))
        whole = jax.lax.psum(load, "context") if stripes > 1 else load
        shares = whole / jnp.maximum(whole.sum(-1, keepdims=True), 1)
        balance = model.experts * (shares * mass).sum(-1)
        z = (counted * jnp.square(jax.nn.logsumexp(scores, axis=-1))).sum(1)
        return chosen, gates, balance, z, load

    by_row = jax.sharding.PartitionSpec(layout_of(x)[0])
    chosen, gates, balance, z, load = per_device(local, by_row)(
        x, shard(router, None, None), counted
    )
    here = jnp.arange(model.layers)[:, None] == layer
    return chosen, gates, Routing(balance.sum(), z.sum(), here * load.sum(0))
