"""DiLoCo (arXiv 2311.08105): slices train alone, and now and then take one step together."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.model.layer import Weights
from slicewise.parallel.sharding import degrees, layout_of
from slicewise.spec.config import DilocoConfig
from slicewise.spec.objectives import Mean
from slicewise.training.objective import Frozen
from slicewise.training.step import COUNT, Controls, Metrics, TrainState

_SLICES = "dcn_data"


class Rounds(NamedTuple):
    slices: TrainState  # each slice's own, along a first axis
    shared: Weights  # as of the round's start
    momentum: Weights


def start(state: TrainState) -> Rounds:
    return Rounds(
        jax.tree.map(_for_each, state), state.weights, optax.tree.zeros_like(state.weights)
    )


def inner_step(
    step: Callable[..., tuple[TrainState, Metrics]],
    rounds: Rounds,
    frozen: Frozen,
    batch: Any,
    controls: Controls,
) -> tuple[Rounds, Metrics]:
    """An ordinary step in each slice, on its own examples. Only the metrics cross DCN."""

    def alone(state: TrainState, frozen: Frozen, batch: Any, controls: Controls, seed: Any) -> Any:
        state = jax.tree.map(lambda x: x[0], state)
        results = step(state, frozen, batch, controls._replace(seed=seed[0]))
        return jax.tree.map(lambda x: x[None], results)

    each, same = PartitionSpec(_SLICES), PartitionSpec()
    seeds = controls.seed + jnp.arange(degrees()[_SLICES], dtype=jnp.uint32) * 0x3C6EF372
    slices, metrics = jax.shard_map(
        alone,
        in_specs=(each, same, each, same, each),
        out_specs=each,
        axis_names={_SLICES},
        check_vma=False,
    )(rounds.slices, frozen, batch, controls, reshard(seeds, each))
    # Means over all slices' tokens, in one exchange.
    counts = metrics.pop(COUNT)
    *sums, total = (jnp.stack([*metrics.values(), jnp.ones_like(counts)]) * counts).sum(1)
    means = {name: Mean(x, total).value for name, x in zip(metrics, sums, strict=True)}
    return rounds._replace(slices=slices), means | {COUNT: total}


def outer_step(rounds: Rounds, diloco: DilocoConfig, optimized: Collection[str]) -> Rounds:
    """Nesterov momentum, with the slices' mean change as the gradient. Adam's moments stay, and
    buffers are only averaged."""
    mean = average(rounds)
    change = optax.tree.sub(rounds.shared, mean)
    momentum = optax.tree.add_scale(change, diloco.momentum, rounds.momentum)
    direction = optax.tree.add_scale(change, diloco.momentum, momentum)
    stepped = optax.tree.add_scale(rounds.shared, -diloco.lr, direction)
    shared = mean | {path: stepped[path] for path in optimized}
    return Rounds(rounds.slices._replace(weights=jax.tree.map(_for_each, shared)), shared, momentum)


def average(rounds: Rounds) -> Weights:
    """The model as of now. At the end of a round, all slices have it."""
    return jax.tree.map(lambda x: x.mean(0), rounds.slices.weights)


def _for_each(x: Array) -> Array:
    copies = jnp.broadcast_to(x, (degrees()[_SLICES], *x.shape))
    return reshard(copies, PartitionSpec(_SLICES, *layout_of(x)))
