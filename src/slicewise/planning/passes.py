"""What an objective adds to a step, as jobs: frozen models, scoring, and sampling."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from slicewise.intake.resolve import frozen_bytes, open_frozen
from slicewise.planning.job import Job, Workload
from slicewise.spec.config import LoraConfig, OptimConfig
from slicewise.spec.model import ModelConfig
from slicewise.spec.objective import Work

_REQUESTS = 64  # that the engine decodes at a time, for each device


class Pass(NamedTuple):
    """A forward pass, as the job that would train on the same rows."""

    job: Job
    share: float = 1  # of the steps that take it
    weight_bytes: int = 0  # of each weight, if the model is a copy of its own


class Sampling(NamedTuple):
    decoding: Job
    prefill: Job | None
    steps: int  # of decoding
    sequences: float  # that a device has a part of, in all
    at_once: float


def forward_passes(job: Job) -> list[Pass]:
    work, found = job.placement.work, []
    if scored := work.asked.scored:
        found.append(Pass(_through(job, work.model, scored), 1 / work.asked.repeats))
    for source, rows in (one for one in _frozen(work) if one[1]):
        size = frozen_bytes(source, "bfloat16" if job.bytes == 2 else "float32") if source else 0
        found.append(Pass(_through(job, source.model if source else work.model, rows), 1, size))
    return found


def passes_ahead(job: Job) -> list[Job]:
    """Of frozen models that no step runs, since their results are computed before the first."""
    work = job.placement.work
    return [
        _through(job, source.model if source else work.model, work.asked.rows)
        for source, rows in _frozen(work)
        if not rows
    ]


def sampling_of(job: Job) -> Sampling | None:
    """At worst: every prompt fills its row, and every sample has all its tokens."""
    place, work = job.placement, job.placement.work
    if not (work.asked.samples and work.asked.sample_tokens):
        return None
    new, sequences = min(work.asked.sample_tokens, work.seq_len), place.rows * work.asked.samples
    at_once = min(sequences, _REQUESTS * place.tensor)
    steps = new * math.ceil(sequences / at_once)
    # Each step of decoding is a small batch, for which all the weights are gathered and read.
    decoding = _through(job, work.model, work.asked.samples * new / work.seq_len)
    prefill = _through(job, work.model, 1 - new / work.seq_len) if new < work.seq_len else None
    return Sampling(decoding._replace(accumulate=steps), prefill, steps, sequences, at_once)


def cache_bytes(job: Job, length: float) -> float:
    """The keys and values of one sequence, on one device."""
    place = job.placement
    return job.bytes * sum(
        layers
        * min(window, length)
        * max(heads.kv_heads / place.tensor, 1)
        * (heads.head_dim + heads.value_dim)
        for (heads, window), layers in place.work.attention.items()
    )


def cache_seconds(job: Job, sampling: Sampling) -> float:
    """To read the cache for every new token, at the memory's full rate."""
    work, chip = job.placement.work, job.placement.cluster.chip
    new = min(work.asked.sample_tokens, work.seq_len)
    read = sampling.sequences * new * cache_bytes(job, work.seq_len - new / 2)
    return read * chip.devices_per_chip / chip.memory_bandwidth


@lru_cache(64)
def _frozen(work: Workload) -> list[tuple[Any, float]]:
    """Each with its rows in a step. None is LoRA's base."""
    sources = open_frozen(work.config) if work.asked.frozen else {}
    return [(sources[name], rows) for name, rows in work.asked.frozen.items()]


def _through(job: Job, model: ModelConfig, rows: float) -> Job:
    known = job.placement.companions
    if (key := (id(model), rows)) not in known:
        plain = {"model": model, "lora": LoraConfig(), "optim": OptimConfig()}
        work = Workload(job.placement.work.config.model_copy(update=plain), Work(rows))
        known[key] = job.placement.of(work)
    return job._replace(
        placement=known[key], kept=None, offloaded=frozenset(), shard_optimizer=False
    )
