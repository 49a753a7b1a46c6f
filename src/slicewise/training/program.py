"""The train step for one config on one mesh: described, checked for size, and compiled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from slicewise.data.batch import Batch
from slicewise.families.source import Source
from slicewise.inference.loading import read_weights
from slicewise.model.layer import Weights
from slicewise.model.weights import Described, describe_weights, initial_weights
from slicewise.parallel.devices import Device, choose_compute, device_memory
from slicewise.parallel.flags import compiler_options
from slicewise.parallel.mesh import count_slices, describe_batch, make_mesh
from slicewise.parallel.sharding import described
from slicewise.spec.config import ComputeConfig, Config
from slicewise.spec.errors import InputError
from slicewise.spec.flops import flops_per_token
from slicewise.spec.hardware import Accelerator, find_device_kind
from slicewise.spec.mesh import mesh_shape
from slicewise.spec.parameters import Table, parameter_table, trained_table
from slicewise.training.step import State, describe_state, initial_state, train_step


@dataclass(frozen=True)
class Program:
    config: Config
    mesh: Mesh

    @classmethod
    def on(cls, config: Config, devices: Sequence[Device]) -> Self:
        shape = mesh_shape(config, len(devices), count_slices(config.mesh, devices))
        return cls(config, make_mesh(shape, devices))

    @property
    def device(self) -> Device:
        return self.mesh.devices.flat[0]

    @property
    def slices(self) -> int:
        return self.mesh.shape["dcn_data"] * self.mesh.shape["dcn_fsdp"]

    @property
    def chips(self) -> int:
        per_chip = self.accelerator.devices_per_chip if self.accelerator else 1
        return -(-self.mesh.size // per_chip)

    @cached_property
    def accelerator(self) -> Accelerator | None:
        return find_device_kind(self.device.device_kind)

    @cached_property
    def compute(self) -> ComputeConfig:
        return choose_compute(self.config.compute, self.device)

    @cached_property
    def state(self) -> State:
        return describe_state(self.table, self.config.optim, self.mesh)

    @cached_property
    def table(self) -> Table:
        return trained_table(self.config.model, self.config.lora)

    @cached_property
    def frozen(self) -> Described:
        table = parameter_table(self.config.model) if self.config.lora.rank else {}
        return describe_weights(table, self.mesh, self._frozen_dtype)

    @property
    def _frozen_dtype(self) -> Any:
        """A CPU gains nothing by narrow weights, which it would widen for every step."""
        return np.float32 if self.device.platform == "cpu" else jax.numpy.dtype(self.compute.dtype)

    @cached_property
    def batch(self) -> Batch[jax.ShapeDtypeStruct]:
        return describe_batch(self.mesh, self.config.data.batch_size, self.config.data.seq_len)

    @cached_property
    def flops_per_token(self) -> int:
        causal = self.config.run.flops_convention == "causal"
        return flops_per_token(
            self.config.model, self.config.data.seq_len, causal, self.config.lora
        )

    def describe_compute(self) -> str:
        compute = self.compute
        return f"{compute.dtype}, {compute.attention} attention, remat {compute.remat}"

    def utilization(self, tokens_per_second: float | None) -> dict[str, float | None]:
        if self.accelerator is None or tokens_per_second is None:
            return {"mfu": None, "emfu": None}
        against = partial(
            self.accelerator.utilization, tokens_per_second * self.flops_per_token, self.mesh.size
        )
        return {"mfu": against(self.compute.dtype), "emfu": against("bfloat16")}

    def initial_state(self, base: Source | None) -> State:
        """Each device makes or reads its own shards, so no host ever holds the whole model."""
        start = partial(initial_state, table=self.table, optim=self.config.optim)
        if base and not self.config.lora.rank:
            started = jax.jit(start, donate_argnums=0, out_shardings=self._shardings)
            return started(read_weights(base, self.mesh))
        fresh = jax.jit(
            lambda seed: start(initial_weights(self.table, seed)), out_shardings=self._shardings
        )
        return fresh(np.uint32(self.config.run.seed))

    def read_frozen(self, base: Source | None) -> Weights:
        return read_weights(base, self.mesh, self._frozen_dtype) if base and self.frozen else {}

    def compile(self) -> jax.stages.Compiled:
        """`(state, frozen, batch, lr) -> (state, metrics)`, which updates the state in place."""
        sections = {name: getattr(self.config, name) for name in ("model", "lora", "optim")}
        step = partial(train_step, **sections, compute=self.compute)
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(self._shardings, None))
        lr = described(self.mesh, (), (), np.float32)
        chip = self.accelerator.name if self.accelerator else ""
        options: Any = compiler_options(self.device.platform, chip)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jitted.lower(self.state, self.frozen, self.batch, lr).compile(options)

    @property
    def state_bytes(self) -> int:
        """On each device."""
        return sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves((self.state, self.frozen))
        )

    def check_fits(self, needed: int, what: str, remedy: str) -> None:
        """Refuse what would otherwise end in an allocation failure, or in the machine swapping."""
        local = self.mesh.local_devices
        needed *= len(local) if self.device.platform == "cpu" else 1
        if (memory := device_memory(local[0])) and needed > memory:
            raise InputError(
                f"{what} {needed / 2**30:,.1f} GiB, and a device has {memory / 2**30:,.1f}; "
                + remedy
            )

    @property
    def _shardings(self) -> Any:
        return jax.tree.map(lambda leaf: leaf.sharding, self.state)


def step_bytes(compiled: jax.stages.Compiled) -> int:
    """Arguments and temporaries on each device. The results reuse the arguments' memory."""
    memory: Any = compiled.memory_analysis()
    return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
