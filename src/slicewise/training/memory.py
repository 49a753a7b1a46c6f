"""A run's state: as the devices hold it, and as a checkpoint does."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slicewise.families.source import Source
from slicewise.inference.loading import read_weights
from slicewise.model.layer import Weights
from slicewise.model.weights import Described, describe_weights, initial_weights, with_frozen
from slicewise.parallel.pipeline import reordered
from slicewise.parallel.sharding import names
from slicewise.spec.axes import RULES
from slicewise.spec.config import Config
from slicewise.spec.mesh import stages
from slicewise.spec.parameters import Table, parameter_table, trained_table
from slicewise.training import diloco
from slicewise.training.step import State, initial_state

_HOST = "pinned_host"
_average = jax.jit(diloco.average)


@dataclass(frozen=True)
class Memory:
    """The state is a `State`, or DiLoCo's `Rounds`. In an interleaved pipeline the devices hold
    the layers in another order, which no checkpoint shows."""

    config: Config
    mesh: Mesh
    frozen_dtype: Any
    offload_optimizer: bool

    @cached_property
    def table(self) -> Table:
        return trained_table(self.config.model, self.config.lora)

    @cached_property
    def frozen(self) -> Described:
        table = parameter_table(self.config.model) if self.config.lora.rank else {}
        return describe_weights(table, self.mesh, self.frozen_dtype)

    @cached_property
    def state(self) -> Any:
        """Shapes and shardings, with no array made: what is compiled for."""

        def placed(leaf: Any, kind: str | None = None) -> jax.ShapeDtypeStruct:
            spec = leaf.sharding.spec if leaf.sharding else PartitionSpec()
            sharding = NamedSharding(self.mesh, spec, memory_kind=kind if leaf.shape else None)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            shapes = jax.eval_shape(self._start, describe_weights(self.table, self.mesh))
        state = jax.tree.map(placed, shapes)
        if self.offload_optimizer:
            return state._replace(
                optimizer=jax.tree.map(lambda x: placed(x, _HOST), state.optimizer)
            )
        return state

    @property
    def shardings(self) -> Any:
        return jax.tree.map(lambda leaf: leaf.sharding, self.state)

    @property
    def bytes_on_device(self) -> int:
        return sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves((self.state, self.frozen))
            if leaf.sharding.memory_kind != _HOST
        )

    def initial_state(self, base: Source | None) -> Any:
        """Each device makes or reads its own shards, so no host ever holds the whole model."""
        if base and not self.config.lora.rank:
            start = jax.jit(self._start, donate_argnums=0, out_shardings=self.shardings)
            return start(self._ordered(read_weights(base, self.mesh)))
        make = lambda seed: self._start(self._ordered(initial_weights(self.table, seed)))  # noqa: E731
        return jax.jit(make, out_shardings=self.shardings)(np.uint32(self.config.run.seed))

    def read_frozen(self, base: Source | None) -> Weights:
        if not (base and self.frozen):
            return {}
        return self._ordered(read_weights(base, self.mesh, self.frozen_dtype))

    def model_weights(self, state: Any, frozen: Weights) -> Weights:
        """For the decoder, on this mesh."""
        return with_frozen(self._trained(state), frozen, self.config.lora)

    @property
    def stored(self) -> dict[str, Any]:
        """The items that a resume reads. DiLoCo's whole state is its optimizer's."""
        return self.state._asdict() if isinstance(self.state, State) else {"optimizer": self.state}

    def to_stored(self, state: Any) -> tuple[Weights, Any]:
        optimizer = state.optimizer if isinstance(state, State) else state
        return self._ordered((self._trained(state), optimizer), back=True)

    def from_stored(self, items: dict[str, Any]) -> Any:
        state = (
            State(items["weights"], items["optimizer"])
            if "weights" in items
            else items["optimizer"]
        )
        return self._ordered(state)

    def _start(self, weights: Weights) -> Any:
        state = initial_state(weights, self.table, self.config.optim)
        return diloco.start(state) if self.config.diloco.sync_every else state

    def _trained(self, state: Any) -> Weights:
        return state.weights if isinstance(state, State) else _average(state)

    def _ordered(self, tree: Any, back: bool = False) -> Any:
        counts = (stages(self.mesh.shape), self.config.compute.interleave)

        def one(x: jax.Array) -> jax.Array:
            split = (
                bool({*names(entry)} & {*RULES["layers"]}) for entry in jax.typeof(x).sharding.spec
            )
            axis = next((axis for axis, by_stage in enumerate(split) if by_stage), None)
            if axis is None:
                return x
            # One at a time: with many queued, the collectives of CPU devices can deadlock.
            return jax.block_until_ready(reordered(x, *(counts[::-1] if back else counts), axis))

        return jax.tree.map(one, tree) if min(counts) > 1 else tree
