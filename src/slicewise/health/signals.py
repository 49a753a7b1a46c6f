"""Ctrl-C and SIGTERM, put off until the run has saved."""

import os
import signal
import socket
import threading
from contextlib import ExitStack
from typing import Self

from slicewise.health.pulse import pulse

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """While entered, a first signal only asks for a stop. A second ends the process at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        pulse.on_stop = self.ask
        if threading.current_thread() is threading.main_thread():
            arrivals, wakeup = socket.socketpair()
            self._undo.enter_context(wakeup).setblocking(False)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
            threading.Thread(target=_exit_at_second, args=[arrivals], daemon=True).start()
            for number in SIGNALS:
                before = signal.signal(number, self._note)
                self._undo.callback(signal.signal, number, before or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def due(self, step: int) -> bool:
        """Whether this host wants to stop. Every host asks after every step."""
        return self.signal is not None

    def ask(self, number: int) -> None:
        self.signal = self.signal or number

    def _note(self, number: int, _: object) -> None:
        self.ask(number)
        for each in SIGNALS:
            signal.signal(each, signal.SIG_DFL)


def _exit_at_second(arrivals: socket.socket) -> None:
    """Python runs no handler while the main thread waits for a long step, or one that hangs."""
    with arrivals:
        numbers = (byte[0] for byte in iter(lambda: arrivals.recv(1), b"") if byte[0] in SIGNALS)
        if next(numbers, None) and (second := next(numbers, None)):
            os._exit(128 + second)
