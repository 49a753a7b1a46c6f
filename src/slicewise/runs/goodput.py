"""Where a run's wall time went, from its events."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from slicewise.report.tables import dollars, duration, significant
from slicewise.report.terminal import plural
from slicewise.runs.history import Event, attempts

PARTS = {
    "steps": "kept steps",
    "startup": "start-up",
    "compile": "compiling",
    "restore": "restoring",
    "data_wait": "waiting for data",
    "save": "saving",
    "evaluation": "evaluation",
    "verify": "fault checks",
    "lost": "lost steps",
    "downtime": "downtime",
    "other": "the rest",
}
_STARTUP = ("imports", "devices", "checks", "data", "folder", "initialize")
_WORK = ("steps", "save", "evaluation", "verify")
_RESUMES = ("start", "restore", "initialize")
_COLUMNS = 200


@dataclass(frozen=True)
class Goodput:
    intervals: list[tuple[str, float]]  # parts and their seconds, in order and with no gap
    failures: int
    save_seconds: float | None
    stragglers: list[str]

    @cached_property
    def parts(self) -> dict[str, float]:
        parts = dict.fromkeys(PARTS, 0.0)
        for part, seconds in self.intervals:
            parts[part] += seconds
        return parts

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def summary(self) -> dict[str, Any]:
        interval = None
        if self.failures and self.save_seconds:
            between_failures = (self.seconds - self.parts["downtime"]) / self.failures
            interval = best_interval(self.save_seconds, between_failures)
        return {
            "goodput": self.parts["steps"] / self.seconds,
            "wall_seconds": self.parts,
            "failures": self.failures,
            "suggested_checkpoint_seconds": interval,
        }

    def timeline(self) -> dict[str, list[float]]:
        """Each part's seconds in equal columns of the wall time, however long the run."""
        parts, seconds = map(np.array, zip(("", 0.0), *self.intervals, strict=True))
        ends = np.cumsum(seconds)
        edges = np.linspace(0, ends[-1], _COLUMNS + 1)
        return {
            part: np.diff(np.interp(edges, ends, np.cumsum(seconds * (parts == part)))).tolist()
            for part in PARTS
            if part in parts
        }


def best_interval(save_seconds: float, seconds_between_failures: float) -> float:
    """The seconds between checkpoints that lose least to saves and failures (Young's formula)."""
    return math.sqrt(2 * save_seconds * seconds_between_failures)


def measure_goodput(events: list[Event]) -> Goodput | None:
    """From the first start to the last sign of life. None if no step is on record."""
    events = sorted(events, key=lambda event: event["time"])
    if not any(event["event"] == "steps" and event["seconds"] for event in events):
        return None
    starts = [[event["event"] for event in attempt] for attempt in attempts(events)]
    failures = sum("stop" not in kinds for kinds in starts[:-1])
    if starts and "failure" in starts[-1]:
        failures += 1
    # A start that fails early leaves only the supervisor's word of it.
    failures = max(failures, sum(event.get("cause") in ("killed", "frozen") for event in events))
    saves = [event["seconds"] for event in events if event["event"] == "save"]
    slow = {str((e.get("host"), e.get("cause"))): e for e in events if e["event"] == "straggler"}
    return Goodput(
        [interval for interval in _intervals(events) if interval[1] > 0],
        failures,
        statistics.median(saves) if saves else None,
        [str(event.get("finding")) for event in slow.values()],
    )


def _intervals(events: list[Event]) -> Iterator[tuple[str, float]]:
    # Work is lost if any later start, fall-back or rollback went to a step before it.
    resumes = [e["step"] if e["event"] in _RESUMES else math.inf for e in reversed(events)]
    floors = reversed(list(accumulate(resumes, min)))
    now, state = events[0]["time"] - events[0]["seconds"], "down"
    for event, floor in zip(events, floors, strict=True):
        kind = "restore" if event["event"] == "rollback" else event["event"]
        if kind not in (*_STARTUP, *_WORK, *_RESUMES, "compile", "failure", "stop"):
            continue  # it marks a moment within another's time
        seconds = min(event["seconds"], event["time"] - now)
        gap, now = event["time"] - seconds - now, event["time"]
        if state == "down" or (kind == "start" and state != "complete"):
            yield "downtime", gap
        elif state == "up":
            yield "startup", gap
        elif state == "working":  # the pause before a complete run is extended is nobody's loss
            yield "lost" if kind == "failure" else "other", gap

        if kind in _WORK and event["step"] > floor:
            yield "lost", seconds
        elif kind == "steps":
            waited = min(event["data_seconds"], seconds)
            yield from (("data_wait", waited), ("steps", seconds - waited))
        elif kind in _STARTUP:
            yield "startup", seconds
        else:
            yield kind if kind in PARTS else "downtime", seconds

        if event.get("status") in ("finished", "reached_target"):
            state = "complete"
        elif kind in ("failure", "stop"):
            state = "down"
        else:
            state = "working" if kind in _WORK else "up"


def on_goodput(run: Mapping[str, Any]) -> str:
    parts, wall = run["wall_seconds"], sum(run["wall_seconds"].values())
    spent = f" and {dollars(run['spent_usd'])}" if run.get("spent_usd") else ""
    always = ("steps", "data_wait", "save", "evaluation")
    shown = [part for part in PARTS if part in always or parts[part] >= wall / 1000]
    shares = ", ".join(f"{PARTS[part]} {parts[part] / wall:.1%}" for part in shown)
    sentence = f"In all it took {duration(wall / 60)}{spent}: {shares}."
    if interval := run["suggested_checkpoint_seconds"]:
        sentence += (
            f" With {plural(run['failures'], 'failure')} in that time, "
            f"checkpoint.seconds={significant(interval).replace(',', '')} would lose least."
        )
    return sentence
