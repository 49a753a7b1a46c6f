"""A host's line to the supervisor that started it. This module does not import JAX."""

import json
import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SUPERVISED = "SLICEWISE_SUPERVISED"
_BEAT_SECONDS = 0.5


class Pulse:
    """Standard input is a socket. Lines of JSON go out on it, and a byte comes in to ask for a
    stop. It closes however the supervisor ends, and the host then ends too."""

    def __init__(self) -> None:
        self.supervised = False
        self.on_stop: Callable[[int], None] | None = None  # while there is something to save
        self._writing = threading.Lock()

    def start(self) -> None:
        if os.environ.pop(SUPERVISED, None):
            self.supervised = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            threading.Thread(target=self._beat, daemon=True).start()

    def tell(self, **facts: Any) -> None:
        if self.supervised:
            with self._writing, suppress(OSError), open(0, "wb", closefd=False) as line:
                line.write(json.dumps(facts).encode() + b"\n")

    def _beat(self) -> None:
        while True:
            self.tell()
            if select.select([0], [], [], _BEAT_SECONDS)[0]:
                try:
                    (number,) = os.read(0, 1)
                except (OSError, ValueError):
                    os._exit(1)
                if self.on_stop is None:
                    os._exit(128 + number)
                self.on_stop(number)


pulse = Pulse()
