"""The bytes that a device needs for Slicewise's step."""

from collections import defaultdict
from typing import NamedTuple

from slicewise.planning.compute import moments
from slicewise.planning.job import Job, Matrix, expert_rows, hardware_of
from slicewise.spec.kernels import CUDNN_WORKSPACE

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
    widths = defaultdict(float, {"input": float(work.model.width * work.model.layers)})
    for (heads, _), layers in work.attention.items():
        head_dim = max(heads.head_dim, LANES) if place.cluster.chip.torus_axes else heads.head_dim
        widths["attended"] += heads.heads * head_dim * layers
    for one in work.matrices:
        if not one.is_last:
            widths[one.name] += _outputs(job, one) * one.layers
    total = sum(width for name, width in widths.items() if names is None or name in names)
    if names is None and place.own:
        # Autodiff also keeps the steps of each activation function, and those of norms in float32.
        activated = (one for one in _widening(job) if not one.is_joined)
        total += 4 * sum(_outputs(job, one) * one.layers for one in activated)
        total += 14 * widths["input"]
        total += sum(block.memory * len(block.layers) for block in work.blocks.values())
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
    logits = min(
        place.tokens / job.accumulate / place.stages * vocab,
        hardware_of(place.cluster).kernels.chunk_logits,
    )
    layer = size * (place.dense.used + place.experts.used) * place.stages / model.layers
    inside = defaultdict(
        float, {(name, "matrix"): block.memory for name, block in work.blocks.items()}
    )
    for one in _widening(job):
        inside[one.parameter.block, one.parameter.role] += _outputs(job, one)
    inner = tokens * size * max(inside.values()) / place.tensor  # in the widest block
    hidden = tokens * size * model.width
    inner = max(inner, _attention_bytes(job))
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
    if place.own and hardware_of(place.cluster).platform == "gpu":
        # Its compiler casts a layer at a time, gathers the next layers' weights ahead, and lets
        # the buffers of the loss and of the update overlap those of the backward pass.
        gathering = 3 * layer + 0.75 * _transposed_bytes(job) if _gathers(job) else 0
        working = 4.4 * (table + inner) + 8.5 * hidden + gathering + 1.3 * fetched
        working += gradients / job.interleave * (place.stages > 1)
        phases = [(summed + gradients, saved, working)]
    gradients, saved, buffers = max(phases, key=lambda phase: sum(phase) - min(phase[2], on_chip))
    peak = {"gradients": gradients, "activations": saved, "buffers": max(buffers - on_chip, 0)}
    return {
        "weights": state.weights,
        "optimizer": state.optimizer * (not job.offload_optimizer),
    } | peak


def host_bytes(job: Job) -> float:
    saved = saved_bytes(job, job.offloaded) if job.offloaded else 0
    return saved + (state_bytes(job).optimizer if job.offload_optimizer else 0)


def _widening(job: Job) -> list[Matrix]:
    """The matrices that lead into an MLP."""
    return [one for one in job.placement.work.matrices if one.parameter.axes[-1] == "mlp"]


def _outputs(job: Job, matrix: Matrix) -> float:
    """For a token, in one layer."""
    return matrix.outputs * (expert_rows(job.placement) if matrix.parameter.role == "expert" else 1)


def _attention_bytes(job: Job) -> float:
    """What a layer's attention kernel works in, to set beside one buffer of the widest block."""
    place, tokens = job.placement, job.microbatch_tokens
    heads = max((heads.heads for heads, _ in place.work.attention), default=0) / place.tensor
    if job.attention == "cudnn":
        # There is one workspace, where that block has about 3.5 buffers.
        widest = max((one.heads * one.head_dim for one, _ in place.work.attention), default=0)
        return CUDNN_WORKSPACE * tokens * widest / place.tensor / 3.5
    if job.is_fused:
        return 0
    queries = keys = place.work.seq_len
    if job.attention == "blocked":
        queries = keys = min(hardware_of(place.cluster).kernels.attention_block, keys)
    return 4 * tokens * queries / place.work.seq_len * keys * heads


def _gathers(job: Job) -> bool:
    return job.placement.dense.used > job.placement.dense.held


def _transposed_bytes(job: Job) -> float:
    """A GPU gathers along the first axis, so it copies the stacks that are split by their last."""
    work = job.placement.work
    dense = [one.parameter for one in work.matrices if one.parameter.role == "matrix"]
    by_last = sum(one.size for one in dense if one.axes[-1] == "width")
    share = by_last / max(sum(one.size for one in dense), 1)
    return (job.bytes if work.frozen else 4) * job.placement.dense.held * share
