"""The record of each step that stands out, with the command that shows its rows."""

import math
import shlex
import statistics
from collections.abc import Sequence
from itertools import pairwise

from slicewise.runs.metrics import Row, finite
from slicewise.spec.plugins import plugin_options
from slicewise.training.context import Run

_FEWEST = 16  # steps that a level is the median of
# Over the level. A smooth curve has tiny deviations, and a rise of a few of those is no spike.
_LEAST_RISES = {"loss": 0.05, "grad_norm": 1.0}
# After a notice, spikes are only recorded: for some steps, and for longer if they are no higher.
_QUIET_STEPS, _QUIET_FOR_LOWER = 32, 1000


def stands_out(value: float, before: Sequence[float], sigmas: float, least_rise: float) -> bool:
    """The noise is measured by the median change from one step to the next, so neither a falling
    loss nor an earlier spike hides this one."""
    if len(before) < _FEWEST:
        return False
    level = statistics.median(before[-_FEWEST:])
    if value - level <= least_rise * abs(level):
        return False
    change = statistics.median(abs(new - old) for old, new in pairwise(before))
    return value - level > sigmas * change / 0.954  # which is the median change of a unit normal


def is_news(spike: Row, said: Row) -> bool:
    """Beside the last one that was said. Small batches of mixed text have many small spikes."""
    is_lower = all(spike[key] <= said[key] for key in _LEAST_RISES)
    return spike["step"] - said["step"] > (_QUIET_FOR_LOWER if is_lower else _QUIET_STEPS)


class SpikeLog:
    """Whatever `faults.spikes` does about them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._said: Row | None = None

    def see(self, row: Row, before: Sequence[Sequence[float]]) -> None:
        """`before` has the recent steps, each with its loss and its gradient's norm."""
        run, step, faults = self._run, row["step"], self._run.config.faults
        if not row["skipped"] and not any(
            stands_out(row[key], [one[column] for one in before], faults.spike_sigmas, rise)
            for column, (key, rise) in enumerate(_LEAST_RISES.items(), 1)
            if not (key == "loss" and run.program.objective.surrogate)
        ):
            return
        action = "skip" if row["skipped"] else "ignore"
        if row["skipped"] and math.isfinite(row["loss"] + row["grad_norm"]):
            action = faults.spikes
        options = ["--step", str(step), *plugin_options()]
        if faults.spikes == "rollback":  # after which the step may have other rows
            options += ["--example", str(run.data.first_example(step))]
        command, here = (
            shlex.join(["slicewise", "inspect", f"run.dir={folder}", *options])
            for folder in (run.folder.path, run.folder.name)
        )
        details = {key: row[key] for key in ("loss", "grad_norm", "source_loss") if key in row}
        run.folder.record("spike", step=step, **finite(details), action=action, command=command)
        if not self._said or is_news(row, self._said):
            self._said = row
            values = " and ".join(f"{key} {row[key]:.4g}" for key in _LEAST_RISES)
            text = f"Step {step:,} spiked, with {values}. See its rows:\n  {here}"
            run.terminal.say(text, "yellow")
