"""The process that trains a sweep's trials: one that is named, or each that its input names."""

import argparse
import io
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import jax

from slicewise.families.request import resolve_run
from slicewise.health.signals import StopRequest
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import History, read_history
from slicewise.runs.trials import Outcome, Trial, read_trials
from slicewise.spec.errors import Diverged, InputError, Interrupted, RunError
from slicewise.training.run import train

_MARGIN = 1.02  # for the noise in a loss that has stopped falling


class StopIfLosing(StopRequest):
    """At each tenth of a run from the third on, it loses if a trial on the same batches had a
    lower training loss in half the steps. One that only starts slowly is seldom so far back."""

    def __init__(self, trial: Trial, rivals: list[Trial]) -> None:
        super().__init__()
        self.trial, self.reason = trial, ""
        # A shorter run's rate has decayed sooner, which lowers its loss for a while.
        ours = trial.config.data, trial.config.steps
        self._rivals = [one for one in rivals if (one.config.data, one.config.steps) == ours]
        tenths = range(3, 10) if self._rivals else ()
        self._checks = {trial.config.steps * tenth // 10 for tenth in tenths}

    def due(self, step: int) -> bool:
        if step in self._checks and jax.process_index() == 0:
            self.reason = self.reason or self._behind(step)
        return super().due(step) or bool(self.reason)

    def _behind(self, step: int) -> str:
        loss = _recent_loss(read_history(self.trial.folder), step - 2)  # later rows are to come
        for rival in self._rivals:
            if loss > _MARGIN * _recent_loss(read_history(rival.folder), step // 2):
                return f"at step {step:,} it was behind where {rival.label} was at {step // 2:,}"
        return ""


def _recent_loss(history: History, step: int) -> float:
    losses = history.losses[(history.steps > 0.8 * step) & (history.steps <= step)]
    return float(losses.mean()) if step in history.steps else math.nan


def run_trial(trial: Trial, rivals: list[Trial], devices: int | None) -> Outcome:
    stop = StopIfLosing(trial, [one for one in rivals if one.folder is not trial.folder])
    try:
        result = train(
            resolve_run(trial.config.model_dump()), devices, Terminal(), time.time(), stop
        )
    except Diverged as error:
        return Outcome("diverged", error.symptom)
    except (InputError, RunError) as error:
        return Outcome("crashed", str(error))
    except Exception as error:
        traceback.print_exc()
        return Outcome("crashed", f"{error!r}; its output has the traceback")
    if result["status"] == "interrupted":
        return Outcome("stopped", stop.reason) if stop.reason else Outcome()
    return Outcome(result["status"])


def _requests() -> Iterator[str]:
    """The input closes however the sweep ends, and this process ends with it, even in a trial."""
    names: queue.Queue[str] = queue.Queue()

    def listen() -> None:
        for line in io.FileIO(0):  # unbuffered: a buffer's lock, held here, would abort the exit
            names.put(line.decode().strip())
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return iter(names.get, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=RunFolder)
    parser.add_argument("--trial")
    parser.add_argument("--devices", type=int)
    parser.add_argument("--executable")
    parser.add_argument("--stop-early", action="store_true")
    options, replies = parser.parse_args(), os.dup(1)
    trials = {trial.folder.path.name: trial for trial in read_trials(options.sweep)}
    for name in [options.trial] if options.trial else _requests():
        trial = trials.get(name) or sys.exit(f"{name} is no longer a trial of this sweep")
        trial = trial._replace(
            config=trial.config.replace("compute", executable=options.executable)
        )
        if not options.trial:
            with (trial.folder.path / "log.txt").open("a") as log:
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
                    os.dup2(log.fileno(), stream.fileno())
        try:
            outcome = run_trial(trial, [*trials.values()] * options.stop_early, options.devices)
        except Interrupted as stop:
            sys.exit(128 + stop.signal)
        if jax.process_index() == 0:
            trial.end(outcome)
        os.write(replies, b"\n")


if __name__ == "__main__":
    main()
