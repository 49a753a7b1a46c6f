"""One training step, as a pure function of the state, a batch and a learning rate."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slicewise.data.batch import Batch
from slicewise.model.layer import Weights
from slicewise.model.weights import describe_weights
from slicewise.parallel.sharding import layout_of
from slicewise.spec.config import ComputeConfig, LoraConfig, ModelConfig, OptimConfig
from slicewise.spec.parameters import Table, trained_table
from slicewise.training.gradients import loss_and_gradients
from slicewise.training.optimizer import make_optimizer


class State(NamedTuple):
    weights: Weights
    optimizer: Any


def initial_state(weights: Weights, table: Table, optim: OptimConfig) -> State:
    return State(weights, make_optimizer(optim, table).init(weights))


def describe_state(table: Table, optim: OptimConfig, mesh: Mesh) -> State:
    """The state's shapes and shardings, with no array made: what is compiled for and restored."""

    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = leaf.sharding.spec if leaf.sharding else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        make = partial(initial_state, table=table, optim=optim)
        return jax.tree.map(placed, jax.eval_shape(make, describe_weights(table, mesh)))


def train_step(
    state: State,
    frozen: Weights,
    batch: Batch[Array],
    lr: Array,
    model: ModelConfig,
    lora: LoraConfig,
    optim: OptimConfig,
    compute: ComputeConfig,
) -> tuple[State, dict[str, Array]]:
    """With LoRA, the state's weights are the adapters, and `frozen` has the model's own."""
    loss, gradients = loss_and_gradients(
        state.weights, frozen, batch, model, lora, compute, optim.accumulate
    )
    grad_norm = optax.tree.norm(gradients)
    if optim.clip_norm:
        shrink = optim.clip_norm / jnp.maximum(grad_norm, optim.clip_norm)
        gradients = optax.tree.scale(shrink, gradients)
    # Optax knows nothing of shardings, so the compiler lays out what lies inside the update.
    update = jax.sharding.auto_axes(
        make_optimizer(optim, trained_table(model, lora)).update,
        out_sharding=jax.tree.map(layout_of, tuple(state)),
    )
    direction, optimizer = update(gradients, state.optimizer, state.weights)
    weights = optax.tree.add_scale(state.weights, -lr, direction)
    return State(weights, optimizer), {"loss": loss, "grad_norm": grad_norm}
