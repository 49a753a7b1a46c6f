"""One start of a job's hosts, watched until they end or one of them fails."""

import json
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import psutil

from slicewise.health.pulse import SUPERVISED
from slicewise.health.signals import SIGNALS
from slicewise.spec.errors import HostLost, Hung

# Time is counted in polls, so a machine that slept or was starved has no frozen hosts.
_POLL_SECONDS = 0.05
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


class Host:
    def __init__(
        self, stack: ExitStack, command: Sequence[str], job: Mapping[str, str], out: int | None
    ) -> None:
        """Only host 0 writes to `out` and to standard error."""
        self.number = int(job["SLICEWISE_HOST_ID"])
        self.told: dict[str, Any] = {}
        self.silent_seconds, self._cpu_seconds, self._unread = 0.0, 0.0, b""
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._line, theirs = map(stack.enter_context, socket.socketpair())
        self._line.setblocking(False)
        # In a session of its own, a host hears of Ctrl-C once, from here, and not also directly.
        self.process = psutil.Popen(
            command,
            stdin=theirs,
            stdout=self._log if self.number else out,
            stderr=self._log if self.number else None,
            env={**os.environ, **job, SUPERVISED: "1"},
            start_new_session=True,
        )
        stack.callback(self._end)

    def poll(self) -> int | None:
        code: int | None = self.process.poll()  # first, so that all it said before is read below
        self.silent_seconds += _POLL_SECONDS
        with suppress(OSError):
            while heard := self._line.recv(2**16):
                *lines, self._unread = (self._unread + heard).split(b"\n")
                for line in lines:
                    self.told |= json.loads(line)
                self.silent_seconds = 0
        # A long call that holds Python's lock stops the pulse, but not the processor's clock.
        with suppress(psutil.Error):
            before, self._cpu_seconds = self._cpu_seconds, sum(self.process.cpu_times())
            self.silent_seconds *= before == self._cpu_seconds
        return code

    def ask_to_stop(self, number: int) -> None:
        with suppress(OSError):
            self._line.send(bytes([number]))

    @property
    def stopped_by(self) -> int | None:
        code = self.process.returncode
        return next((number for number in SIGNALS if code in (-number, 128 + number)), None)

    @property
    def failure(self) -> Failure | None:
        code, name = self.process.returncode, f"host {self.number}"
        if code is None and self.silent_seconds > _FROZEN_SECONDS:
            message = f"{name} gave no sign of life for {_FROZEN_SECONDS} seconds"
            return Failure("frozen", self.number, message, seconds=self.silent_seconds)
        if not code or self.stopped_by:
            return None
        if "error" in (told := self.told):
            host = self.number if told.get("blamed") is None else told["blamed"]
            return Failure(told["cause"], host, told["error"], told.get("step"))
        how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        if words := self._log.read().decode(errors="replace").strip():
            how += f", after writing:\n{words}"
        # JAX aborts a host whose coordinator has gone, so that may be an effect and no cause.
        killed = code < 0 and code != -signal.SIGABRT
        return Failure("killed" if killed else "crashed", self.number, f"{name} {how}")

    def _end(self) -> None:
        with suppress(psutil.Error):
            self.process.kill()
        self.process.wait()


def attempt(
    command: Sequence[str],
    cores: Sequence[Sequence[int]],
    out: int | None,
    stop: Callable[[], int | None],
) -> tuple[dict[str, Any], Failure | int | None]:
    """Run a host for each list of `cores`, pinned to them if there are any, and have the hosts
    save and exit once `stop` gives a signal. No host outlives this call.

    Returns what host 0 has told, and the failure or the signal that ended the job, if one did.
    """
    job = {"SLICEWISE_COORDINATOR": f"127.0.0.1:{_free_port()}", "SLICEWISE_HOSTS": str(len(cores))}
    with ExitStack() as stack:
        hosts = []
        for number, own in enumerate(cores):
            hosts.append(Host(stack, command, job | {"SLICEWISE_HOST_ID": str(number)}, out))
            if own:
                hosts[-1].process.cpu_affinity(own)
        return hosts[0].told, _watch(hosts, stop)


def _watch(hosts: list[Host], stop: Callable[[], int | None]) -> Failure | int | None:
    asked, unexplained_seconds = None, 0.0
    while True:
        time.sleep(_POLL_SECONDS)
        ended = None not in [host.poll() for host in hosts]
        if not asked and (asked := stop()):
            for host in hosts:
                host.ask_to_stop(asked)
        # A host that a signal ended with no result did not save, and the others can't without it.
        for host in hosts:
            if host.stopped_by and (ended or "result" not in host.told):
                return host.stopped_by
        if failures := [failure for host in hosts if (failure := host.failure)]:
            unexplained_seconds += _POLL_SECONDS
            first = min(failures, key=lambda failure: _RANKS.get(failure.cause, 0))
            if ended or first.cause not in _EFFECTS or unexplained_seconds > _EXPLAIN_SECONDS:
                return first
        elif ended:
            return None


def _signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
