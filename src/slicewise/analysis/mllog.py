"""One MLPerf log, read as a stream."""

import gzip
import json
import statistics
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from slicewise.analysis.benchmarks import PADDED
from slicewise.analysis.numbers import positive
from slicewise.analysis.unknown import Maybe, Unknown
from slicewise.runs.mllog import MARK

_LONGEST_LINE = 2**22
_COUNTERS = ("tokens_count", "samples_count", "epoch_num")  # the first that is there is used
_FACTS = {
    *("submission_benchmark", "submission_org", "submission_division", "global_batch_size"),
    *("max_sequence_length", "sequence_length", "lowest_numerical_precision_in_linear"),
    *("number_of_nodes", "accelerators_per_node"),
    # What Slicewise adds to its own logs.
    *("accelerator_model_name", "slices", "flops_per_token", "target_loss", "median_step_seconds"),
}
_DECODER = json.JSONDecoder(strict=False)


class Evaluation(NamedTuple):
    progress: float
    seconds: float  # from `run_start`
    value: float | None


@dataclass
class Log:
    start: float | None = None
    stop: float | None = None
    status: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    # By counter and then by count: the time and the value. Ranks repeat them, in any order.
    counted: dict[str, dict[float, tuple[float, Any]]] = field(default_factory=dict)
    events: int = 0
    corrupt: int = 0

    @property
    def seconds(self) -> float | None:
        """None for a failed run."""
        if self.start is None or self.stop is None or self.stop <= self.start:
            return None
        return self.stop - self.start if self.status == "success" else None

    def evaluations(self, benchmark: str) -> tuple[str, list[Evaluation]]:
        """The unit of progress, which is tokens wherever they can be counted, and the curve."""
        counter = next((name for name in _COUNTERS if name in self.counted), None)
        if counter is None or self.start is None:
            return "tokens", []
        points = self.counted[counter]
        length = positive(self.facts.get("max_sequence_length", self.facts.get("sequence_length")))
        batch = positive(self.facts.get("global_batch_size"))
        unit, scale = "samples" if counter == "samples_count" else "epochs", 1.0
        if counter == "tokens_count" or (benchmark, counter) == ("gpt3", "epoch_num"):
            unit = "tokens"
        elif length and benchmark not in PADDED:
            # Whatever the counter's name, some submitters count tokens, in whole steps of them.
            in_tokens = batch and all(count % (batch * length) == 0 for count in points)
            unit, scale = "tokens", 1.0 if in_tokens else length
        return unit, [
            Evaluation(count * scale, time - self.start, positive(value))
            for count, (time, value) in sorted(points.items())
            if time >= self.start
        ]

    def _add(self, event: dict[str, Any]) -> None:
        key, time, about = event["key"], event["time_ms"], event.get("metadata") or {}
        if time != 0 and not positive(time):
            raise ValueError(time)
        time = float(time) / 1000
        # As mlperf-logging does: the first stop, and the last start before it.
        if key == "run_start" and None in (self.start, self.stop):
            if self.start is not None and any(self.counted.values()):
                self.counted.clear()  # those were of an attempt that was given up
            self.start = time
        elif key == "run_stop" and self.stop is None:
            self.stop, self.status = time, str(about.get("status", "success")).lower()
        elif key == "eval_accuracy":
            for counter in _COUNTERS:
                if count := positive(about.get(counter)):
                    points = self.counted.setdefault(counter, {})
                    if count not in points or time < points[count][0]:
                        points[count] = (time, event.get("value"))
        elif key in _FACTS and isinstance(event.get("value"), str | int | float):
            self.facts.setdefault(key, event["value"])


def read_log(path: Path) -> Log:
    log = Log()
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", errors="replace") as file:
        for line in iter(partial(file.readline, _LONGEST_LINE), ""):
            if MARK not in line:
                continue
            # Ranks write into each other's lines, so an event may have text on either side.
            for text in line.split(MARK)[1:]:
                try:
                    log._add(_DECODER.raw_decode(text.lstrip())[0])
                    log.events += 1
                except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    log.corrupt += 1
    return log


def steady_rate(evaluations: list[Evaluation]) -> Maybe[float]:
    """The median rate between evaluations, which leaves out the slow first stretch."""
    rates = [
        (after.progress - before.progress) / (after.seconds - before.seconds)
        for before, after in pairwise(evaluations)
        if after.seconds > before.seconds
    ]
    return statistics.median(rates) if rates else Unknown("a steady rate needs two evaluations")
