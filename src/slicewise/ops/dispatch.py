"""Tokens to the devices that hold their experts and back, by all-to-all. None is ever dropped.

Shapes are static, so a round has room for a fixed number of rows from each device to each other.
The first round takes an even share and some more. Later ones run only while rows remain, and keep
nothing for the backward pass, which does them again. All of this runs inside `per_device`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from slicewise.parallel.exchange import Axes, size_of
from slicewise.spec.capacity import capacity

Tokens = Float[Array, "tokens width"]
Inputs = tuple[Tokens, Float[Array, "tokens k"], Any]  # with their gates, and the experts' weights
# From the weights, rows, each row's expert on this device and its gate, to the gated results.
Experts = Callable[[Any, Array, Array, Array], Array]


class _Queues(NamedTuple):
    """A device's choices, in a queue for each device that they go to."""

    order: Int[Array, "choices"]  # the queues, end to end
    lengths: Int[Array, "devices"]
    device: Int[Array, "tokens k"]
    position: Int[Array, "tokens k"]  # in that device's queue
    expert: Int[Array, "tokens k"]  # among that device's


def dispatched(
    experts: Experts,
    inputs: Inputs,
    chosen: Int[Array, "tokens k"],
    count: int,
    axes: Axes,
    in_step: Axes,
) -> Tokens:
    """Each token's sum over its experts, of which each device along `axes` has `count`. Those along
    `in_step` exchange within `experts`, and so must take as many rounds."""
    devices = size_of(axes)
    first, later = capacity(len(chosen), chosen.shape[1], count * devices, devices)
    queues, one_round = _queued(chosen, count, devices), partial(_round, experts, count, axes)
    if not later:
        return one_round(first, 0, queues, inputs)

    def later_round(index: Array, queues: _Queues, inputs: Inputs) -> Tokens:
        return one_round(later, first + index * later, queues, inputs)

    longest = jax.lax.pmax(queues.lengths.max(), (*axes, *in_step))
    rounds = checkpoint_name(-((first - longest) // later), "indices")
    with jax.named_scope("later_rounds"):
        rest, inputs = _later_rounds(later_round, rounds, queues, inputs)
    return one_round(first, 0, queues, inputs) + rest


def _queued(chosen: Int[Array, "tokens k"], count: int, devices: int) -> _Queues:
    device, expert = jnp.divmod(chosen, count)
    order, places = sorting(device)
    lengths = occurrences(device, devices)
    position = places.reshape(chosen.shape) - (jnp.cumsum(lengths) - lengths)[device]
    return _Queues(order, lengths, device, position, expert)


def _round(
    experts: Experts,
    count: int,
    axes: Axes,
    size: int,
    start: Array | int,
    queues: _Queues,
    inputs: Inputs,
) -> Tokens:
    """Serve `size` choices of each queue, from `start` on."""
    (x, gates, weights), (order, lengths, device, position, expert) = inputs, queues
    swap = partial(jax.lax.all_to_all, axis_name=axes, split_axis=0, concat_axis=0, tiled=True)

    # The choice in each slot, and the slot of each choice. Where there is none, it is out of range.
    served, ends = start + jnp.arange(size), jnp.cumsum(lengths)[:, None]
    in_order = ends - lengths[:, None] + served
    choices = jnp.where(in_order < ends, order.at[in_order].get(mode="clip"), order.size)
    choices = choices.reshape(-1, 1)
    in_round = (position >= start) & (position < start + size)
    slots = jnp.where(in_round, device * size + position - start, len(choices))
    tokens = choices // gates.shape[1]

    # Out: [destination x size, ...] becomes [source x size, ...].
    expert = swap(expert.reshape(-1).at[choices].get(mode="fill", fill_value=count))
    gates = swap(moved(gates.reshape(-1, 1), choices, slots.reshape(-1, 1)))
    rows = swap(moved(x, tokens, slots))
    # With the gates applied by the experts, the backward pass has no use for their results. These
    # rows are as large, and are kept in their place, so that nothing is sent a second time.
    rows = checkpoint_name(rows, "expert_down")
    expert, gates = checkpoint_name((expert, gates), "indices")
    # And back, each row to the slot that it left from.
    return moved(swap(experts(weights, rows, expert, gates)), slots, tokens)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _later_rounds(
    one_round: Callable[..., Tokens], rounds: Array, queues: _Queues, inputs: Inputs
) -> tuple[Tokens, Inputs]:
    """Their sum, and the inputs again, for the first round. Its gradients so arrive here, and the
    loop adds to them in place: with no later round, it touches no array of the weights' size."""

    def add(index: Array, total: Tokens) -> Tokens:
        return total + one_round(index, queues, inputs)

    return jax.lax.fori_loop(0, rounds, add, jnp.zeros_like(inputs[0])), inputs


def _later_rounds_backward(
    one_round: Callable[..., Tokens], saved: tuple[Array, _Queues, Inputs], d: tuple[Tokens, Inputs]
) -> tuple[None, None, Inputs]:
    (rounds, queues, inputs), (d_out, d_inputs) = saved, d

    def add(index: Array, totals: Inputs) -> Inputs:
        (more,) = jax.vjp(partial(one_round, index, queues), inputs)[1](d_out)
        return jax.tree.map(jnp.add, totals, more)

    return None, None, jax.lax.fori_loop(0, rounds, add, d_inputs)


_later_rounds.defvjp(lambda *given: (_later_rounds(*given), given[1:]), _later_rounds_backward)


def sorting(values: Int[Array, "..."]) -> tuple[Int[Array, "all"], Int[Array, "all"]]:
    """The order that sorts them, and each one's place in it. Any remat keeps both, since they are
    small and a sort is slow."""
    order = checkpoint_name(jnp.argsort(values.reshape(-1)), "indices")
    return order, checkpoint_name(jnp.argsort(order), "indices")


def occurrences(values: Int[Array, "..."], count: int) -> Int[Array, "count"]:
    return (values.reshape(-1, 1) == jnp.arange(count)).sum(0, dtype=jnp.int32)


@jax.custom_vjp
def moved(x: Array, sources: Int[Array, "new terms"], places: Int[Array, "old copies"]) -> Array:
    """Each new row is the sum of `x[sources]`, with zeros for those out of range. Told where each
    old row goes, the backward pass is a gather too, not a scatter."""
    return x.at[sources].get(mode="fill", fill_value=0).sum(1)


moved.defvjp(
    lambda x, sources, places: (moved(x, sources, places), (places, sources)),
    lambda back, d: (moved(d, *back), None, None),
)
