"""A program's functions as StableHLO: traced, or as an earlier start has kept them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.config import embedded_constants_max_bytes
from jax.sharding import PartitionSpec

from slicewise.ops import native  # a kept step calls the kernels that this registers
from slicewise.parallel import trace_cache
from slicewise.parallel.backend import cpu_features
from slicewise.spec.config import Config
from slicewise.training.program import Program

SCHEDULE = {"lr", "warmup_steps", "schedule", "final_lr_fraction", "decay_fraction", "decay_steps"}
# Only the loop reads these sections and keys, so one trace serves any value of them.
_LOOP_SECTIONS = {"run", "eval", "checkpoint", "profile"}
_LOOP_KEYS = {"optim": SCHEDULE, "data": {"train", "eval", "cache"}}


class StateFunction(NamedTuple):
    """`function(*arguments, program=program)` returns a state, and perhaps a dict of scalars."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: Any  # described, as the arguments are
    donates: bool = True  # its first argument
    has_metrics: bool = False

    def trace(self, program: Program) -> jax.stages.Traced:
        def bound(*arguments: Any) -> Any:
            return self.function(*arguments, program=program)

        bound.__name__ = self.function.__name__
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.state)
        jitted = jax.jit(
            bound,
            donate_argnums=(0,) if self.donates else (),
            out_shardings=(shardings, None) if self.has_metrics else shardings,
            keep_unused=True,  # so that the arguments don't depend on the body
        )
        with jax.sharding.use_abstract_mesh(program.mesh.abstract_mesh):
            return jitted.trace(*self.arguments)

    def lower(self, program: Program) -> jax.stages.Lowered:
        known = program.compute.skip_untrained  # which would be guessed from the sources' fields
        narrow = replace(program, config=_without_loop_keys(program.config), supervised=known)
        if entry := trace_cache.entry_for(self._facts(program, narrow.config)):
            kept = trace_cache.read(entry)
            if kept and kept.put_into(lowered := self._stand_in(kept.notes)._lower(program)):
                return lowered
            # If an edit has it read a key that is left out, it is traced at each start.
            with suppress(AttributeError):
                lowered = self._lower(narrow)
                metrics = lowered.out_info[1] if self.has_metrics else {}
                trace_cache.keep(entry, lowered, {k: x.dtype.name for k, x in metrics.items()})
                return lowered
        return self._lower(program)

    def _lower(self, program: Program) -> jax.stages.Lowered:
        # JAX can't tell the maker of a GPU that is not there.
        nvidia = ("cuda",) if program.device.device_kind.startswith("NVIDIA") else None
        mesh = program.mesh.abstract_mesh
        # JAX 0.12 would make arguments of large constants, whose values the StableHLO then lacks.
        with jax.sharding.use_abstract_mesh(mesh), embedded_constants_max_bytes(2**31):
            return self.trace(program).lower(lowering_platforms=nvidia)

    def _stand_in(self, metrics: dict[str, str]) -> "StateFunction":
        def zeros(*arguments: Any, program: Program) -> Any:
            state = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype, out_sharding=x.sharding.spec), self.state
            )
            whole = PartitionSpec()
            scalars = {k: jnp.zeros((), dtype, out_sharding=whole) for k, dtype in metrics.items()}
            return (state, scalars) if self.has_metrics else state

        zeros.__name__ = self.function.__name__
        return self._replace(function=zeros)

    def _facts(self, program: Program, config: Config) -> object:
        device = program.device
        machine = device.device_kind, device.client.platform_version, sorted(cpu_features())
        mesh = program.mesh.abstract_mesh, program.mesh.device_ids.tolist(), jax.process_count()
        own = self.function.__name__, self.arguments, self.donates
        return own, config, program.models, program.hardware, native.PACKING, machine, mesh


def _without_loop_keys(config: Config) -> Config:
    """To read one raises AttributeError, so a trace can't depend on what its key leaves out."""

    def without(section: Any, names: set[str]) -> Any:
        section = section.model_copy()
        for name in names:
            del vars(section)[name]
        return section

    sections = {name: without(getattr(config, name), keys) for name, keys in _LOOP_KEYS.items()}
    return without(config.model_copy(update=sections), _LOOP_SECTIONS)
