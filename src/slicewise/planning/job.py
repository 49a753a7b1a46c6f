"""What a prediction is about: a model and a batch, placed on a cluster and run in some way."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

from slicewise.planning.clusters import Cluster
from slicewise.spec.axes import RULES, mesh_axes
from slicewise.spec.config import ComputeConfig, Config, ModelConfig
from slicewise.spec.mesh import mesh_shape, microbatches
from slicewise.spec.parameters import Table, adapter_table, parameter_table
from slicewise.spec.remat import KEPT

OWN = "slicewise"
_TABLES = ("embedding", "head")


class Matrix(NamedTuple):
    name: str
    inputs: int
    outputs: int
    layers: int
    routed: bool
    splits_inputs: bool  # over `tensor`, or else its outputs


class Workload:
    """All that is the same on every cluster and in every layout."""

    def __init__(self, config: Config, table: Table | None = None) -> None:
        self.config, self.model = config, config.model
        self.seq_len, self.batch = config.data.seq_len, config.data.batch_size
        table, adapters = (
            table or parameter_table(self.model),
            adapter_table(self.model, config.lora),
        )
        self.frozen = bool(adapters)
        self.matrices = [
            Matrix(
                path.removeprefix("layers."),
                one.shape[-2],
                one.shape[-1],
                one.shape[0],
                one.role == "expert",
                one.axes[-2] in ("heads", "mlp"),
            )
            for path, one in table.items()
            if one.role in ("matrix", "expert")
        ]
        # Parameters that are sharded alike, by their role, whether they train, and their axes.
        self.sizes: Counter[tuple[str, bool, tuple[tuple[str, int], ...]]] = Counter()
        for path, one in (table | adapters).items():
            axes = tuple((axis, n) for axis, n in zip(one.axes, one.shape, strict=True) if axis)
            self.sizes[one.role, path in adapters or not adapters, axes] += one.size
        self.windows = Counter(min(w or self.seq_len, self.seq_len) for w in self.model.windows)
        self.sparse_layers = len(self.model.sparse_layers)


@dataclass
class Share:
    """How many of some parameters one device has."""

    used: float = 0  # once FSDP has gathered them
    in_slice: float = 0  # once it has gathered them over DCN
    held: float = 0


class Placement:
    """A workload on a mesh. A published run may have any axis on DCN, as `dcn_tensor`."""

    def __init__(
        self, work: Workload, cluster: Cluster, mesh: Mapping[str, int], stack: str = OWN
    ) -> None:
        self.work, self.cluster, self.mesh, self.stack = work, cluster, mesh, stack
        self.own = stack == OWN
        self.tensor, self.context, self.expert, self.stages = (
            self.degree(axis) for axis in ("tensor", "context", "expert", "pipeline")
        )
        self.rows = work.batch / (self.degree("data") * self.degree("fsdp") * self.expert)
        self.tokens = self.rows * work.seq_len / self.context  # on one device, in a step
        self.links = cluster.links(mesh)
        self.dense, self.experts, self.tables = Share(), Share(), Share()
        self.trained, self.embeddings = Share(), Share()  # parts of those three
        splits: dict[tuple[str, int], list[int]] = {}
        for (role, trained, axes), size in work.sizes.items():
            used = in_slice = held = float(size)
            for axis in axes:
                a, b, c = splits.get(axis) or splits.setdefault(axis, self._splits(*axis))
                used, in_slice, held = used / a, in_slice / b, held / c
            kind = (
                self.tables if role in _TABLES else self.experts if role == "expert" else self.dense
            )
            for share in [
                kind,
                *[self.trained, self.embeddings][: trained * (1 + (role == "embedding"))],
            ]:
                share.used += used
                share.in_slice += in_slice
                share.held += held

    def degree(self, axis: str) -> int:
        return self.mesh.get(axis, 1) * self.mesh.get(f"dcn_{axis}", 1)

    def _splits(self, axis: str, size: int) -> list[int]:
        """Into how many parts a dimension is cut, for each field of a `Share`."""
        if self.own:
            names = list(mesh_axes(axis, size, self.mesh))
        else:  # other trainers pad, or shard another dimension
            names = list(
                {f"{net}{n.removeprefix('dcn_')}" for n in RULES[axis] for net in ("", "dcn_")}
            )
        whole = math.prod(self.mesh.get(name, 1) for name in names)
        if "fsdp" not in RULES[axis]:
            return [whole] * 3
        return [1, math.prod(self.mesh.get(n, 1) for n in names if "dcn" not in n), whole]


class Job(NamedTuple):
    """The defaults describe Slicewise. The last three fields differ only for other trainers."""

    placement: Placement
    precision: str = "bfloat16"  # of the layers' matmuls
    bytes: int = 2  # of an activation
    attention: str = "fused"  # or, with the scores in memory, `blocked` or `reference`
    accumulate: int = 1
    microbatches: int = 1
    interleave: int = 1
    kept: frozenset[str] | None = None  # for the backward pass, of each layer; None for all
    offloaded: frozenset[str] = frozenset()  # those of them that are on the host
    offload_optimizer: bool = False
    zero_stage: int = 3
    sequence_parallel: bool = True
    skips_unused: bool = True  # whether the compiler leaves the last matmul out of a recomputation

    @classmethod
    def of(cls, placement: Placement, compute: ComputeConfig, accumulate: int = 1) -> Self:
        """With `auto` as `train` would take it."""
        cpu = placement.cluster.is_cpu
        dtype = compute.dtype if compute.dtype != "auto" else "float32" if cpu else "bfloat16"
        plain = cpu or placement.cluster.chip.name == "a100-80"  # cuDNN's kernel needs Hopper
        attention = "blocked" if plain and compute.attention == "auto" else compute.attention
        return cls(
            placement,
            dtype if compute.quantize == "none" else compute.quantize,
            4 if dtype == "float32" else 2,
            attention if attention in ("blocked", "reference") else "fused",
            accumulate,
            compute.microbatches or 1,
            compute.interleave if placement.stages > 1 else 1,
            offload_optimizer=compute.offload_optimizer and not cpu,
        ).with_remat(compute.remat)

    def with_remat(self, remat: str) -> Self:
        kept = _kept(self.placement.work, remat.removesuffix("_offloaded"))
        on_host = (
            kept if remat.endswith("_offloaded") and not self.placement.cluster.is_cpu else None
        )
        return self._replace(kept=kept, offloaded=on_host or frozenset())

    @property
    def bubble(self) -> float:
        """A stage's waiting, over its work."""
        return (self.placement.stages - 1) / (self.microbatches * self.interleave)

    @property
    def microbatch_tokens(self) -> float:
        return self.placement.tokens / (self.accumulate * self.microbatches)

    @property
    def sums_in_replicas(self) -> bool:
        """As `training.gradients` does, which then adds the replicas' up once, in float32."""
        place = self.placement
        return place.own and (
            self.accumulate > 1 or place.stages > 1 or place.work.config.optim.noise_scale
        )

    def redoes(self, name: str) -> bool:
        # A layer's backward pass doesn't read its last product, unless a norm or a gate follows.
        unused = (
            name in ("down", "shared_down") and self.placement.work.model.norm_placement == "pre"
        )
        return (
            self.kept is not None and name not in self.kept and not (unused and self.skips_unused)
        )


def job_for(cluster: Cluster, config: Config) -> Job:
    """As `train` would run this config there."""
    mesh = mesh_shape(config, cluster.devices * cluster.slices, cluster.slices)
    compute = config.compute.model_copy(update={"microbatches": microbatches(config, mesh)})
    return Job.of(Placement(Workload(config), cluster, mesh), compute, config.optim.accumulate)


@cache
def _kept(work: Workload, remat: str) -> frozenset[str] | None:
    every = (*(matrix.name for matrix in work.matrices), "attended")
    return None if remat == "none" else frozenset(("input", *KEPT.get(remat, every)))


def expert_rows(place: Placement) -> float:
    """The rows of the experts' buffers, for each token. Slicewise's hold the worst case."""
    model: ModelConfig = place.work.model
    if not place.own:
        return model.experts_per_token
    return place.expert * min(model.experts_per_token, model.experts // place.expert)
