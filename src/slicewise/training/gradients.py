"""The loss and its gradients over a whole batch, however it is split."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.data.batch import Batch
from slicewise.model.decoder import Sums, summed_loss
from slicewise.model.layer import Weights
from slicewise.model.router import no_routing
from slicewise.model.weights import with_frozen
from slicewise.parallel.pipeline import stage_count
from slicewise.parallel.sharding import degrees, gather_over, layout_of, precision, shard
from slicewise.spec.axes import REPLICA_AXES
from slicewise.spec.config import ComputeConfig, LoraConfig
from slicewise.spec.model import ModelConfig
from slicewise.training.noise import spread_of

Totals = tuple[Sums, Weights]  # with the gradients, also summed over the counted tokens
Summer = Callable[[Weights, Weights, Batch[Array]], Totals]


def loss_and_gradients(
    weights: Weights,
    frozen: Weights,
    batch: Batch[Array],
    model: ModelConfig,
    lora: LoraConfig,
    compute: ComputeConfig,
    parts: int,
    noise: bool = False,
) -> Totals:
    """Sums over `parts` microbatches, divided once by the whole batch's counted tokens."""

    def loss(weights: Weights, frozen: Weights, rows: Batch[Array]) -> tuple[Array, Sums]:
        return summed_loss(with_frozen(weights, frozen, lora), rows, model, compute)

    def sums(weights: Weights, frozen: Weights, rows: Batch[Array]) -> Totals:
        gradients, reported = jax.grad(loss, has_aux=True)(weights, frozen, rows)
        spread = spread_of(gradients, rows.counted) if noise else None
        return reported._replace(spread=spread), gradients

    with precision(compute.dtype):
        whole = partial(_accumulate, sums, model, parts, noise) if parts > 1 else sums
        if parts > 1 or stage_count() > 1 or noise:
            whole = partial(_in_each_replica, whole)
        total = whole(weights, frozen, batch)
    return optax.tree.scale(1 / jnp.maximum(batch.counted.sum(), 1), total)


def _accumulate(
    sums: Summer,
    model: ModelConfig,
    parts: int,
    noise: bool,
    weights: Weights,
    frozen: Weights,
    batch: Batch[Array],
) -> Totals:
    def split(x: Array) -> Array:
        # Microbatch i takes every `parts`-th row, so each row stays on its device.
        return shard(x.reshape(-1, parts, x.shape[1]).swapaxes(0, 1), None, "examples", None)

    def add(total: Totals, microbatch: Batch[Array]) -> tuple[Totals, None]:
        return optax.tree.add(total, sums(weights, frozen, microbatch)), None

    zero = Sums(jnp.zeros(()), no_routing(model), jnp.zeros(2) if noise else None)
    return jax.lax.scan(add, (zero, optax.tree.zeros_like(weights)), jax.tree.map(split, batch))[0]


def _in_each_replica(
    sums: Summer, weights: Weights, frozen: Weights, batch: Batch[Array]
) -> Totals:
    """Each replica sums over its own rows, and the replicas' sums are added once.

    Left to the compiler, gradients would cross DCN for every microbatch.
    """
    axes = tuple(axis for axis in REPLICA_AXES if degrees().get(axis, 1) > 1)
    if not axes:
        return sums(weights, frozen, batch)
    reported, gradients = jax.shard_map(
        lambda *own: jax.tree.map(lambda x: x[None], sums(*own)),
        in_specs=(PartitionSpec(), PartitionSpec(), PartitionSpec(axes)),
        out_specs=PartitionSpec(axes),
        axis_names=set(axes),
        check_vma=False,
    )(*jax.tree.map(partial(gather_over, axes=axes), (weights, frozen)), batch)
    return jax.tree.map(lambda x: x.sum(0), reported), {
        p: reshard(gradients[p].sum(0), layout_of(weights[p])) for p in weights
    }
