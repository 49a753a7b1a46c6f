"""What a run spends its time on, as events, and a watchdog that turns a hang into an exit."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, Self

import jax

from slicewise.parallel.hosts import gather
from slicewise.processes import Parent
from slicewise.runs.folder import RunFolder
from slicewise.spec.errors import Hung, RunError

_HANG_SECONDS = 900


class Timeline:
    """The time between two timed events is that of steps. Each event also feeds the watchdog."""

    def __init__(
        self, folder: RunFolder, step: int, hang_seconds: float | None, parent: Parent
    ) -> None:
        if hang_seconds is None:  # one host has no peer to wait for, and may be a slow laptop
            hang_seconds = _HANG_SECONDS * (jax.process_count() > 1)
        self.watchdog = Watchdog(hang_seconds, self.failed, parent)
        self._parent = parent
        self.step = step  # the last one queued
        self.data_seconds = 0.0  # for which this host's devices had no batch, in all
        self._folder, self._began = folder, time.monotonic()
        self._since = self._began
        self._running: Any = None  # the results of the last step queued
        self._waited = 0.0  # by the job, and not yet recorded

    def record(self, event: str, host: int = 0, **details: Any) -> None:
        self._folder.record(event, host, step=self.step, **details)

    def start(self, phases: dict[str, float], **details: Any) -> None:
        """`phases` has the times at which the command began, and then each of its phases ended."""
        for host, pid in enumerate(gather(os.getpid())):
            self.record("start", host, time=min(phases.values()), pid=pid, **details)
        for (_, since), (phase, until) in pairwise(phases.items()):
            self.record(phase, time=until, seconds=until - since)
        if self._folder.leads:
            self._parent.send(dir=str(self._folder.path))

    def begin_steps(self) -> None:
        self._since = time.monotonic()

    def stepped(self, step: int, results: Any) -> None:
        self.step, self._running, now = step, results, time.monotonic()
        self.watchdog.feed(f"step {step - 1}")
        # A host that is killed leaves this much unrecorded: a hundredth of its life.
        if now - self._since > min(max((now - self._began) / 100, 1), 60):
            self._end_steps()

    @contextmanager
    def timed(self, event: str, **details: Any) -> Iterator[dict[str, Any]]:
        if self._running:
            jax.block_until_ready(self._running)
            self._end_steps()
        self.watchdog.feed(f"the {event} event at step {self.step} began")
        started, self._running = time.monotonic(), None
        yield details
        self._since = time.monotonic()
        self.watchdog.feed(f"the {event} event at step {self.step}")
        self.record(event, seconds=self._since - started, **details)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Nothing is lost while the devices still have a step to do."""
        jax.block_until_ready(self._running)
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        self.data_seconds += seconds
        self.add_wait(seconds)

    def add_wait(self, seconds: float) -> None:
        self._waited += seconds

    def failed(self, error: BaseException, **details: Any) -> None:
        self._parent.send(step=self.step)
        host = getattr(error, "host", None)
        details |= {"cause": getattr(error, "cause", RunError.cause), "error": str(error)}
        with suppress(OSError, RunError):
            self.record("failure", jax.process_index() if host is None else host, **details)

    def _end_steps(self) -> None:
        now = time.monotonic()
        seconds, self._since = now - self._since, now
        waited = min(self._waited, seconds)
        self._waited -= waited
        self.record("steps", seconds=seconds, data_seconds=waited)


_TICK_SECONDS = 0.1
_RECORD_SECONDS = 10  # the run folder's disk may be what hangs


class Watchdog:
    """Time is counted in ticks, so a run that was suspended has not hung. A limit of 0 is none."""

    def __init__(self, limit: float, record: Callable[..., None], parent: Parent) -> None:
        self._parent = parent
        self.stalled_seconds = 0.0  # in which this process could not run at all
        self._limit, self._record, self._over = limit, record, threading.Event()
        self.feed("the start")

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def feed(self, progress: str) -> None:
        self._progress, self._ticks = progress, 0

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._over.wait(_TICK_SECONDS):
            now = time.monotonic()
            self.stalled_seconds += max(now - before - 2 * _TICK_SECONDS, 0)
            before, self._ticks = now, self._ticks + 1
            if self._limit and self._ticks * _TICK_SECONDS > self._limit:
                self._exit()

    def _exit(self) -> None:
        error = Hung(
            f"the run made no progress for {self._limit:g} seconds after {self._progress}; "
            "if it is only slow, raise faults.hang_seconds"
        )
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = "".join(
            f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}\n"
            for ident, frame in sys._current_frames().items()
        )

        def report() -> None:
            with suppress(OSError):
                message = "" if self._parent.supervised else f"Error: {error}\n"
                os.write(2, (stacks + message).encode())
            self._record(error, seconds=self._limit, stacks=stacks)

        self._parent.send(cause=error.cause, error=str(error))
        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        reporter.join(_RECORD_SECONDS)
        os._exit(error.code)
