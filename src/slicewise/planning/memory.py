"""The bytes that a device needs for Slicewise's step."""

from typing import NamedTuple

from slicewise.planning.compute import moments
from slicewise.planning.job import LAST_PRODUCTS, Job, expert_rows

_CHUNK_LOGITS = 2**28  # as in `ops.loss`
_BLOCKS = 8  # of queries, in `ops.attention`
_VECTOR_MEMORY = 100e6  # where v5e and v6e keep small buffers
LANES = 128  # a TPU pads an array's last axis to this


class State(NamedTuple):
    weights: float
    optimizer: float


def state_bytes(job: Job) -> State:
    place = job.placement
    trained, every = place.trained.held, place.dense.held + place.experts.held + place.tables.held
    rounds = 8 * trained * bool(place.work.config.diloco.sync_every)
    return State(4 * trained + job.bytes * (every - trained), 4 * trained * moments(job) + rounds)


def saved_bytes(job: Job, names: frozenset[str] | None) -> float:
    """Of these activations, or with None of all, from the forward pass to the backward one."""
    place, work = job.placement, job.placement.work
    model, rows = work.model, expert_rows(place) if work.sparse_layers else 0
    padding = max(LANES / model.head_dim, 1) if place.cluster.chip.torus_axes else 1
    widths = {"input": model.width, "attended": model.heads * model.head_dim * padding}
    widths = {name: width * model.layers for name, width in widths.items()}
    for one in work.matrices:
        if one.name not in LAST_PRODUCTS:
            widths[one.name] = (
                one.outputs * one.layers * (rows if one.parameter.role == "expert" else 1)
            )
    total = sum(width for name, width in widths.items() if names is None or name in names)
    if names is None and place.own:
        # Autodiff also keeps the steps of each activation function, and those of norms in float32.
        total += 4 * sum(width for name, width in widths.items() if name.endswith("up"))
        total += 14 * widths["input"]
    tokens = place.tokens / job.accumulate * (1 + job.bubble) / place.stages
    return total / place.tensor * tokens * job.bytes


def count_memory(job: Job) -> dict[str, float]:
    """At the step's peak, which is in the loss, in the layers' backward pass or in the update.

    The state and the saved activations are counted. How many buffers of each size the compiler
    keeps at once is fitted to what it reports: see `benchmarks/plan_memory.py`.
    """
    place, size, work = job.placement, job.bytes, job.placement.work
    model, state, tokens = work.model, state_bytes(job), job.microbatch_tokens
    gradients = 4 * (place.trained.in_slice if job.sums_in_replicas else place.trained.held)
    summed = gradients * (job.accumulate > 1)
    saved = saved_bytes(job, job.kept and job.kept - job.offloaded)

    layers, vocab = place.dense.held + place.experts.held, model.vocab_size / place.tensor
    table = vocab * model.width / (3 if work.frozen else 1)  # whole, with its gradients
    logits = min(place.tokens / job.accumulate / place.stages * vocab, _CHUNK_LOGITS)
    layer = size * (place.dense.used + place.experts.used) * place.stages / model.layers
    mlp = model.expert_width * expert_rows(place) if work.sparse_layers else model.mlp_width
    inner = tokens * size * mlp * (1 + model.gated_mlp) / place.tensor
    hidden = tokens * size * model.width
    if job.attention != "fused":  # the scores of a block of queries, and their gradients
        queries = tokens / (_BLOCKS if job.attention == "blocked" else 1)
        inner = max(inner, 4 * queries * work.seq_len * model.heads / place.tensor)
    # Most of the weights are cast once, outside the layers' loop. A pipeline's ends hold all rows,
    # and each of its ticks has a result and gradients of its own.
    lasting = 1.6 * layers * (size == 2 and not work.frozen)
    if place.stages > 1:
        copies = job.microbatches * (5 + job.interleave * (1 + job.bubble))
        lasting += copies * hidden / place.tensor + gradients / job.interleave
    working = 2.75 * inner + 14 * hidden + layer / 2
    fetched = state.optimizer * job.offload_optimizer  # partly ahead, and then all at once
    on_chip = _VECTOR_MEMORY if place.cluster.chip.torus_axes == 2 else 0
    phases = [
        (summed + 0.6 * gradients, saved, lasting + 6 * table + 5 * logits + 6 * hidden),
        (summed + gradients, saved, lasting + 4 * table + working + 0.2 * fetched),
        (summed + gradients, 0, max(10 * table, 1.3 * fetched)),
    ]
    gradients, saved, buffers = max(phases, key=lambda phase: sum(phase) - min(phase[2], on_chip))
    peak = {"gradients": gradients, "activations": saved, "buffers": max(buffers - on_chip, 0)}
    return {
        "weights": state.weights,
        "optimizer": state.optimizer * (not job.offload_optimizer),
    } | peak


def host_bytes(job: Job) -> float:
    saved = saved_bytes(job, job.offloaded) if job.offloaded else 0
    return saved + (state_bytes(job).optimizer if job.offload_optimizer else 0)
