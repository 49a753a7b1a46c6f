"""The loss and its gradients over a whole batch, however it is split."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.data.batch import Batch
from slicewise.model.decoder import summed_loss
from slicewise.model.layer import Weights
from slicewise.model.weights import with_frozen
from slicewise.parallel.sharding import degrees, gather_over, layout_of, precision, shard
from slicewise.spec.axes import REPLICA_AXES
from slicewise.spec.config import ComputeConfig, LoraConfig, ModelConfig

Sums = tuple[Array, Weights]  # of the cross-entropy and of the gradients, over counted tokens
Summer = Callable[[Weights, Weights, Batch[Array]], Sums]


def loss_and_gradients(
    weights: Weights,
    frozen: Weights,
    batch: Batch[Array],
    model: ModelConfig,
    lora: LoraConfig,
    compute: ComputeConfig,
    parts: int,
) -> tuple[Array, Weights]:
    """Sums over `parts` microbatches, divided once by the whole batch's counted tokens."""

    def loss(weights: Weights, frozen: Weights, rows: Batch[Array]) -> tuple[Array, Array]:
        return summed_loss(with_frozen(weights, frozen, lora), rows, model, compute)

    def sums(weights: Weights, frozen: Weights, rows: Batch[Array]) -> Sums:
        gradients, nats = jax.grad(loss, has_aux=True)(weights, frozen, rows)
        return nats, gradients

    with precision(compute.dtype):
        if parts == 1:
            total = sums(weights, frozen, batch)
        else:
            total = _in_each_replica(partial(_accumulate, sums, parts), weights, frozen, batch)
    return optax.tree.scale(1 / jnp.maximum(batch.counted.sum(), 1), total)


def _accumulate(
    sums: Summer, parts: int, weights: Weights, frozen: Weights, batch: Batch[Array]
) -> Sums:
    def split(x: Array) -> Array:
        # Microbatch i takes every `parts`-th row, so each row stays on its device.
        return shard(x.reshape(-1, parts, x.shape[1]).swapaxes(0, 1), None, "batch", None)

    def add(total: Sums, microbatch: Batch[Array]) -> tuple[Sums, None]:
        return optax.tree.add(total, sums(weights, frozen, microbatch)), None

    zero = (jnp.zeros(()), optax.tree.zeros_like(weights))
    return jax.lax.scan(add, zero, jax.tree.map(split, batch))[0]


def _in_each_replica(sums: Summer, weights: Weights, frozen: Weights, batch: Batch[Array]) -> Sums:
    """Each replica sums over its own rows, and the replicas' sums are added once.

    Left to the compiler, gradients would cross DCN for every microbatch.
    """
    axes = tuple(axis for axis in REPLICA_AXES if degrees()[axis] > 1)
    if not axes:
        return sums(weights, frozen, batch)
    nats, gradients = jax.shard_map(
        lambda *own: jax.tree.map(lambda x: x[None], sums(*own)),
        in_specs=(PartitionSpec(), PartitionSpec(), PartitionSpec(axes)),
        out_specs=PartitionSpec(axes),
        axis_names=set(axes),
        check_vma=False,
    )(*jax.tree.map(partial(gather_over, axes=axes), (weights, frozen)), batch)
    return nats.sum(), {p: reshard(gradients[p].sum(0), layout_of(weights[p])) for p in weights}
