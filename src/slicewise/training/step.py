"""One training step, as a pure function of the state, a batch and a learning rate."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slicewise.data.batch import Batch
from slicewise.model.blocks import Weights
from slicewise.model.weights import initial_weights
from slicewise.parallel.sharding import layout_of
from slicewise.spec.config import ComputeConfig, ModelConfig, OptimConfig
from slicewise.spec.parameters import parameter_table
from slicewise.training.gradients import loss_and_gradients
from slicewise.training.optimizer import make_optimizer


class State(NamedTuple):
    weights: Weights
    optimizer: Any


def initial_state(seed: Array, model: ModelConfig, optim: OptimConfig) -> State:
    weights = initial_weights(model, seed)
    return State(weights, make_optimizer(optim, parameter_table(model)).init(weights))


def describe_state(model: ModelConfig, optim: OptimConfig, mesh: Mesh) -> State:
    """The state's shapes and shardings, with no array made: what is compiled for and restored."""

    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = leaf.sharding.spec if leaf.sharding else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.eval_shape(partial(initial_state, model=model, optim=optim), np.uint32(0))
    return jax.tree.map(placed, state)


def train_step(
    state: State,
    batch: Batch[Array],
    lr: Array,
    model: ModelConfig,
    optim: OptimConfig,
    compute: ComputeConfig,
) -> tuple[State, dict[str, Array]]:
    loss, gradients = loss_and_gradients(state.weights, batch, model, compute, optim.accumulate)
    grad_norm = optax.tree.norm(gradients)
    if optim.clip_norm:
        shrink = optim.clip_norm / jnp.maximum(grad_norm, optim.clip_norm)
        gradients = optax.tree.scale(shrink, gradients)
    # Optax knows nothing of shardings, so the compiler lays out what lies inside the update.
    update = jax.sharding.auto_axes(
        make_optimizer(optim, parameter_table(model)).update,
        out_sharding=jax.tree.map(layout_of, tuple(state)),
    )
    direction, optimizer = update(gradients, state.optimizer, state.weights)
    weights = optax.tree.add_scale(state.weights, -lr, direction)
    return State(weights, optimizer), {"loss": loss, "grad_norm": grad_norm}
