"""What a run spends its time on, as events."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import jax

from slicewise.parallel.hosts import gather
from slicewise.processes import Parent
from slicewise.runs.folder import RunFolder
from slicewise.spec.errors import RunError
from slicewise.training.watchdog import Watchdog


class Timeline:
    """The time between two timed events is that of steps. Each event also feeds the watchdog."""

    def __init__(self, folder: RunFolder, step: int, watchdog: Watchdog, parent: Parent) -> None:
        self.watchdog, watchdog.record = watchdog, self.failed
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
