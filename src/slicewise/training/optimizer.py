"""The optimizers. Each gives a direction, which the step scales by the learning rate."""

import math
import operator

import jax
import optax

from slicewise.spec.blocks import Table
from slicewise.spec.config import OptimConfig
from slicewise.spec.objectives import OPTIMIZERS
from slicewise.spec.plugins import resolve


def adamw(optim: OptimConfig, table: Table) -> optax.GradientTransformation:
    return optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps)


def sgd(optim: OptimConfig, table: Table) -> optax.GradientTransformation:
    return optax.trace(optim.momentum) if optim.momentum else optax.identity()


def muon(optim: OptimConfig, table: Table) -> optax.GradientTransformation:
    """Orthogonalizes each layer's matrix, then scales it to the size of a typical AdamW update,
    so that one learning rate and one weight decay serve both (arXiv 2502.16982)."""
    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    orthogonal = optax.chain(
        optax.contrib.scale_by_muon(
            beta=optim.momentum,
            weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: stacked, tree),
        ),
        optax.stateless_with_tree_map(lambda u, _: u * 0.2 * math.sqrt(max(u.shape[-2:]))),
    )
    labels = {
        path: "muon" if one.role in ("matrix", "expert") else "adam" for path, one in table.items()
    }
    return optax.partition({"muon": orthogonal, "adam": adamw(optim, table)}, labels)


def make_optimizer(optim: OptimConfig, table: Table) -> optax.GradientTransformation:
    """The chosen direction, with muP's rates and the weight decay."""
    direction = resolve(OPTIMIZERS[optim.name].make)(optim, table)
    # A matrix's update adds up over its inputs: as their number for Adam, as its root for Muon.
    power = 0.5 if optim.name == "muon" else 1
    rates = {path: one.multiplier / one.widening**power for path, one in table.items()}
    if set(rates.values()) != {1}:  # muP, which leaves the weight decay the same at any width
        scale = optax.stateless(lambda updates, _: jax.tree.map(operator.mul, updates, rates))
        direction = optax.chain(direction, scale)
    decays = {path: parameter.decays or optim.decay_all for path, parameter in table.items()}
    return optax.chain(direction, optax.add_decayed_weights(optim.weight_decay, decays))
