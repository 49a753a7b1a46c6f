"""The optimizers. Each gives a direction, which the step scales by the learning rate."""

import math
import operator

import jax
import optax

from slicewise.spec.config import OPTIMIZERS, OptimConfig
from slicewise.spec.parameters import Table
from slicewise.spec.registry import find


def make_optimizer(optim: OptimConfig, table: Table) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps)
    if optim.name == "adamw":
        direction = adam
    elif optim.name == "sgd":
        direction = optax.trace(optim.momentum) if optim.momentum else optax.identity()
    elif optim.name == "muon":
        labels = {
            path: "muon" if p.role in ("matrix", "expert") else "adam" for path, p in table.items()
        }
        direction = optax.partition({"muon": _muon(optim.momentum), "adam": adam}, labels)
    else:
        direction = find("optimizer", optim.name, OPTIMIZERS)(optim, table)
    # A matrix's update adds up over its inputs: as their number for Adam, as its root for Muon.
    power = 0.5 if optim.name == "muon" else 1
    rates = {path: one.multiplier / one.widening**power for path, one in table.items()}
    if set(rates.values()) != {1}:  # muP, which leaves the weight decay the same at any width
        scale = optax.stateless(lambda updates, _: jax.tree.map(operator.mul, updates, rates))
        direction = optax.chain(direction, scale)
    decays = {path: parameter.decays or optim.decay_all for path, parameter in table.items()}
    return optax.chain(direction, optax.add_decayed_weights(optim.weight_decay, decays))


def _muon(momentum: float) -> optax.GradientTransformation:
    """Orthogonalizes each layer's matrix, then scales it to the size of a typical AdamW update,
    so that one learning rate and one weight decay serve both (arXiv 2502.16982)."""
    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.chain(
        optax.contrib.scale_by_muon(
            beta=momentum,
            weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: stacked, tree),
        ),
        optax.stateless_with_tree_map(lambda u, _: u * 0.2 * math.sqrt(max(u.shape[-2:]))),
    )
