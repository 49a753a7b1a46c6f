"""A run's arrays: described, made or read on the devices, and to and from a checkpoint.

The state is a `TrainState`, or DiLoCo's `Rounds`. The devices hold it as `spec.stored` says, which
no checkpoint shows.
"""

import math
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey

from slicewise.families.source import Source, supplies_mtp
from slicewise.inference.frozen import Holding
from slicewise.inference.loading import read_weights, weight_reader
from slicewise.inference.parts import Reader
from slicewise.intake.resolve import is_bfloat16
from slicewise.model.adapters import with_frozen
from slicewise.model.layer import Weights
from slicewise.model.weights import Described, describe_stored, initial_weights
from slicewise.parallel.padding import Padded
from slicewise.parallel.sharding import described
from slicewise.spec.mtp import MTP
from slicewise.spec.parameters import parameter_table
from slicewise.training import diloco
from slicewise.training.lowering import StateFunction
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

    weights = {path: one.array for path, one in program.stored.items()}
    with jax.sharding.use_abstract_mesh(program.mesh.abstract_mesh):
        state = jax.tree.map(placed, jax.eval_shape(partial(_start, program), weights))
    if program.compute.offload_optimizer:
        return state._replace(optimizer=jax.tree.map(lambda x: placed(x, _HOST), state.optimizer))
    return state


def stored_frozen(program: Program, ahead: bool = False) -> dict[str, dict[str, Padded]]:
    """Those that a step needs, or those that run only `ahead`. They are in the type of the
    arithmetic, before `holding` narrows them."""
    rank, sources = program.config.lora.rank, program.frozen_sources
    models = {
        name: model
        for name, (model, _) in program.all_frozen.items()
        if (sources[name] or not rank) and (name in program.frozen_models) != ahead
    }
    if rank and not ahead:
        models[BASE] = program.config.model
    dtype = program.compute.floats if program.hardware.kernels.native_bfloat16 else "float32"
    return {
        name: describe_stored(
            parameter_table(model), program.mesh, program.stages_of(model), jnp.dtype(dtype)
        )
        for name, model in models.items()
    }


def holding(program: Program, name: str = BASE) -> Holding:
    """A model that is stored in bf16 stays so, whatever the arithmetic."""
    model, kind = program.config.model, program.config.lora.base_dtype
    if name != BASE:
        model = program.all_frozen[name][0]
        kind = "bfloat16" if is_bfloat16(program.frozen_sources[name]) else "auto"
    bfloat16 = jnp.bfloat16 if program.hardware.kernels.native_bfloat16 else jnp.uint16
    return Holding(model, kind, program.mesh, program.stages_of(model), bfloat16)


def describe_frozen(program: Program) -> dict[str, Described]:
    wide = jax.tree.map(lambda one: one.array, stored_frozen(program))
    return {name: holding(program, name).describe(own) for name, own in wide.items()}


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def bytes_on_device(program: Program) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves((describe_state(program), describe_frozen(program)))
        if leaf.sharding.memory_kind != _HOST
    )


def initial_state(program: Program, base: Source | None = None) -> Any:
    """Each device makes or reads its own shards, so no host ever holds the whole model."""
    state = describe_state(program)
    if base and not program.config.lora.rank:
        start = jax.jit(
            partial(_start, program), donate_argnums=0, out_shardings=shardings_of(state)
        )
        return start(_base_weights(program, base))
    seed = described(program.mesh, (), (), np.uint32)
    make = StateFunction(_from_seed, (seed,), state, donates=False).lower(program).compile()
    return make(np.uint32(program.config.run.seed))


def read_frozen(
    program: Program, base: Source | None, start: Reader | None = None, ahead: bool = False
) -> Frozen:
    """`start` reads the weights that a run of the whole model began with."""
    frozen = {}
    for name, like in stored_frozen(program, ahead).items():
        source = base if name == BASE else program.frozen_sources[name]
        if read := weight_reader(source, program.mesh) if source else start:
            frozen[name] = holding(program, name).read(read, like)
    return frozen


def model_weights(program: Program, state: Any, frozen: Frozen) -> Weights:
    """For the decoder, on this mesh."""
    with jax.set_mesh(program.mesh):
        return with_frozen(trained_weights(state), frozen.get(BASE, {}), program.config.lora)


def checkpoint_items(program: Program) -> dict[str, Any]:
    """Those that a resume reads. DiLoCo's whole state is its optimizer's."""
    state = _for_files(program, describe_state(program))
    return state._asdict() if isinstance(state, TrainState) else {"optimizer": state}


def to_checkpoint(program: Program, state: Any) -> tuple[Any, Any]:
    return _for_files(
        program, state if isinstance(state, TrainState) else (trained_weights(state), state)
    )


def from_checkpoint(items: dict[str, Any]) -> Any:
    if "weights" in items:
        return TrainState(items["weights"], items["optimizer"])
    return items["optimizer"]


def _base_weights(program: Program, base: Source) -> Weights:
    """Layers of multi-token prediction that the base lacks start afresh."""
    layers, like = program.config.model.mtp_layers, program.stored
    if not layers or supplies_mtp(base, layers):
        return read_weights(base, program.mesh, like=like)
    new = {path: one for path, one in program.table.items() if path.startswith(MTP)}
    with jax.set_mesh(program.mesh):
        fresh = jax.jit(partial(initial_weights, new, like))(np.uint32(program.config.run.seed))
    old = {path: leaf for path, leaf in like.items() if path not in new}
    return read_weights(base, program.mesh, like=old) | fresh


def _from_seed(seed: jax.Array, program: Program) -> Any:
    return _start(program, initial_weights(program.table, program.stored, seed))


def _start(program: Program, weights: Weights) -> Any:
    optimizer = make_optimizer(program.config.optim, program.optimized)
    trained = program.for_optimizer({path: weights[path] for path in program.optimized})
    state = TrainState(weights, optimizer.init(trained))
    return diloco.start(state) if program.config.diloco.sync_every else state


def trained_weights(state: Any) -> Weights:
    return state.weights if isinstance(state, TrainState) else _average(state)


def _for_files(program: Program, tree: Any) -> Any:
    """An array that goes by a parameter's path is held as that is, after any axes of its own."""

    def one(keys: tuple[Any, ...], x: Any) -> Any:
        named = (key.key for key in keys if getattr(key, "key", None) in program.stored)
        if (path := next(named, None)) is None or program.stored[path].is_plain:
            return x
        if program.optimizer_unpads and GetAttrKey("optimizer") in keys:
            return x
        sources = program.stored[path].sources
        return Padded(x, (*map(np.arange, x.shape[: x.ndim - len(sources)]), *sources))

    return jax.tree.map_with_path(one, tree)
