"""Ctrl-C and SIGTERM, put off until the run has saved."""

import signal
import threading
from typing import Any, Self

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point


class StopRequest:
    """While entered, a first signal only asks the run to stop. A second ends the process at once.

    In a job of many hosts, JAX takes SIGTERM itself, and has them all agree on a step to stop at.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._many = jax.process_count() > 1
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT] if self._many else [signal.SIGINT, signal.SIGTERM]
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def due(self, step: int) -> bool:
        """Whether to stop after this step. Every host must ask at every step."""
        if self._many:
            if not reached_preemption_sync_point(step):
                return False
            self.signal = self.signal or signal.SIGTERM
        return self.signal is not None

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        for each in self._handlers:
            signal.signal(each, signal.SIG_DFL)
        if self._many:
            signal.raise_signal(signal.SIGTERM)
