"""Worker processes that take a sweep's trials in turn. One that dies takes only its trial along."""

import os
import select
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from slicewise.analysis.sweep import read_result
from slicewise.health.signals import StopRequest
from slicewise.report.terminal import Terminal, amount
from slicewise.runs.metrics import recent_rows
from slicewise.runs.trials import Outcome, Trial
from slicewise.studies.devices import Share
from slicewise.studies.trials import flops_by

# The compiled step is the same whatever these are.
_AT_RUN_TIME: Any = {
    **dict.fromkeys(("run", "eval", "checkpoint"), True),
    "optim": {"lr", "warmup_steps", "schedule", "final_lr_fraction", "decay_fraction"},
}


class Worker:
    def __init__(self, command: Sequence[str], share: Share) -> None:
        self.command, self.share = command, share
        self.trial: Trial | None = None
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, trial: Trial) -> None:
        """A process serves many trials, since importing JAX takes longer than a small one."""
        if self.process is None:
            # In a session of its own, it gets Ctrl-C once, from the sweep, and not also directly.
            self.process = subprocess.Popen(
                self.command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | self.share.environment,
                start_new_session=True,
            )
            if self.share.cores and hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(self.process.pid, self.share.cores)
        self.trial = trial
        trial.end(Outcome())
        with suppress(BrokenPipeError):  # `finish` then finds the process gone
            self.process.stdin.write(f"{trial.folder.path.name}\n".encode())  # type: ignore[union-attr]

    def fileno(self) -> int:
        """Readable once the trial has ended, or the process has."""
        return self.process.stdout.fileno()  # type: ignore[union-attr]

    def interrupt(self) -> None:
        if self.process:
            self.process.terminate()

    def finish(self) -> Trial:
        trial, process, self.trial = self.trial, self.process, None
        assert trial and process
        if not os.read(self.fileno(), 1):
            code = process.wait()
            self.close()
            if trial.outcome().status == "waiting":
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
                trial.end(Outcome("crashed", f"its process {how}; see its log.txt"))
        return trial

    def close(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None


def run_trials(trials: list[Trial], workers: list[Worker], terminal: Terminal) -> int | None:
    """Returns the signal that cut them short, if one did. Running trials have saved by then."""
    waiting, compiled, done, ended = list(trials), set[str](), 0, 0
    programs = {one.label: one.config.model_dump_json(exclude=_AT_RUN_TIME) for one in trials}

    def running() -> dict[Worker, Trial]:
        return {worker: worker.trial for worker in workers if worker.trial}

    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        for worker in workers:
            stack.callback(worker.close)
        advance = stack.enter_context(terminal.progress("Sweeping", sum(map(flops_by, trials))))
        while (waiting or running()) and not stop.signal:
            for worker in (one for one in workers if not one.trial):
                # A trial whose step another is compiling waits, and then finds it in the cache.
                compiling = {programs[trial.label] for trial in running().values()} - compiled
                if ready := [one for one in waiting if programs[one.label] not in compiling]:
                    waiting.remove(ready[0])
                    worker.start(ready[0])
            held_back = waiting and len(running()) < len(workers)
            finished = select.select(running(), [], [], 0.05 if held_back else 1)[0]
            begun = [(trial, step) for trial in running().values() if (step := _last_step(trial))]
            compiled |= {programs[trial.label] for trial, _ in begun}
            if begun and not finished:
                advance(done + sum(flops_by(*one) for one in begun), f"{ended} of {len(trials)}")
            for trial in map(Worker.finish, finished):
                done, ended = done + flops_by(trial), ended + 1
                terminal.say(f"[{ended}/{len(trials)}] {trial.label}: {_ending(trial)}")
        for worker in running():
            worker.interrupt()
        for worker in running():
            os.read(worker.fileno(), 1)
    return stop.signal


def _ending(trial: Trial) -> str:
    result = read_result(trial)
    if result.tokens_to_target:
        return f"reached the target in {amount(result.tokens_to_target)} tokens"
    if result.eval_loss is not None:
        bits = result.last_evaluation.get("eval_bits_per_byte")
        per_byte = f", {bits:.4f} bits per byte" if bits else ""
        return f"evaluation loss {result.eval_loss:.4f}{per_byte}"
    return ": ".join(filter(None, result.outcome))


def _last_step(trial: Trial) -> int:
    rows = recent_rows(trial.folder.metrics, trial.config.steps)
    return rows[-1]["step"] if rows else 0
