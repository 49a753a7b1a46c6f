"""What a run computes and where: one config on one mesh, with all that follows from the two."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from slicewise.data.batch import Batches, Packing, Sourced
from slicewise.data.prefix_packing import can_share
from slicewise.families.source import Source
from slicewise.intake.resolve import open_frozen
from slicewise.model.layer import Weights
from slicewise.model.weights import describe_stored
from slicewise.parallel.devices import Device, device_memory
from slicewise.parallel.mesh import (
    count_slices,
    describe_batch,
    make_mesh,
    on_devices,
    own_examples,
)
from slicewise.parallel.native_build import native_build
from slicewise.parallel.padding import Padded, unpadded
from slicewise.parallel.platforms import hardware_of, speeds_up
from slicewise.parallel.sharding import shard
from slicewise.report.terminal import plural
from slicewise.spec.axes import degree
from slicewise.spec.blocks import BLOCKS, Table, block_names
from slicewise.spec.config import ComputeConfig, Config
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Accelerator, find_device_kind
from slicewise.spec.kernels import Failed, Hardware, case_of, choose_compute, choose_kernel
from slicewise.spec.low_bit import BITS
from slicewise.spec.mesh import batch_shards, check_model, microbatches, stages, with_batch
from slicewise.spec.model import ModelConfig
from slicewise.spec.objectives import OBJECTIVES, OPTIMIZERS, Objective, class_of, work_of
from slicewise.spec.parameters import flops_per_token, trained_table
from slicewise.spec.phase_mesh import phase_on
from slicewise.spec.sources import members_in
from slicewise.spec.stored import Stages


@dataclass(frozen=True, eq=False)
class Program:
    """It holds no array. `state` makes those, and `executables` compiles for them."""

    config: Config
    mesh: Mesh
    frozen_sources: Mapping[str, Source | None] = field(default_factory=dict)  # None: model.load
    failed_kernels: Failed = ()
    supervised: bool | None = None  # whether the data has chats or completions, once it is open
    fixed_packing: Packing | None = None  # another program's, whose batches this one takes too

    @classmethod
    def on(cls, config: Config, devices: Sequence[Device], step: int = 1) -> Self:
        """For the phase that has this step. Refuses a mesh that it or the objective can't use."""
        config, shape = phase_on(config, step, len(devices), count_slices(config.mesh, devices))
        fits = partial(check_model, shape=shape, interleave=config.compute.interleave)
        frozen = open_frozen(config, fits, opens_start=False)
        program = cls(config, make_mesh(shape, devices), frozen)
        if (program.batches.uses_model or program.objective.evaluate) and not program.can_decode:
            raise InputError(
                f"the objective {config.objective.name} runs the model between steps, which the "
                "mesh's context and pipeline axes don't support; use mesh.ici.fsdp instead"
            )
        return program

    def at(self, batch_size: int) -> Self:
        """The same program for one stage of the batch ramp."""
        if batch_size == self.config.data.batch_size:
            return self
        config = with_batch(self.config, self.mesh.shape, batch_size)
        return replace(self, config=config, fixed_packing=self.packing)

    @property
    def devices(self) -> list[Device]:
        return sorted(self.mesh.devices.flat, key=lambda device: device.id)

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
    def hardware(self) -> Hardware:
        return hardware_of(self.device)

    @property
    def can_decode(self) -> bool:
        """The other layouts are for whole sequences, and many of them."""
        return degree(self.mesh.shape, "context") == 1 and stages(self.mesh.shape) == 1

    @cached_property
    def compute(self) -> ComputeConfig:
        return self.compute_for(self.config.model, self.failed_kernels)

    @cached_property
    def table(self) -> Table:
        """What a step changes, and a checkpoint holds."""
        return trained_table(self.config.model, self.config.lora)

    @cached_property
    def optimized(self) -> Table:
        """What of that has gradients."""
        return {path: one for path, one in self.table.items() if one.role != "buffer"}

    def stages_of(self, model: ModelConfig) -> Stages:
        return Stages(stages(self.mesh.shape), self.config.compute.interleave, model.layers)

    @cached_property
    def stored(self) -> dict[str, Padded]:
        """How the devices hold `table`."""
        stages, spread = self.stages_of(self.config.model), self.config.compute.shard_optimizer
        return describe_stored(self.table, self.mesh, stages, spread=spread)

    @cached_property
    def optimizer_unpads(self) -> bool:
        """A plugin's may take means over a weight, or go by a layer's place in its stack."""
        is_plugin = OPTIMIZERS.is_plugin(self.config.optim.name)
        return is_plugin and not all(one.is_plain for one in self.stored.values())

    def for_optimizer(self, weights: Weights) -> Weights:
        """Or their gradients."""
        if not self.optimizer_unpads:
            return weights
        return {
            path: shard(unpadded(replace(self.stored[path], array=x)), *self.table[path].axes)
            for path, x in weights.items()
        }

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.config.objective.name]

    @property
    def batches(self) -> type[Batches]:
        return class_of(self.config, "batches") or Batches

    @cached_property
    def packing(self) -> Packing:
        """A row for each device and microbatch, unless what is computed would depend on that: the
        experts' balance is taken by the row, and random numbers go by a token's place."""
        if self.fixed_packing or not self.batches.packs:
            return self.fixed_packing or Packing()
        config, shape, model = self.config, self.mesh.shape, self.config.model
        ramp = (with_batch(config, shape, size) for _, size in config.data.ramp)
        each = (c.data.batch_size // (c.optim.accumulate * microbatches(c, shape)) for c in ramp)
        has_plugin = any(map(BLOCKS.is_plugin, block_names(model)))
        by_row = model.sparse_layers or model.dropout or has_plugin
        together = 1 if by_row else math.gcd(*each) // batch_shards(shape)
        return Packing(together, degree(shape, "context"), self.can_decode and can_share(model))

    @cached_property
    def batch(self) -> Any:
        """Its shapes and shardings."""
        return self._described(self._example)

    @property
    def _example(self) -> Any:
        batches: Any = self.batches
        return batches.example(self.config, *[self.packing] * batches.packs)

    def _described(self, example: Any) -> Any:
        rows = self.config.data.batch_size // self.packing.together
        return describe_batch(self.mesh, rows, example)

    def placed(self, batch: Any) -> Any:
        """On the devices, from a batch of any size that every host has whole."""
        rows, first = len(jax.tree.leaves(batch)[0]), jax.tree.map(lambda x: x[0], batch)
        like = describe_batch(self.mesh, rows, first)
        return on_devices(jax.tree.map(lambda x: x[own_examples(like)], batch), like)

    @property
    def logged_sources(self) -> int:
        """How many sources a step gives a loss for: those of a mixture, under `lm`."""
        count = len(members_in(self.config.data.train))
        is_lm = self.config.objective.name == "lm" and not OBJECTIVES.is_plugin("lm")
        return count if count > 1 and is_lm else 0

    @cached_property
    def step_batch(self) -> Any:
        """The same, as the step takes it."""
        if count := self.logged_sources:
            return self._described(Sourced(self._example, np.zeros(count, np.float32)))
        return self.batch

    def with_sources(self, batch: Any, sources: Iterable[int]) -> Any:
        """For the step, from some examples and the number of each one's source in the mixture."""
        count = self.logged_sources
        return Sourced(batch, np.eye(count, dtype=np.float32)[[*sources]]) if count else batch

    @cached_property
    def all_frozen(self) -> dict[str, tuple[ModelConfig, ComputeConfig]]:
        """Each only predicts the next token."""
        found = {}
        for name, source in self.frozen_sources.items():
            model = (source or self.config).model.model_copy(update={"mtp_layers": 0})
            compute = self.compute_for(model, self.failed_kernels)
            found[name] = model, compute.model_copy(update={"quantize": "none"})
        return found

    @cached_property
    def frozen_models(self) -> dict[str, tuple[ModelConfig, ComputeConfig]]:
        """Those that a step runs."""
        rows = work_of(self.config).frozen
        return {name: one for name, one in self.all_frozen.items() if rows[name]}

    @property
    def models(self) -> list[tuple[ModelConfig, ComputeConfig]]:
        """The one that trains, and then the frozen ones."""
        return [(self.config.model, self.compute), *self.all_frozen.values()]

    @cached_property
    def flops_per_token(self) -> int:
        return self.flops_for(self.config)

    def flops_for(self, config: Config) -> int:
        """Of all passes, for each of a phase's `batch_size` x `seq_len` tokens. A forward pass has
        a third of a whole one's."""
        causal, work = config.run.flops_convention == "causal", work_of(config)
        whole = partial(flops_per_token, seq_len=config.data.seq_len, causal=causal)
        sampled = work.samples * work.sample_tokens / work.repeats / config.data.seq_len
        forward = (work.scored + sampled) * whole(config.model)
        forward += sum(work.frozen[n] * whole(model) for n, (model, _) in self.all_frozen.items())
        return round(work.rows * whole(config.model, lora=config.lora) + forward / 3)

    def describe_devices(self) -> str:
        where, hosts = (
            plural(self.mesh.size, f"{self.device.device_kind} device"),
            jax.process_count(),
        )
        if hosts > 1 or self.slices > 1:
            where += f" on {plural(hosts, 'host')} in {plural(self.slices, 'slice')}"
        return f"{where}, {self.describe_compute()}"

    def describe_compute(self) -> str:
        compute = self.compute
        config, failed = self.config, self.failed_kernels
        case = case_of(config.wanted_compute, self.hardware, config.model, self.mesh.shape, failed)
        lines = [f"{compute.dtype}, remat {compute.remat}"]
        if self.hardware.platform == "cpu":
            lines.append(native_build().about)
        lines.append("{} attention, {}".format(*choose_kernel("attention", case, failed)))
        if config.model.sparse_layers:
            lines.append("{} experts, {}".format(*choose_kernel("grouped_matmul", case, failed)))
        if compute.quantize != "none":
            gain = speeds_up(compute.quantize, self.device)
            warning = ". Warning: this hardware has no faster units for it, so expect a slower run"
            lines.append(f"{compute.quantize} matmuls{'' if gain else warning}")
        return "\n".join(lines)

    def utilization(
        self, tokens_per_second: float | None, length_share: float = 1.0
    ) -> dict[str, float | None]:
        if self.accelerator is None or tokens_per_second is None:
            return {"mfu": None, "emfu": None}
        flops = tokens_per_second * self.flops_per_token * length_share
        against = partial(self.accelerator.utilization, flops, self.mesh.size)
        return {"mfu": against(self.compute.precision), "emfu": against("bfloat16")}

    def check_fits(self, needed: int, what: str, remedy: str) -> None:
        """Refuse what would otherwise end in an allocation failure, or in the machine swapping."""
        local = self.mesh.local_devices
        if not self.hardware.kernels.has_host_memory:  # the devices share the machine's
            needed *= len(local)
        if (memory := device_memory(local[0])) and needed > memory:
            raise InputError(
                f"{what} {needed / 2**30:,.1f} GiB, and a device has {memory / 2**30:,.1f}; "
                + remedy
            )

    def compute_for(self, model: ModelConfig, failed: Failed) -> ComputeConfig:
        wanted, shape = self.config.wanted_compute, self.mesh.shape
        chosen = choose_compute(wanted, self.hardware, model, shape, failed)
        skips = self.supervised if wanted.skip_untrained is None else wanted.skip_untrained
        if skips is None:
            skips = any(prompt or field == "messages" for prompt, field in self.config.data.fields)
        derived: dict[str, Any] = {
            "microbatches": microbatches(self.config, shape),
            "skip_untrained": skips,
        }
        if chosen.remat == "none" and self.config.lora.base_dtype in BITS:
            derived["remat"] = "matmuls"  # or every layer's weights would be kept widened
        return chosen.model_copy(update=derived)
