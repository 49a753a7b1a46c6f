"""DiLoCo (arXiv 2311.08105): slices train alone, and now and then take one step together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.data.batch import Batch
from slicewise.model.layer import Weights
from slicewise.parallel.sharding import degrees, layout_of
from slicewise.spec.config import DilocoConfig
from slicewise.training.step import Controls, Figures, State

_SLICES = "dcn_data"


class Rounds(NamedTuple):
    slices: State  # each slice's own, along a first axis
    shared: Weights  # as of the round's start
    momentum: Weights


def start(state: State) -> Rounds:
    return Rounds(
        jax.tree.map(_for_each, state), state.weights, optax.tree.zeros_like(state.weights)
    )


def inner_step(
    step: Callable[..., tuple[State, Figures]],
    rounds: Rounds,
    frozen: Weights,
    batch: Batch[Array],
    controls: Controls,
) -> tuple[Rounds, Figures]:
    """An ordinary step in each slice, on its own rows. Only the reported figures cross DCN."""

    def alone(state: State, frozen: Weights, batch: Batch[Array], controls: Controls) -> Any:
        state, figures = step(jax.tree.map(lambda x: x[0], state), frozen, batch, controls)
        return jax.tree.map(lambda x: x[None], (state, figures, batch.counted.sum()))

    each, same = PartitionSpec(_SLICES), PartitionSpec()
    slices, figures, tokens = jax.shard_map(
        alone,
        in_specs=(each, same, each, same),
        out_specs=each,
        axis_names={_SLICES},
        check_vma=False,
    )(rounds.slices, frozen, batch, controls)
    # Means over all slices' tokens, in one exchange.
    *sums, total = (jnp.stack([*figures.values(), jnp.ones_like(tokens)]) * tokens).sum(1)
    means = {key: x / jnp.maximum(total, 1) for key, x in zip(figures, sums, strict=True)}
    return rounds._replace(slices=slices), means


def outer_step(rounds: Rounds, diloco: DilocoConfig) -> Rounds:
    """Nesterov momentum, with the slices' mean change as the gradient. Adam's moments stay."""
    change = optax.tree.sub(rounds.shared, average(rounds))
    momentum = optax.tree.add_scale(change, diloco.momentum, rounds.momentum)
    direction = optax.tree.add_scale(change, diloco.momentum, momentum)
    shared = optax.tree.add_scale(rounds.shared, -diloco.lr, direction)
    return Rounds(rounds.slices._replace(weights=jax.tree.map(_for_each, shared)), shared, momentum)


def average(rounds: Rounds) -> Weights:
    """The model as of now. At the end of a round, all slices have it."""
    return jax.tree.map(lambda x: x.mean(0), rounds.slices.weights)


def _for_each(x: Array) -> Array:
    copies = jnp.broadcast_to(x, (degrees()[_SLICES], *x.shape))
    return reshard(copies, PartitionSpec(_SLICES, *layout_of(x)))
