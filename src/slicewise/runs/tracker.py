"""A run's metrics to Weights & Biases, from a process whose crash or hang the run outlives."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from slicewise.spec.errors import import_extra

if TYPE_CHECKING:
    from slicewise.runs.folder import RunFolder

_FINISH_SECONDS = 60  # for which a run's end waits for the last rows to be sent
_FAILED_SECONDS = 15  # the same after a failure or a signal, when a restart is waiting
_PREEMPTED = 128  # plus the signal, as in the command's exit code


def import_wandb() -> Any:
    return import_extra("wandb", "wandb", "run.wandb")


class Tracker:
    """The run's side. The child gets lines of JSON: the settings, each row, and the exit code."""

    def __init__(self) -> None:
        self._lines: SimpleQueue[Any] | None = None

    def log(self, row: dict[str, Any]) -> None:
        """Never waits."""
        if self._lines:
            self._lines.put({key: value for key, value in row.items() if value is not None})

    @contextmanager
    def sending(self, folder: "RunFolder", stopped_by: Callable[[], int | None]) -> Iterator[None]:
        """W&B shows how this block ends: with an error, stopped by a signal, or finished."""
        if not (folder.leads and (child := self._start(folder))):
            yield
            return
        code = 1
        try:
            yield
            code = _PREEMPTED + number if (number := stopped_by()) else 0
        finally:
            self._finish(child, code)

    def _start(self, folder: "RunFolder") -> "subprocess.Popen[bytes] | None":
        """A run keeps its id, and so its page, over resumes. W&B's own variables set all else."""
        if not (config := folder.config()).run.wandb:
            return None
        entity, _, project = config.run.wandb.rpartition("/")
        settings = {
            "entity": entity or None,
            "project": project,
            "id": folder.info()["id"],
            "name": os.getenv("WANDB_NAME") or folder.path.name,
            "dir": os.getenv("WANDB_DIR") or str(folder.metrics.parent),
            "config": config.model_dump(mode="json"),
        }
        command = [sys.executable, "-P", "-m", "slicewise.runs.tracker"]
        try:  # standard output may be for JSON alone, and Ctrl-C is for the run
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=2, bufsize=0, start_new_session=True
            )
        except OSError as error:
            _warn(f"could not be started ({error})")
            return None
        self._lines = SimpleQueue()
        self._lines.put(settings)
        threading.Thread(target=_pass_on, args=[self._lines, child.stdin], daemon=True).start()
        return child

    def _finish(self, child: "subprocess.Popen[bytes]", code: int) -> None:
        assert self._lines
        self._lines.put(code)
        self._lines, seconds = None, _FAILED_SECONDS if code else _FINISH_SECONDS
        try:
            if child.wait(seconds) < 0:
                _warn("was ended by a signal")
        except subprocess.TimeoutExpired:
            _warn(f"has not finished after {seconds} s; `wandb sync` sends what it had logged")
        finally:
            child.kill()
            child.wait()


def _pass_on(lines: SimpleQueue[Any], pipe: Any) -> None:
    """Up to the exit code. Once the child has gone, they are dropped."""
    line = None
    with pipe:
        while not isinstance(line, int):
            line = lines.get()
            unsent = json.dumps(line).encode() + b"\n"
            with suppress(OSError):
                while unsent:
                    unsent = unsent[pipe.write(unsent) :]


def _warn(what: str) -> None:
    with suppress(OSError):
        print(f"run.wandb: W&B {what}. metrics.jsonl has every step", file=sys.stderr)


def _serve() -> None:
    """The child's side. If the lines end with no exit code, the run was killed or has hung."""
    run, code = _opened(json.loads(sys.stdin.readline())), 1
    # W&B's own count can't go back, as ours does after a failure.
    run.define_metric("*", step_metric="step")
    for line in sys.stdin:
        if not line.endswith("\n"):
            break
        if isinstance(row := json.loads(line), int):
            code = row
        else:
            run.log(row)
    signal.alarm(2 * _FINISH_SECONDS)  # there may be no parent left to end this
    if code > _PREEMPTED:
        run.mark_preempting()
    run.finish(exit_code=code)


def _opened(settings: dict[str, Any]) -> Any:
    wandb, quiet = import_wandb(), {"console": "off", "quiet": True}
    try:
        return wandb.init(**settings, resume="allow", settings=quiet)
    except wandb.Error as error:
        _warn(
            f"can't be reached or needs `wandb login` ({str(error)[:200]}). The run is logged "
            f"under {settings['dir']}/wandb, for `wandb sync`"
        )
        wandb.teardown()  # or its service keeps the id as one in use
        return wandb.init(**settings, mode="offline", settings=quiet)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler may send it to all of a job
    try:
        _serve()
    except Exception as failure:
        _warn(f"has failed ({str(failure) or type(failure).__name__}), and gets no more rows")
        os._exit(1)  # its exit handlers would wait for the service that has gone
