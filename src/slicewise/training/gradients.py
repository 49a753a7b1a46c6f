"""The loss and its gradients over a whole batch, however it is split."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.data.batch import Batch
from slicewise.model.blocks import Weights
from slicewise.model.decoder import summed_loss
from slicewise.parallel.sharding import degrees, gather_over, layout_of, precision, shard
from slicewise.spec.axes import REPLICA_AXES
from slicewise.spec.config import ComputeConfig, ModelConfig

Sums = tuple[Array, Weights]  # of the cross-entropy and of the gradients, over counted tokens
Summer = Callable[[Weights, Batch[Array]], Sums]


def loss_and_gradients(
    weights: Weights, batch: Batch[Array], model: ModelConfig, compute: ComputeConfig, parts: int
) -> tuple[Array, Weights]:
    """Sums over `parts` microbatches, divided once by the whole batch's counted tokens."""

    def sums(weights: Weights, rows: Batch[Array]) -> Sums:
        gradients, nats = jax.grad(summed_loss, has_aux=True)(weights, rows, model, compute)
        return nats, gradients

    with precision(compute.dtype):
        if parts == 1:
            total = sums(weights, batch)
        else:
            total = _in_each_replica(partial(_accumulate, sums, parts), weights, batch)
    return optax.tree.scale(1 / jnp.maximum(batch.counted.sum(), 1), total)


def _accumulate(sums: Summer, parts: int, weights: Weights, batch: Batch[Array]) -> Sums:
    def split(x: Array) -> Array:
        # Microbatch i takes every `parts`-th row, so each row stays on its device.
        return shard(x.reshape(-1, parts, x.shape[1]).swapaxes(0, 1), None, "batch", None)

    def add(total: Sums, microbatch: Batch[Array]) -> tuple[Sums, None]:
        return optax.tree.add(total, sums(weights, microbatch)), None

    zero = (jnp.zeros(()), optax.tree.zeros_like(weights))
    return jax.lax.scan(add, zero, jax.tree.map(split, batch))[0]


def _in_each_replica(sums: Summer, weights: Weights, batch: Batch[Array]) -> Sums:
    """Each replica sums over its own rows, and the replicas' sums are added once.

    Left to the compiler, gradients would cross DCN for every microbatch.
    """
    axes = tuple(axis for axis in REPLICA_AXES if degrees()[axis] > 1)
    if not axes:
        return sums(weights, batch)
    nats, gradients = jax.shard_map(
        lambda *own: jax.tree.map(lambda x: x[None], sums(*own)),
        in_specs=(PartitionSpec(), PartitionSpec(axes)),
        out_specs=PartitionSpec(axes),
        axis_names=set(axes),
        check_vma=False,
    )({path: gather_over(weight, axes) for path, weight in weights.items()}, batch)
    return nats.sum(), {p: reshard(gradients[p].sum(0), layout_of(weights[p])) for p in weights}
