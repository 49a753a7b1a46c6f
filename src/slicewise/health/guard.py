"""What a run does about losses and gradients that are not finite, or far out of line."""

import math
from collections import deque

import numpy as np

from slicewise.health.trend import Trend
from slicewise.parallel.hosts import gather
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.metrics import Row, recent_rows
from slicewise.spec.config import Config
from slicewise.spec.errors import Diverged
from slicewise.storage.checkpoints import Checkpoints

_WINDOW = 128  # steps that a spike is measured against
_FEWEST = 16
_KEYS = ("loss", "grad_norm")


class Spike(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


class Guard:
    """The step itself leaves the state as it was. This sets its limits, and counts."""

    def __init__(
        self, config: Config, folder: RunFolder, checkpoints: Checkpoints, terminal: Terminal
    ) -> None:
        self.bad_steps = 0  # in a row, up to now
        self._faults, self._checkpoints, self._terminal = config.faults, checkpoints, terminal
        # From the log, so that a resume skips the same steps.
        rows = recent_rows(folder.metrics, checkpoints.latest) if folder.leads else []
        self._history = deque(gather(_finite(rows))[0], maxlen=_WINDOW + 1)
        losses = (loss for _, loss, _ in self._history)
        chance = math.inf if config.data.is_synthetic else math.log(config.model.vocab_size)
        self.trend = Trend(config.faults.blow_up, chance, checkpoints.info(), losses)
        checkpoints.good = self.trend.good

    def limits(self, step: int) -> list[float]:
        """For the loss and the gradient's norm. The step before is still running, as a rule."""
        if self._faults.spikes == "ignore" or len(self._history) <= _FEWEST:
            return [math.inf] * len(_KEYS)
        # Skipped spikes are in the window, so that a lasting change soon counts as usual.
        values = np.array([figures for at, *figures in self._history if at < step - 1][-_WINDOW:])
        return (values.mean(0) + self._faults.spike_sigmas * values.std(0)).tolist()

    def see(self, row: Row) -> None:
        step, bad = row["step"], [key for key in _KEYS if not math.isfinite(row[key])]
        self.bad_steps = self.bad_steps + 1 if bad else 0
        self._history.extend(_finite([row]))
        if not bad:
            self.trend.see(step, row["loss"])
            self._checkpoints.good = self.trend.good
        if self.bad_steps >= self._faults.bad_steps:
            first = step - self.bad_steps + 1
            steps = f"step {step}" if first == step else f"steps {first} to {step}"
            raise Diverged(f"{bad[0]} is {row[bad[0]]} at {steps}")
        if not math.isfinite(row.get("eval_loss", 0)):
            raise Diverged(f"eval_loss is {row['eval_loss']} at step {step}")
        if row["skipped"] and not bad and self._faults.spikes == "rollback":
            raise Spike(step)
        if row["skipped"]:
            figures = " and ".join(f"{key} {row[key]:.4g}" for key in _KEYS)
            self._terminal.say(f"Step {step:,} changed no weights, since it had {figures}")


def _finite(rows: list[Row]) -> list[list[float]]:
    figures = [[row[key] for key in ("step", *_KEYS)] for row in rows]
    return [one for one in figures if None not in one and np.isfinite(one).all()][-_WINDOW - 1 :]
