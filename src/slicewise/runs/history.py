"""A run's past, read from its metrics and events. The run may still be going on."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slicewise.files.paths import AnyPath
from slicewise.runs.folder import RunFolder

Event = dict[str, Any]

_LARGEST = 1e18  # no count or time is beyond this, unless its line is damaged


class Evaluated(NamedTuple):
    step: int
    tokens: int
    seconds: float  # on the training clock
    loss: float


@dataclass
class History:
    """The training clock is the sum of `step_seconds`: kept steps, and what came between them."""

    steps: np.ndarray
    tokens: np.ndarray
    step_seconds: np.ndarray
    losses: np.ndarray
    eval_losses: np.ndarray  # NaN where there was no evaluation
    events: list[Event] = field(default_factory=list)
    skipped_lines: int = 0
    eval_rows: dict[int, dict[str, Any]] = field(default_factory=dict)  # whole, by step

    @property
    def clock(self) -> np.ndarray:
        return np.cumsum(self.step_seconds)

    @property
    def evaluations(self) -> list[Evaluated]:
        columns = (self.steps, self.tokens, self.clock, self.eval_losses)
        rows = np.stack(columns, axis=1)[np.isfinite(self.eval_losses)].tolist()
        return [Evaluated(int(step), int(tokens), *rest) for step, tokens, *rest in rows]

    def reached(self, target: float | None) -> Evaluated | None:
        return next((one for one in self.evaluations if target and one.loss <= target), None)

    def median_step_seconds(self, last: int) -> float:
        return float(np.median(self.step_seconds[self.steps <= last]))

    @property
    def attempts(self) -> list[list[Event]]:
        return attempts(self.events)


def attempts(events: list[Event]) -> list[list[Event]]:
    """The events of each start of the job."""
    found: list[list[Event]] = []
    for event in events:
        if event["event"] == "start" and not event.get("host"):
            found.append([])
        if found:
            found[-1].append(event)
    return found


def read_history(folder: RunFolder) -> History:
    rows, eval_rows, events, skipped = {}, {}, [], 0
    for line in _whole_lines(folder.logs("metrics.jsonl")):
        try:
            row = json.loads(line)
            counts = [float(row[key]) for key in ("step", "tokens", "step_seconds")]
            if not all(1 / _LARGEST < count < _LARGEST for count in counts):
                raise ValueError(line)
            losses = [row.get(key) for key in ("loss", "eval_loss")]
            rows[counts[0]] = (*counts, *(math.nan if x is None else float(x) for x in losses))
            if losses[1] is not None:
                eval_rows[int(counts[0])] = row
        except (ValueError, KeyError, TypeError, OverflowError):
            skipped += 1
    for line in _whole_lines(folder.logs("events.jsonl")):
        try:
            event = json.loads(line)
            numbers = {key: float(event.get(key, 0)) for key in ("step", "seconds", "data_seconds")}
            numbers["time"] = float(event["time"])
            if not all(0 <= number < _LARGEST for number in numbers.values()):
                raise ValueError(line)
            events.append(event | numbers | {"event": event["event"]})
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            skipped += 1
    steps, tokens, seconds, loss, eval_loss = np.array(sorted(rows.values())).reshape(-1, 5).T
    return History(steps, tokens, seconds, loss, eval_loss, events, skipped, eval_rows)


def _whole_lines(paths: list[AnyPath]) -> Iterator[bytes]:
    """The last line of a live run may be half written, and is not yet a row."""
    for path in paths:
        with path.open("rb") as file:
            yield from (line for line in file if line.strip() and line.endswith((b"\n", b"}")))
