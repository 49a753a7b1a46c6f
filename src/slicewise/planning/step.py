"""The time of one step: its counted work, at the efficiencies that published runs show."""

import json
import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from slicewise.planning.compute import Compute, count_compute
from slicewise.planning.job import OWN, Job
from slicewise.planning.traffic import Traffic, count_traffic

BORROWED_FROM = "maxtext"  # which uses the same compiler and kernels


class Constants(NamedTuple):
    """Each is a fraction of an ideal. docs/planning.md says what they mean."""

    matmul: float
    eight_bit: float
    experts: float
    attention: float
    scores: float
    streaming: float
    routing: float
    ici: float
    dcn: float
    overlap: float
    tensor_overlap: float
    in_step: float


class Work(NamedTuple):
    compute: Compute
    traffic: Traffic
    bubble: float
    doublings: float  # of the slices


def count_work(job: Job) -> Work:
    compute, cluster = count_compute(job), job.placement.cluster
    doublings = 0 if cluster.is_cpu else math.log2(cluster.slices)
    return Work(compute, count_traffic(job, compute.redone), job.bubble, doublings)


def step_parts(work: Work, of: Constants) -> dict[str, float]:
    """The seconds that each thing adds to the step. The fit passes arrays, for all runs at once."""
    compute, traffic = work.compute, work.traffic
    dense = compute.matmul + compute.eight_bit / of.eight_bit
    routed = (compute.experts + compute.eight_bit_experts / of.eight_bit) / of.experts
    parts = {
        "matmuls": (dense + routed) / of.matmul,
        "attention": compute.attention / of.attention + compute.scores / of.scores,
        "memory": compute.streaming / of.streaming
        + compute.routing / of.routing
        + compute.launches,
    }
    busy = sum(parts.values())
    parts["bubble"] = busy * work.bubble
    parts["optimizer"] = compute.optimizer / of.streaming

    # Compute hides a share of the traffic that may run beside it, for as long as it lasts.
    tensor, ici, dcn = traffic.tensor / of.ici, traffic.ici / of.ici, traffic.dcn / of.dcn
    wanted = of.overlap * (ici + dcn + traffic.host) + of.tensor_overlap * tensor
    room = of.overlap * busy
    granted = 2 * room / (wanted + room + abs(wanted - room))  # min(room / wanted, 1)
    exposed = 1 - of.overlap * granted
    parts["ici"] = tensor * (1 - of.tensor_overlap * granted) + ici * exposed
    parts["ici"] += traffic.ici_blocking / of.ici
    parts["dcn"] = dcn * exposed + traffic.dcn_blocking / of.dcn
    parts["host"] = traffic.host * exposed + traffic.host_blocking
    parts["stragglers"] = sum(parts.values()) * (of.in_step**-work.doublings - 1)
    return parts


def predict(job: Job, fit: Mapping[str, Any] | None = None) -> dict[str, float]:
    names = (job.placement.cluster.chip.name, job.placement.stack)
    return step_parts(count_work(job), constants_for(*names, fit))


def step_seconds(job: Job, fit: Mapping[str, Any] | None = None) -> float:
    return sum(predict(job, fit).values())


@cache
def fitted() -> dict[str, Any]:
    """As `benchmarks/fit_planner.py` wrote it."""
    return json.loads(files(__package__).joinpath("constants.json").read_text("utf-8"))


def constants_for(accelerator: str, stack: str, fit: Mapping[str, Any] | None = None) -> Constants:
    """For a pair that no run had, each of the two multiplies the usual fraction's odds."""
    fit = fit or fitted()
    if stack == OWN or (accelerator.startswith("tpu") and stack not in fit["stacks"]):
        stack = BORROWED_FROM
    if pair := fit["pairs"].get(f"{stack} on {accelerator}"):
        return Constants(*pair)
    usual = fit["usual"]
    rows = (usual, fit["accelerators"].get(accelerator, usual), fit["stacks"].get(stack, usual))
    odds = [_odds(b) * _odds(c) / _odds(a) for a, b, c in zip(*rows, strict=True)]
    return Constants(*(one / (1 + one) for one in odds))


def _odds(fraction: float) -> float:
    return fraction / (1 - fraction)
