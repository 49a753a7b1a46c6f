"""Stacks of weights whose gradients join those of earlier microbatches inside the backward pass.

Either kind stands in for a stack. The new sum is then the gradient of its `total`, which is zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from slicewise.parallel.pipeline import row, with_row

Weights = dict[str, Array]
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass
class Adding:
    """Each layer's gradient is added in place, so a microbatch has no stack of its own."""

    weight: Array
    earlier: Array
    total: Array


@jax.tree_util.register_dataclass
@dataclass
class Closing:
    """For the last microbatch. As the backward pass leaves a layer, the replicas add up its
    gradient, and that travels while the layers below are computed."""

    weight: Array
    earlier: Array
    total: Array
    add_up: Callable[[Array], Array] = field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass
class _Placed:
    weight: Array
    place: Array  # in its stack
    path: str = field(metadata=_STATIC)


def before_layers(weights: dict[str, Any]) -> tuple[dict[str, Any], Weights]:
    """The weights to scan over, and the totals to carry, whose gradients the backward loop does."""
    adding = {path: x for path, x in weights.items() if isinstance(x, Adding)}
    placed = {p: _Placed(x.weight, jnp.arange(len(x.weight)), p) for p, x in adding.items()}
    return weights | placed, {path: x.total for path, x in adding.items()}


def plain_stacks(weights: dict[str, Any]) -> Weights:
    """To be read, and given no gradient."""
    plain = {p: x.weight if isinstance(x, Adding | Closing) else x for p, x in weights.items()}
    return jax.lax.stop_gradient(plain)


def in_layer(weights: Any, totals: Weights) -> tuple[Any, Weights]:
    """One layer's weights, as plain arrays."""
    totals = dict(totals)

    def one(x: Any) -> Array:
        if isinstance(x, _Placed):
            weight, totals[x.path] = _added(x.weight, totals[x.path], x.place)
            return weight
        return _closed(x.add_up, x.weight, x.earlier, x.total) if isinstance(x, Closing) else x

    return jax.tree.map(one, weights, is_leaf=lambda x: isinstance(x, _Placed | Closing)), totals


def after_layers(x: Any, weights: dict[str, Any], totals: Weights) -> Any:
    """`x` is all that a gradient can come back through. The earlier sums set out with that."""
    return _started(x, totals, {path: weights[path].earlier for path in totals}) if totals else x


@jax.custom_vjp
def _added(weight: Array, total: Array, place: Array) -> tuple[Array, Array]:
    return weight, total


_added.defvjp(
    lambda weight, total, place: ((weight, total), place),
    lambda place, d: (None, with_row(d[1], place, row(d[1], place) + d[0]), None),
)


@jax.custom_vjp
def _started(x: Any, totals: Weights, earlier: Weights) -> Any:
    return x


_started.defvjp(lambda x, totals, earlier: (x, earlier), lambda earlier, dx: (dx, earlier, None))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _closed(add_up: Callable[[Array], Array], weight: Array, earlier: Array, total: Array) -> Array:
    return weight


_closed.defvjp(
    lambda _, weight, earlier, total: (weight, earlier),
    lambda add_up, earlier, gradient: (None, None, add_up(earlier + gradient)),
)
