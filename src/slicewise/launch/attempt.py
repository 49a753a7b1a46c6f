"""One start of a job's hosts, watched until they end or one of them fails."""

import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from slicewise.processes import POLL_SECONDS, STOP_SIGNALS, Child, Message
from slicewise.spec.errors import HostLost, Hung

_FROZEN_SECONDS = 5
_EXPLAIN_SECONDS = 10  # for the cause to show, once a host has lost touch with another
# These are also what another host's failure looks like, so any other cause ranks before them.
_EFFECTS = (Hung.cause, "crashed", HostLost.cause)
_RANKS = {"killed": -1, "frozen": -1} | {cause: rank for rank, cause in enumerate(_EFFECTS, 1)}


class Failure(NamedTuple):
    cause: str  # killed, frozen, or one that the host names itself
    host: int
    message: str
    step: int | None = None
    seconds: float = 0  # for which it went unnoticed


class Host(Child):
    """One `slicewise train` of a job."""

    def __init__(
        self, number: int, arguments: Sequence[str], cores: Sequence[int], out: int | None
    ) -> None:
        """Only host 0 writes to `out` and to standard error."""
        self.number = number
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        stdout, stderr = (self._log, self._log) if number else (out, None)
        arguments = [f"--host-id={number}", *arguments]
        super().__init__("train", arguments, stdout=stdout, stderr=stderr, cores=cores)

    def close(self) -> None:
        super().close()
        self._log.close()

    @property
    def stopped_by(self) -> int | None:
        code = self.exit_code
        return next((number for number in STOP_SIGNALS if code in (-number, 128 + number)), None)

    @property
    def failure(self) -> Failure | None:
        code, report, name = self.exit_code, self.report, f"host {self.number}"
        if self.silent_seconds > _FROZEN_SECONDS:
            message = f"{name} gave no sign of life for {_FROZEN_SECONDS} seconds"
            return Failure("frozen", self.number, message, seconds=self.silent_seconds)
        if not code or self.stopped_by:
            return None
        if "error" in report:
            host = self.number if report.get("blamed") is None else report["blamed"]
            return Failure(report["cause"], host, report["error"], report.get("step"))
        message = f"{name} {self.describe_exit()}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        if output := self._log.read().decode(errors="replace").strip():
            message += f", after writing:\n{output}"
        # JAX aborts a host whose coordinator has gone, so that may be an effect and no cause.
        killed = code < 0 and code != -signal.SIGABRT
        return Failure("killed" if killed else "crashed", self.number, message)


def attempt(
    arguments: Sequence[str],
    cores: Sequence[Sequence[int]],
    out: int | None,
    stop: Callable[[], int | None],
) -> tuple[Message, Failure | int | None]:
    """Run a host for each list of `cores`, pinned to them if there are any, and have the hosts
    save and exit once `stop` gives a signal. No host outlives this call.

    Returns host 0's report, and the failure or the signal that ended the job, if one did.
    """
    arguments = [f"--coordinator=127.0.0.1:{_free_port()}", f"--hosts={len(cores)}", *arguments]
    with ExitStack() as stack:
        hosts = [
            stack.enter_context(closing(Host(number, arguments, own, out)))
            for number, own in enumerate(cores)
        ]
        ending = _watch(hosts, stop)
        return hosts[0].report, ending


def _watch(hosts: list[Host], stop: Callable[[], int | None]) -> Failure | int | None:
    asked, unexplained_seconds = None, 0.0
    while True:
        time.sleep(POLL_SECONDS)
        ended = None not in [host.poll() for host in hosts]
        if not asked and (asked := stop()):
            for host in hosts:
                host.ask_to_stop(asked)
        # A host that a signal ended with no result did not save, and the others can't without it.
        for host in hosts:
            if host.stopped_by and (ended or "result" not in host.report):
                return host.stopped_by
        if failures := [failure for host in hosts if (failure := host.failure)]:
            unexplained_seconds += POLL_SECONDS
            first = min(failures, key=lambda failure: _RANKS.get(failure.cause, 0))
            if ended or first.cause not in _EFFECTS or unexplained_seconds > _EXPLAIN_SECONDS:
                return first
        elif ended:
            return None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
