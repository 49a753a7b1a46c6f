"""Start a command as several hosts of one job, and see that none outlives the others."""

import math
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from slicewise.spec.errors import RunError

_SUPERVISED = "SLICEWISE_SUPERVISED"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOPPED = (0, *(128 + number for number in _SIGNALS))
_BAD_INPUT = 2
_REPORT_SECONDS = 10  # for host 0 to say what went wrong, when all hosts met the same error


def supervise(command: Sequence[str], hosts: int) -> int:
    """Returns the job's exit code. Host 0 writes to this terminal; the others only if they fail."""
    job = {
        "SLICEWISE_COORDINATOR": f"127.0.0.1:{_free_port()}",
        "SLICEWISE_HOSTS": str(hosts),
        _SUPERVISED: "1",
    }
    processes: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(signal.SIGKILL if received else signal.SIGINT)
        received.append(number)

    with ExitStack() as stack:
        for number in _SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        logs = [None] + [stack.enter_context(tempfile.TemporaryFile()) for _ in range(1, hosts)]
        for host, log in enumerate(logs):
            # In a session of its own, a host gets Ctrl-C once, from here, and not also directly.
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | job | {"SLICEWISE_HOST_ID": str(host)},
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        failed = _wait(processes, logs)
        if received and (failed or processes[0].returncode):
            return 128 + received[0]
        if _BAD_INPUT in failed.values():
            return _BAD_INPUT  # the hosts exit together, after host 0 has said why
        for host, code in sorted(failed.items(), key=lambda failure: failure[1]):
            words = _last_words(logs[host])
            if code < 0 or words:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
                raise RunError(
                    f"host {host} {how}, so all were stopped; the same command resumes"
                    + f"\nIts last output:\n{words}" * bool(words)
                )
        return max(failed.values(), default=processes[0].returncode)


def end_with_supervisor() -> None:
    """In a host: exit when standard input closes, which it does however the supervisor ends."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_SUPERVISED, None):
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the first step, nothing needs saving
        threading.Thread(target=watch, daemon=True).start()


def _wait(
    processes: list[subprocess.Popen[bytes]], logs: Sequence[IO[bytes] | None]
) -> dict[int, int]:
    """Until all hosts have ended, or one has failed. Returns the failed ones' exit codes."""
    deadline = math.inf
    while True:
        codes = [process.poll() for process in processes]
        failed = {host: code for host, code in enumerate(codes) if code and code not in _STOPPED}
        if failed:
            deadline = min(deadline, time.monotonic() + _REPORT_SECONDS)
        explained = any(
            code < 0 or not host or _last_words(logs[host]) for host, code in failed.items()
        )
        if explained or None not in codes or time.monotonic() > deadline:
            return failed
        time.sleep(0.02)


def _last_words(log: IO[bytes] | None) -> str:
    if log is None:
        return ""
    log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
    return log.read().decode(errors="replace").strip()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
