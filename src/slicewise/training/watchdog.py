"""A watchdog that turns a hang into an exit, from joining the job to the last save."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import jax
import psutil

from slicewise.processes import Parent
from slicewise.spec.errors import Hung

_TICK_SECONDS = 0.1
_RECORD_SECONDS = 10  # the run folder's disk may be what hangs
_LOOK_SECONDS = 5  # at most, between two looks at whether the set-up is at work
# Far above what an idle process's own threads use: the share of a core, and bytes in a second.
_BUSY_CORE, _BUSY_BYTES = 0.05, 2**14
_WORKING = "slicewise/working"  # in the coordinator's store; it changes while any host works


class Watchdog:
    """Time is counted in ticks, so a run that was suspended has not hung. A limit of 0 is none."""

    def __init__(self, limit: float, parent: Parent) -> None:
        self._parent = parent
        self.stalled_seconds = 0.0  # in which this process could not run at all
        self.record: Callable[..., None] | None = None  # once there is a run folder to record in
        self._limit, self._over = limit, threading.Event()
        self.feed("the start")

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._over.set()

    def feed(self, progress: str) -> None:
        self._progress, self._ticks = progress, 0

    @contextmanager
    def fed_by_work(self) -> Iterator[None]:
        """For the set-up, where tokenizing, downloading or verifying may take hours, and on one
        host while the others wait. Any host's reading, writing or computing counts as progress.

        Enter it only once the job is joined: JAX aborts if its store is used before that.
        """
        done = threading.Event()
        if self._limit:
            arguments = (threading.get_ident(), done)
            threading.Thread(target=self._follow, args=arguments, daemon=True, name="work").start()
        try:
            yield
        finally:
            done.set()

    def _follow(self, thread: int, done: threading.Event) -> None:
        """In a thread of its own, since a frozen coordinator would keep it waiting."""
        seconds, used, news = min(self._limit / 5, _LOOK_SECONDS), _usage(), None
        while not done.wait(seconds):
            before, used = used, _usage()
            core, moved = ((new - old) / seconds for new, old in zip(used, before, strict=True))
            inside = _packages_and_functions(thread)
            # A wait for devices or for other hosts may spin, so there a busy core says nothing.
            working = (core > _BUSY_CORE or moved > _BUSY_BYTES) and "jax" not in inside
            # Whoever holds the lock on a download or on a token store is watched by itself.
            queued = bool(inside & {"filelock", "Preparation._locked"})
            earlier, news = news, _exchange(working and not queued)
            if working or queued or news != earlier:
                self._ticks = 0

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
            if self.record:
                self.record(error, seconds=self._limit, stacks=stacks)

        self._parent.send(cause=error.cause, error=str(error))
        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        reporter.join(_RECORD_SECONDS)
        os._exit(error.code)


def _usage() -> tuple[float, int]:
    """This process's seconds of CPU time, and the bytes that it has read and written."""
    moved = 0
    with suppress(AttributeError, psutil.Error, OSError, ValueError):  # only Linux counts them
        counters = psutil.Process().io_counters()
        moved = counters.read_chars + counters.write_chars + counters.read_bytes
    return time.process_time(), moved


def _packages_and_functions(thread: int) -> set[str]:
    """Those that a thread is inside of."""
    frames = traceback.walk_stack(sys._current_frames().get(thread))
    return {
        name
        for frame, _ in frames
        for name in (frame.f_globals.get("__name__", "").split(".")[0], frame.f_code.co_qualname)
    }


def _exchange(working: bool) -> str | None:
    """The latest sign of work by any host. JAX has no public way to its coordinator's store."""
    from jax._src.distributed import global_state

    client: Any = global_state.client
    with suppress(jax.errors.JaxRuntimeError):  # none has worked yet
        if client and working:
            client.key_value_set(_WORKING, os.urandom(8).hex(), allow_overwrite=True)
        return client and client.key_value_try_get(_WORKING)
    return None
