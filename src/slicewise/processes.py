"""Child processes and their parent: starting, heartbeats, messages and requests to stop.

A child is a `slicewise` command with `--supervised`, whose standard input is a socket. Each line on
it, in either direction, is a message: a JSON object. The child's heartbeat is an empty one, and
the parent asks for a stop with `{"stop": SIGNAL}`. The socket closes however the parent ends, and
the child then ends too.
"""

import json
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, Self

from slicewise.spec.plugins import plugin_options

Message = dict[str, Any]
Stream = IO[bytes] | int | None  # as `subprocess` takes it

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5
_SLICEWISE = (sys.executable, "-m", "slicewise")


def command_line(command: str, *arguments: str) -> list[str]:
    """The argv of every process that runs Slicewise for this one, here or in a job script."""
    return [*_SLICEWISE, command, *plugin_options(), *arguments]


class _Channel:
    """One end of the socket."""

    def __init__(self, end: socket.socket) -> None:
        self._end, self._unread, self._sending = end, b"", threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # that the other side has gone shows elsewhere
            self._end.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """All that has come, with no waiting."""
        with suppress(BlockingIOError):
            while data := self._end.recv(2**16, socket.MSG_DONTWAIT):
                self._unread += data
            raise EOFError
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]


class Child:
    """The parent's side. `poll` it every POLL_SECONDS, and `close` it."""

    def __init__(
        self,
        command: str,
        arguments: Sequence[str],
        *,
        stdout: Stream = None,
        stderr: Stream = None,
        environment: Mapping[str, str] | None = None,
        cores: Sequence[int] = (),
    ) -> None:
        """`environment` is added to this process's. With `cores`, the child is pinned to them."""
        self.report: Message = {}  # its messages so far, merged
        self.silent_seconds = self._cpu_seconds = 0.0
        with ExitStack() as stack:
            # Both ends stay open here, so the channel of a child that has died is only silent.
            ours, theirs = map(stack.enter_context, socket.socketpair())
            self._channel = _Channel(ours)
            # In a session of its own, it gets Ctrl-C once, from here, and not also directly.
            self._process = subprocess.Popen(
                command_line(command, "--supervised", *arguments),
                stdin=theirs.fileno(),
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            if cores and hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(self._process.pid, cores)
            self._cleanup = stack.pop_all()

    def send(self, **message: Any) -> None:
        self._channel.send(message)

    def ask_to_stop(self, number: int) -> None:
        """As that signal would, but it never counts as a second one."""
        self.send(stop=number)

    def poll(self) -> int | None:
        """Read its messages, and return its exit code if it has ended."""
        code = self._process.poll()  # first, so that all it sent before is read below
        messages = self._channel.receive()
        for message in messages:
            self.report |= message
        # Time is counted in polls, so a machine that slept or was starved has no silent children.
        self.silent_seconds += POLL_SECONDS
        # A long call that holds Python's lock stops the heartbeat, but not the processor's clock.
        if code is not None or self._has_computed() or messages:
            self.silent_seconds = 0
        return code

    @property
    def exit_code(self) -> int | None:
        """As of the last poll."""
        return self._process.returncode

    def describe_exit(self) -> str:
        code = self._process.returncode
        if code >= 0:
            return f"exited with code {code}"
        names = {one.value: one.name for one in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def close(self) -> None:
        """Kill it, if it still runs."""
        self._cleanup.close()

    def _has_computed(self) -> bool:
        import psutil  # here, since every command imports this module

        before = self._cpu_seconds
        with suppress(psutil.Error):
            self._cpu_seconds = sum(psutil.Process(self._process.pid).cpu_times())
        return self._cpu_seconds != before


class Parent:
    """The child's side. Unless the process is `supervised`, it has no parent to send to."""

    def __init__(self, supervised: bool = False) -> None:
        self.supervised = supervised
        self.on_stop: Callable[[int], None] | None = None  # while there is something to save
        self._inbox: queue.Queue[Message] = queue.Queue()
        if supervised:
            self._channel = _Channel(socket.socket(fileno=os.dup(0)))
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            threading.Thread(target=self._beat, daemon=True, name="heartbeat").start()

    def send(self, **message: Any) -> None:
        if self.supervised:
            self._channel.send(message)

    def receive(self) -> Message:
        """Wait for the next message that is not a request to stop."""
        return self._inbox.get()

    def _beat(self) -> None:
        while True:
            self.send()
            select.select([0], [], [], _HEARTBEAT_SECONDS)
            try:
                messages = self._channel.receive()
            except (OSError, EOFError):
                os._exit(1)
            for message in messages:
                if "stop" not in message:
                    self._inbox.put(message)
                elif on_stop := self.on_stop:
                    on_stop(message["stop"])
                else:
                    os._exit(128 + message["stop"])


class StopRequest:
    """Ctrl-C, SIGTERM and a hangup, put off until the run has saved.

    While this is entered, a first signal only asks for a stop, and a second ends the process at
    once. A hangup is never the second, since a dropped connection sends several. The handlers are
    put back on leaving. The parent's requests still come here after that, since the last save is
    then being written.
    """

    def __init__(self, parent: Parent | None = None) -> None:
        self.signal: int | None = None
        self._parent, self._undo = parent, ExitStack()

    def __enter__(self) -> Self:
        if self._parent:
            self._parent.on_stop = self.ask
        if threading.current_thread() is threading.main_thread():
            self._undo.enter_context(_exiting_after(1))
            for number in _heeded(STOP_SIGNALS):
                before = signal.signal(number, self._on_signal)
                self._undo.callback(signal.signal, number, before or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def due(self, step: int) -> bool:
        """Whether this host wants to stop. Every host asks after every step."""
        return self.signal is not None

    def ask(self, number: int) -> None:
        self.signal = self.signal or number

    def _on_signal(self, number: int, _: object) -> None:
        self.ask(number)
        if number != signal.SIGHUP and os.getpid() != 1:  # where the default is to drop it
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, signal.SIG_DFL)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Linux ends any process at a SIGTERM or a hangup that it has no handler for, except the first
    of a container. This makes that one end too, unless a `StopRequest` puts it off."""
    with ExitStack() as stack:
        if os.getpid() == 1:
            numbers = _heeded([signal.SIGTERM, signal.SIGHUP])
            for number in numbers:
                signal.signal(number, lambda number, _: os._exit(128 + number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
            stack.enter_context(_exiting_after(0, numbers))
        yield


def _heeded(numbers: Sequence[int]) -> list[int]:
    """Under `nohup`, a hangup stays ignored."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in numbers if not (nohup and number == signal.SIGHUP)]


@contextmanager
def _exiting_after(
    spared: int, numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM)
) -> Iterator[None]:
    """From a thread: Python runs no handler while the main one waits for a step or another host."""

    def watch() -> None:
        count = 0
        with arrivals:
            while byte := arrivals.recv(1):
                count += byte[0] in numbers
                if count > spared:
                    os._exit(128 + byte[0])

    arrivals, wakeup = socket.socketpair()
    with wakeup:
        wakeup.setblocking(False)
        before = signal.set_wakeup_fd(wakeup.fileno())
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
