"""The bytes that a device needs for Slicewise's step."""

from typing import NamedTuple

from slicewise.planning.compute import moments
from slicewise.planning.job import Job, expert_rows

_CHUNK_LOGITS = 2**28


class State(NamedTuple):
    weights: float
    optimizer: float


def state_bytes(job: Job) -> State:
    place = job.placement
    trained, every = place.trained.held, place.dense.held + place.experts.held + place.tables.held
    rounds = 8 * trained * bool(place.work.config.diloco.sync_every)
    return State(4 * trained + job.bytes * (every - trained), 4 * trained * moments(job) + rounds)


def saved_bytes(job: Job, names: frozenset[str] | None) -> float:
    """Of these activations, from the forward pass to the backward one."""
    place, work = job.placement, job.placement.work
    model, rows = work.model, expert_rows(place) if work.sparse_layers else 0
    widths = {"input": model.width, "attended": model.heads * model.head_dim}
    total = float(
        sum(model.layers * n for name, n in widths.items() if names is None or name in names)
    )
    for one in work.matrices:
        if (names is None or one.name in names) and one.name not in ("down", "shared_down"):
            total += one.outputs * one.layers * (rows if one.routed else 1)
    return (
        total
        / place.tensor
        * place.tokens
        / job.accumulate
        * (1 + job.bubble)
        / place.stages
        * job.bytes
    )


def count_memory(job: Job) -> dict[str, float]:
    """At the step's peak, which is in the loss, in the backward pass or just after it."""
    place, size, work = job.placement, job.bytes, job.placement.work
    model, state, tokens = work.model, state_bytes(job), job.microbatch_tokens
    local = place.trained.in_slice if job.sums_in_replicas else place.trained.held
    gradients, summed = 4 * local, 4 * local * (job.accumulate > 1)
    saved = saved_bytes(job, job.kept and job.kept - job.offloaded)
    table, vocab = model.vocab_size * model.width / place.tensor, model.vocab_size / place.tensor
    logits = min(place.tokens / job.accumulate / place.stages * vocab, _CHUNK_LOGITS)
    layer = (place.dense.used + place.experts.used) * place.stages / model.layers
    mlp = model.expert_width * expert_rows(place) if work.sparse_layers else model.mlp_width
    working = tokens * size * (8 * mlp / place.tensor + 8 * model.width) + 2 * size * layer
    phases = [
        (summed, saved, 8 * table + 6 * logits),
        (summed + gradients, saved, 2 * table + working),
        (summed + gradients, 0, 10 * table),
    ]
    gradients, saved, buffers = max(phases, key=sum)
    return {
        "weights": state.weights + 2 * (place.dense.held + place.experts.held),
        "optimizer": state.optimizer * (not job.offload_optimizer),
        "gradients": gradients,
        "activations": saved,
        "buffers": buffers,
    }


def host_bytes(job: Job) -> float:
    return saved_bytes(job, job.offloaded) + state_bytes(job).optimizer * job.offload_optimizer
