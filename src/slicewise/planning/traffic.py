"""A step's collectives, and the seconds that they take at the links' full rate."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from slicewise.planning.job import Job, Placement
from slicewise.planning.memory import LANES, saved_bytes, state_bytes

_HOP_SECONDS = {"ici": 1e-6, "dcn": 10e-6}

When = Literal["background", "tensor", "blocking"]


class Transfer(NamedTuple):
    axes: tuple[str, ...]  # of the mesh, all on one network
    bytes: float  # as `compile` counts them: after a gather, before a reduction
    times: float
    when: When
    kind: Literal["gather", "reduce", "send"] = "gather"  # a scatter costs what a gather does


class Traffic(NamedTuple):
    tensor: float
    ici: float  # this and `dcn` can run behind compute
    ici_blocking: float
    dcn: float
    dcn_blocking: float
    host: float
    host_blocking: float


def count_traffic(job: Job, redone: float) -> Traffic:
    place, seconds = job.placement, dict.fromkeys(Traffic._fields, 0.0)
    for one in transfers(job, redone):
        network = "dcn" if one.axes[0].startswith("dcn_") else "ici"
        name = network if one.when == "background" else f"{network}_blocking"
        name = "tensor" if (network, one.when) == ("ici", "tensor") else name
        seconds[name] += one.times * _seconds(place, one, network)
    host = place.cluster.host_bandwidth
    if job.offloaded:
        seconds["host"] = 2 * saved_bytes(job, job.offloaded) * job.accumulate / host
    if job.offload_optimizer:
        seconds["host_blocking"] = 2 * state_bytes(job).optimizer / host
    return Traffic(**seconds)


def dcn_bytes(job: Job) -> float:
    """On each device in a step. DiLoCo's are spread over a round."""
    return sum(one.bytes * one.times for one in transfers(job, 0) if "dcn" in one.axes[0])


def _seconds(place: Placement, one: Transfer, network: str) -> float:
    chip, count = place.cluster.chip, math.prod(place.mesh.get(axis, 1) for axis in one.axes)
    if network == "dcn":
        bandwidth, hops = chip.dcn_bandwidth / chip.devices_per_chip, math.log2(count)
    else:
        links = sum(place.links.get(axis, 0) for axis in one.axes) or 1
        bandwidth, hops = chip.link_bandwidth * links, count / links
    if one.kind == "send":
        return one.bytes / bandwidth + _HOP_SECONDS[network]
    ring = one.bytes * (count - 1) / count / bandwidth + hops * _HOP_SECONDS[network]
    return ring * (2 if one.kind == "reduce" else 1)


def transfers(job: Job, redone: float) -> Iterator[Transfer]:
    split = {axis for axis, degree in job.placement.mesh.items() if degree > 1}
    for one in (*_weights(job), *_gradients(job), *_activations(job, redone)):
        if one.bytes and not split.isdisjoint(one.axes):
            yield one


def _weights(job: Job) -> Iterator[Transfer]:
    """FSDP: gathered for each pass over a microbatch, and their gradients scattered after it."""
    place, size = job.placement, job.bytes
    layers = place.work.model.layers / place.stages
    ticks = job.accumulate * job.microbatches * (1 + job.bubble) if job.zero_stage > 1 else 1
    narrow = place.own and job.precision in ("int8", "fp8")  # the layers' weights travel so
    gathers = (2 if job.zero_stage == 3 else 1) / (size if narrow else 1)
    scatters = not place.work.frozen
    shares = (
        (place.dense, ("fsdp", "expert", "context"), layers, ticks, gathers),
        (place.experts, ("fsdp", "context"), layers, ticks, gathers),
        (place.tables, ("fsdp", "expert", "context"), 1, min(job.accumulate, ticks), 1),
    )
    for share, axes, parts, times, fetches in shares:
        count, across = parts * times, tuple(f"dcn_{axis}" for axis in axes)
        yield Transfer(axes, share.used * size / parts, count * (fetches + scatters), "background")
        if job.sums_in_replicas:  # once, as they are stored
            yield Transfer(across, share.in_slice * (4 if scatters else size), 1, "blocking")
        else:  # over DCN, XLA adds the gradients up whole, as between replicas
            count *= fetches + (scatters and not place.own)
            yield Transfer(across, share.in_slice * size / parts, count, "background")


def _gradients(job: Job) -> Iterator[Transfer]:
    """Between replicas, once a step."""
    place, trained = job.placement, job.placement.trained
    sharing = place.mesh.get("data", 1)  # replicas in one slice share the work of crossing DCN
    if not place.own:
        yield Transfer(("data",), trained.held * job.bytes, 1, "background", "reduce")
        yield Transfer(("dcn_data",), trained.held * job.bytes / sharing, 1, "background", "reduce")
        return
    late, every = job.sums_in_replicas, place.work.config.diloco.sync_every
    when: When = "blocking" if late else "background"
    # An embedding's gradient is always in float32. If it is the head too, that one goes apart.
    tied = place.work.model.tie_embeddings
    wider = place.embeddings.in_slice * (4 if tied else 4 - job.bytes)
    padding = _padding(place)
    count = trained.in_slice + padding * place.tables.in_slice
    routed = (4 - job.bytes) * place.experts.in_slice * (not place.work.frozen)  # float32 too
    total = 4 * count if late else job.bytes * count + wider * (1 + padding) + routed
    yield Transfer(("data",), total, 1, when, "reduce")
    if every:
        total, when = 4 * count, "blocking"
    yield Transfer(("dcn_data", "dcn_fsdp"), total / sharing, 1 / (every or 1), when, "reduce")
    if not place.work.frozen:  # each stage has a copy of the tables
        tables = job.bytes * place.tables.in_slice + wider
        for axis in ("pipeline", "dcn_pipeline"):
            yield Transfer((axis,), tables, job.accumulate, "blocking", "reduce")


def _padding(place: Placement) -> float:
    """A TPU pads a table's shard to whole lanes, unless it is narrow or can be transposed."""
    model = place.work.model
    columns = model.width * place.tables.in_slice / place.tables.used
    padded = place.cluster.chip.torus_axes and columns > LANES / 2 and model.vocab_size % LANES
    return -columns % LANES / columns if padded and not place.work.frozen else 0


def _activations(job: Job, redone: float) -> Iterator[Transfer]:
    place, work = job.placement, job.placement.work
    model, tokens = work.model, job.microbatch_tokens
    hidden = tokens * model.width * job.bytes
    ticks = job.accumulate * job.microbatches * (1 + job.bubble)
    turns = ticks * model.layers / place.stages
    attending = work.attention.total()
    features = sum(n * heads.kv_heads * heads.head_dim for (heads, _), n in work.attention.items())
    keys = 2 * tokens * place.context * features / max(attending, 1) * job.bytes / place.tensor
    # Slicewise's chips pool their tokens. Others send each to its experts alone.
    routed = hidden * (place.expert if place.own else model.experts_per_token / place.tensor)
    exchanges = 2 * (2 + redone) * ticks * work.sparse_layers / place.stages
    when: When = "blocking" if place.own else "background"
    for network in ("", "dcn_") if place.cluster.slices > 1 else ("",):
        yield Transfer((f"{network}tensor",), hidden, 2 * (2 + redone) * turns, "tensor", "reduce")
        yield Transfer((f"{network}context",), keys, 3 * ticks * attending / place.stages, when)
        yield Transfer((f"{network}expert",), routed, exchanges, "blocking")
        stages, sent = (f"{network}pipeline",), hidden / place.tensor
        yield Transfer(stages, sent, 2 * ticks * job.interleave, when, "send")
        # The stages pool their rows before the pipeline, and share them out after it.
        yield Transfer(stages, sent * job.microbatches * place.own, 4 * job.accumulate, "blocking")
