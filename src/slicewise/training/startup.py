"""The phases before a run's first step, timed before there is a folder to record them in."""

import time
from typing import Any


class Phases:
    def __init__(self, began: float) -> None:
        self.began = began
        self.events: list[dict[str, Any]] = []

    def end(self, name: str) -> None:
        """Each phase lasts from the end of the one before."""
        since, now = self.events[-1]["time"] if self.events else self.began, time.time()
        self.events.append({"event": name, "time": now, "seconds": now - since})
