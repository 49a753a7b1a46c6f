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
from slicewise.parallel.devices import Device, device_memory
from slicewise.parallel.flags import compiler_options
from slicewise.parallel.kernels import choose_attention, choose_compute, speeds_up
from slicewise.parallel.mesh import count_slices, describe_batch, make_mesh
from slicewise.parallel.sharding import described
from slicewise.spec.config import ComputeConfig, Config
from slicewise.spec.errors import InputError
from slicewise.spec.flops import flops_per_token
from slicewise.spec.hardware import Accelerator, find_device_kind
from slicewise.spec.mesh import mesh_shape, microbatches, with_batch
from slicewise.spec.model import ModelConfig
from slicewise.training import diloco
from slicewise.training.memory import Memory
from slicewise.training.step import Controls, train_step


@dataclass(frozen=True)
class Program:
    config: Config
    mesh: Mesh

    @classmethod
    def on(cls, config: Config, devices: Sequence[Device]) -> Self:
        shape = mesh_shape(config, len(devices), count_slices(config.mesh, devices))
        return cls(config, make_mesh(shape, devices))

    def at(self, batch_size: int) -> "Program":
        """The same program for one stage of the batch ramp."""
        if batch_size == self.config.data.batch_size:
            return self
        return Program(with_batch(self.config, self.mesh.shape, batch_size), self.mesh)

    @property
    def device(self) -> Device:
        return self.mesh.devices.flat[0]

    @property
    def slices(self) -> int:
        return math.prod(n for axis, n in self.mesh.shape.items() if axis.startswith("dcn_"))

    @property
    def chips(self) -> int:
        per_chip = self.accelerator.devices_per_chip if self.accelerator else 1
        return -(-self.mesh.size // per_chip)

    @cached_property
    def accelerator(self) -> Accelerator | None:
        return find_device_kind(self.device.device_kind)

    @property
    def _case(self) -> tuple[Device, ModelConfig, int]:
        return self.device, self.config.model, self.mesh.shape["context"]

    @cached_property
    def compute(self) -> ComputeConfig:
        parts = {"microbatches": microbatches(self.config, self.mesh.shape)}
        return choose_compute(self.config.compute, *self._case).model_copy(update=parts)

    @cached_property
    def memory(self) -> Memory:
        # A CPU gains nothing by narrow frozen weights, which it would widen for every step.
        frozen = "float32" if self.device.platform == "cpu" else self.compute.dtype
        return Memory(
            self.config, self.mesh, jax.numpy.dtype(frozen), self.compute.offload_optimizer
        )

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
        asked = compute.model_copy(update={"attention": self.config.compute.attention})
        lines = [f"{compute.dtype}, remat {compute.remat}"]
        lines.append("{} attention, {}".format(*choose_attention(asked, *self._case)))
        if compute.quantize != "none":
            gain = speeds_up(compute.quantize, self.device)
            warning = ". Warning: this hardware has no faster units for it, so expect a slower run"
            lines.append(f"{compute.quantize} matmuls{'' if gain else warning}")
        return "\n".join(lines)

    def utilization(self, tokens_per_second: float | None) -> dict[str, float | None]:
        if self.accelerator is None or tokens_per_second is None:
            return {"mfu": None, "emfu": None}
        against = partial(
            self.accelerator.utilization, tokens_per_second * self.flops_per_token, self.mesh.size
        )
        return {"mfu": against(self.compute.precision), "emfu": against("bfloat16")}

    def trace(self) -> jax.stages.Traced:
        """`(state, frozen, batch, controls) -> (state, figures)`, with the state donated."""
        sections = {name: getattr(self.config, name) for name in ("model", "lora", "optim")}
        step: Any = partial(train_step, **sections, compute=self.compute)
        if self.config.diloco.sync_every:
            step = partial(diloco.inner_step, step)
        number, memory = described(self.mesh, (), (), np.float32), self.memory
        controls = Controls(*[number] * len(Controls._fields))
        return self._trace(step, (memory.shardings, None), memory.frozen, self.batch, controls)

    def compile(self) -> jax.stages.Compiled:
        return self._compile(self.trace())

    def compile_outer(self) -> jax.stages.Compiled | None:
        """DiLoCo's `state -> state`."""
        if not self.config.diloco.sync_every:
            return None
        step = partial(diloco.outer_step, diloco=self.config.diloco)
        return self._compile(self._trace(step, self.memory.shardings))

    def _trace(self, step: Any, out: Any, *arguments: Any) -> jax.stages.Traced:
        jitted = jax.jit(step, donate_argnums=0, out_shardings=out)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jitted.trace(self.memory.state, *arguments)

    def _compile(self, traced: jax.stages.Traced) -> jax.stages.Compiled:
        chip = self.accelerator.name if self.accelerator else ""
        options: Any = compiler_options(self.device.platform, chip, self.compute.quantize)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            # JAX can't tell the maker of a GPU that is not there.
            nvidia = ("cuda",) if self.device.device_kind.startswith("NVIDIA") else None
            return traced.lower(lowering_platforms=nvidia).compile(options)

    def check_fits(self, needed: int, what: str, remedy: str) -> None:
        """Refuse what would otherwise end in an allocation failure, or in the machine swapping."""
        local = self.mesh.local_devices
        needed *= len(local) if self.device.platform == "cpu" else 1
        if (memory := device_memory(local[0])) and needed > memory:
            raise InputError(
                f"{what} {needed / 2**30:,.1f} GiB, and a device has {memory / 2**30:,.1f}; "
                + remedy
            )


def step_bytes(compiled: jax.stages.Compiled) -> int:
    """Arguments and temporaries on each device. The results reuse the arguments' memory."""
    memory: Any = compiled.memory_analysis()
    return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
