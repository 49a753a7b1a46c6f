"""The process that trains a sweep's trials: one that is named, or each that the sweep sends."""

import math
import os
import sys
import time
import traceback

import jax

from slicewise.intake.request import resolve_run
from slicewise.processes import Parent, StopRequest
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import History, read_history
from slicewise.runs.plugins import code_digest
from slicewise.runs.trials import Outcome, Trial, read_trials
from slicewise.spec.errors import Diverged, InputError, RunError
from slicewise.training.run import train

_MARGIN = 1.02  # for the noise in a loss that has stopped falling


class EarlyStopping(StopRequest):
    """Checks at each tenth of a run from the third on, and stops it if a trial on the same batches
    had a lower training loss in half the steps. One that starts slowly is seldom so far back."""

    def __init__(self, trial: Trial, others: list[Trial], parent: Parent | None = None) -> None:
        super().__init__(parent)
        self.trial, self.reason = trial, ""
        self._others = [one for one in others if _loss_setting(one) == _loss_setting(trial)]
        tenths = range(3, 10) if self._others else ()
        self._checks = {trial.config.steps * tenth // 10 for tenth in tenths}

    def due(self, step: int) -> bool:
        if step in self._checks and jax.process_index() == 0:
            self.reason = self.reason or self._behind(step)
        return super().due(step) or bool(self.reason)

    def _behind(self, step: int) -> str:
        loss = _recent_loss(read_history(self.trial.folder), step - 2)  # later rows are to come
        for other in self._others:
            if loss > _MARGIN * _recent_loss(read_history(other.folder), step // 2):
                return f"at step {step:,} it was behind where {other.label} was at {step // 2:,}"
        return ""


def _loss_setting(trial: Trial) -> object:
    """Training losses compare only where these are equal. A shorter run's rate has decayed sooner,
    which lowers its loss for a while."""
    config = trial.config
    return config.data, config.phases, config.objective, config.steps


def _recent_loss(history: History, step: int) -> float:
    losses = history.losses[(history.steps > 0.8 * step) & (history.steps <= step)]
    return float(losses.mean()) if step in history.steps else math.nan


def run_trial(
    trial: Trial, others: list[Trial], devices: int | None, parent: Parent | None = None
) -> Outcome:
    stop = EarlyStopping(trial, [one for one in others if one.folder is not trial.folder], parent)
    if failure := _failure_of_parent(trial):
        return failure
    try:
        request = resolve_run(trial.config.model_dump())
        if trial.code not in (None, code_digest(request.config)):
            raise InputError("its plugins have changed since the sweep began; give the sweep again")
        result = train(request, devices, Terminal(), time.time(), stop, parent=parent)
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


def _failure_of_parent(trial: Trial) -> Outcome | None:
    """A rung of a ladder would have taken the same steps, and met the same end."""
    if not trial.fork or trial.folder.has_steps:
        return None
    name, step = trial.fork
    parent = trial._replace(folder=RunFolder(trial.folder.path.parent / name))
    if step in parent.folder.saved.steps():
        return None
    status = "diverged" if parent.outcome().status == "diverged" else "crashed"
    return Outcome(status, f"it goes on from step {step:,} of {name}, which did not get there")


def work(
    folder: str,
    only: str | None,
    parent: Parent,
    *,
    devices: int | None,
    executable: str | None,
    stop_early: bool,
) -> None:
    """Train the trial named `only`, or else each that the parent names, until it ends."""
    trials = {trial.folder.path.name: trial for trial in read_trials(RunFolder(folder))}
    others = [*trials.values()] if stop_early else []
    while True:
        name = only or parent.receive()["trial"]
        if name not in trials:
            raise InputError(f"{name} is no longer a trial of {folder}; give the sweep again")
        trial = trials[name]
        trial = trial._replace(config=trial.config.replace("compute", executable=executable))
        if not only:
            _redirect_output(trial)
        outcome = run_trial(trial, others, devices, parent)
        if jax.process_index() == 0:
            trial.end(outcome)
        if only:
            return
        parent.on_stop = None  # until the next trial has something to save
        parent.send(ended=name)


def _redirect_output(trial: Trial) -> None:
    """By descriptor, since XLA writes there too."""
    with (trial.folder.path / "log.txt").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
