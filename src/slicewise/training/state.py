"""A run's arrays: described, made or read on the devices, and to and from a checkpoint.

The state is a `TrainState`, or DiLoCo's `Rounds`. In an interleaved pipeline the devices hold the
layers in another order, which no checkpoint shows.
"""

import math
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from slicewise.families.source import Source
from slicewise.inference.loading import read_weights
from slicewise.model.layer import Weights
from slicewise.model.weights import Described, describe_weights, initial_weights, with_frozen
from slicewise.parallel.pipeline import reordered
from slicewise.parallel.sharding import names
from slicewise.spec.axes import RULES
from slicewise.spec.mesh import stages
from slicewise.spec.parameters import parameter_table
from slicewise.training import diloco
from slicewise.training.objective import BASE, Frozen
from slicewise.training.optimizer import make_optimizer
from slicewise.training.program import Program
from slicewise.training.step import TrainState

_HOST = "pinned_host"
_average = jax.jit(diloco.average)


@lru_cache(maxsize=1)
def describe_state(program: Program) -> Any:
    """Shapes and shardings, with no array made."""

    def placed(leaf: Any, kind: str | None = None) -> jax.ShapeDtypeStruct:
        spec = leaf.sharding.spec if leaf.sharding else PartitionSpec()
        sharding = NamedSharding(program.mesh, spec, memory_kind=kind if leaf.shape else None)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    weights = describe_weights(program.table, program.mesh)
    with jax.sharding.use_abstract_mesh(program.mesh.abstract_mesh):
        state = jax.tree.map(placed, jax.eval_shape(partial(_start, program), weights))
    if program.compute.offload_optimizer:
        return state._replace(optimizer=jax.tree.map(lambda x: placed(x, _HOST), state.optimizer))
    return state


def describe_frozen(program: Program) -> dict[str, Described]:
    models = {name: one.model for name, one in program.frozen_sources.items() if one}
    if program.config.lora.rank:
        models[BASE] = program.config.model
    return {
        name: describe_weights(parameter_table(model), program.mesh, _frozen_dtype(program))
        for name, model in models.items()
    }


def shardings_of(described: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, described)


def bytes_on_device(program: Program) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves((describe_state(program), describe_frozen(program)))
        if leaf.sharding.memory_kind != _HOST
    )


def initial_state(program: Program, base: Source | None = None) -> Any:
    """Each device makes or reads its own shards, so no host ever holds the whole model."""

    def from_seed(seed: jax.Array) -> Any:
        return _start(program, _ordered(program, initial_weights(program.table, seed)))

    shardings = shardings_of(describe_state(program))
    if base and not program.config.lora.rank:
        start = jax.jit(partial(_start, program), donate_argnums=0, out_shardings=shardings)
        return start(_ordered(program, read_weights(base, program.mesh)))
    return jax.jit(from_seed, out_shardings=shardings)(np.uint32(program.config.run.seed))


def read_frozen(program: Program, base: Source | None) -> Frozen:
    sources = {**program.frozen_sources, BASE: base if program.config.lora.rank else None}
    return {
        name: _ordered(program, read_weights(source, program.mesh, _frozen_dtype(program)))
        for name, source in sources.items()
        if source
    }


def model_weights(program: Program, state: Any, frozen: Frozen) -> Weights:
    """For the decoder, on this mesh."""
    return with_frozen(_trained(state), frozen.get(BASE, {}), program.config.lora)


def checkpoint_items(program: Program) -> dict[str, Any]:
    """Those that a resume reads. DiLoCo's whole state is its optimizer's."""
    state = describe_state(program)
    return state._asdict() if isinstance(state, TrainState) else {"optimizer": state}


def to_checkpoint(program: Program, state: Any) -> tuple[Weights, Any]:
    optimizer = state.optimizer if isinstance(state, TrainState) else state
    return _ordered(program, (_trained(state), optimizer), back=True)


def from_checkpoint(program: Program, items: dict[str, Any]) -> Any:
    if "weights" in items:
        return _ordered(program, TrainState(items["weights"], items["optimizer"]))
    return _ordered(program, items["optimizer"])


def _start(program: Program, weights: Weights) -> Any:
    optimizer = make_optimizer(program.config.optim, program.optimized)
    state = TrainState(weights, optimizer.init({path: weights[path] for path in program.optimized}))
    return diloco.start(state) if program.config.diloco.sync_every else state


def _trained(state: Any) -> Weights:
    return state.weights if isinstance(state, TrainState) else _average(state)


def _frozen_dtype(program: Program) -> Any:
    return jnp.dtype(
        program.compute.dtype if program.hardware.kernels.native_bfloat16 else "float32"
    )


def _ordered(program: Program, tree: Any, back: bool = False) -> Any:
    counts = (stages(program.mesh.shape), program.config.compute.interleave)

    def one(x: jax.Array) -> jax.Array:
        for axis, entry in enumerate(jax.typeof(x).sharding.spec):
            if {*names(entry)} & {*RULES["layers"]}:
                # One at a time: with many queued, the collectives of CPU devices can deadlock.
                moved = reordered(x, *(counts[::-1] if back else counts), axis)
                return jax.block_until_ready(moved)
        return x

    return jax.tree.map(one, tree) if min(counts) > 1 else tree
