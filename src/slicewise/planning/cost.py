"""From a step's time to a run's: the tokens that it takes, and what failures add."""

from typing import Any, NamedTuple

from slicewise.analysis.goodput import best_interval
from slicewise.planning.job import Job
from slicewise.planning.memory import state_bytes

CHIP_HOURS_TO_FAILURE = 50_700  # Llama 3's 419 unplanned stops (arXiv 2407.21783)
RESTART_SECONDS = 600  # to notice, find a machine, compile and restore
_SAVE_SECONDS = 2  # for the hosts to agree, besides the copy from the chips


class Uptime(NamedTuple):
    goodput: float
    interval: float | None  # between checkpoints
    keys: dict[str, Any]  # that set it


def uptime(job: Job, step_seconds: float, chip_hours_to_failure: float, fixed: Any) -> Uptime:
    """At the best interval, unless the user has set one. A failure costs a restart, and on average
    half an interval."""
    cluster, saving = job.placement.cluster, job.placement.work.config.checkpoint
    if cluster.is_cpu:
        return Uptime(1, None, {})
    between = chip_hours_to_failure * 3600 / (cluster.chips * cluster.slices)
    save = _SAVE_SECONDS + sum(state_bytes(job)) / cluster.host_bandwidth
    keys = {
        "checkpoint.seconds": round(max(best_interval(save, between), 1)),
        "checkpoint.every": 0,
    }
    if keys.keys() & fixed.keys():
        whole = job.placement.work.config.steps * step_seconds
        keys, interval = {}, min(saving.seconds or whole, saving.every * step_seconds or whole)
    else:
        interval = keys["checkpoint.seconds"]
    period = interval + save
    return Uptime(
        interval / period / (1 + (period / 2 + RESTART_SECONDS) / between), interval, keys
    )
