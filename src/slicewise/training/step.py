"""One training step, as a pure function of the state, a batch and its controls."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from slicewise.data.batch import Batch
from slicewise.model.layer import Weights
from slicewise.model.router import Routing
from slicewise.parallel.sharding import degrees, layout_of
from slicewise.spec.config import ComputeConfig, LoraConfig, OptimConfig
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import Table, trained_table
from slicewise.training.gradients import loss_and_gradients
from slicewise.training.noise import noise_figures
from slicewise.training.optimizer import make_optimizer

Figures = dict[str, Array]


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Controls(NamedTuple):
    """What the loop sets anew for each step. A step that is past a limit changes nothing."""

    lr: Any
    max_loss: Any = math.inf
    max_grad_norm: Any = math.inf

    def as_arguments(self) -> "Controls":
        return Controls(*map(np.float32, self))


def initial_state(weights: Weights, table: Table, optim: OptimConfig) -> State:
    return State(weights, make_optimizer(optim, table).init(weights))


def train_step(
    state: State,
    frozen: Weights,
    batch: Batch[Array],
    controls: Controls,
    model: ModelConfig,
    lora: LoraConfig,
    optim: OptimConfig,
    compute: ComputeConfig,
) -> tuple[State, Figures]:
    """With LoRA, the state's weights are the adapters, and `frozen` has the model's own."""
    means, gradients = loss_and_gradients(
        state.weights, frozen, batch, model, lora, compute, optim.accumulate, optim.noise_scale
    )
    grad_norm = optax.tree.norm(gradients)
    sound = (means.nats < controls.max_loss) & (grad_norm < controls.max_grad_norm)  # NaN is not
    if optim.clip_norm:
        shrink = optim.clip_norm / jnp.maximum(grad_norm, optim.clip_norm)
        gradients = optax.tree.scale(shrink, gradients)
    if compute.offload_optimizer:
        state = state._replace(optimizer=jax.device_put(state.optimizer, jax.memory.Space.Device))
    updated = _update(state, gradients, controls.lr, trained_table(model, lora), optim)
    figures = {"loss": means.nats, "grad_norm": grad_norm, "skipped": jnp.float32(~sound)}
    if means.routing:
        figures |= _routing_figures(means.routing, model)
    if means.spread is not None:
        figures |= noise_figures(means.spread, grad_norm, batch.counted)
    return optax.tree.where(sound, updated, state), figures


@jax.named_scope("optimizer")
def _update(state: State, gradients: Weights, lr: Array, table: Table, optim: OptimConfig) -> State:
    # Optax knows nothing of shardings, so the compiler lays out what lies inside the update.
    update = jax.sharding.auto_axes(
        make_optimizer(optim, table).update,
        axes=tuple(degrees()),
        out_sharding=jax.tree.map(layout_of, tuple(state)),
    )
    direction, optimizer = update(gradients, state.optimizer, state.weights)
    return State(optax.tree.add_scale(state.weights, -lr, direction), optimizer)


def _routing_figures(routing: Routing, model: ModelConfig) -> Figures:
    """Loads are against an even share, over all experts of all layers."""
    layers = model.sparse_layers
    load = (
        jnp.stack([routing.load[layer] for layer in layers])
        * model.experts
        / model.experts_per_token
    )
    return {
        "balance_loss": routing.balance / len(layers),
        "router_z_loss": routing.z / len(layers),
        "expert_load_max": load.max(),
        "expert_load_min": load.min(),
    }
