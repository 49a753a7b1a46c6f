"""A thread that turns a hang into an exit, so that whatever started the job can start it again."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from slicewise.processes import Parent
from slicewise.spec.errors import Hung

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
                os.write(2, (stacks + f"Error: {error}\n" * (not self._parent.supervised)).encode())
            self._record(error, seconds=self._limit, stacks=stacks)

        self._parent.send(cause=error.cause, error=str(error))
        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        reporter.join(_RECORD_SECONDS)
        os._exit(error.code)
