"""Python's garbage collector in a command, whose imports make a million objects that all stay."""

import atexit
import gc

_USUAL = gc.get_threshold()
_RARELY = 1_000_000  # new objects between collections


def collect_rarely() -> None:
    gc.set_threshold(_RARELY)
    atexit.register(gc.freeze)  # or Python goes over them all, several times, as it exits


def collect_as_usual() -> None:
    """Before there are arrays, which a cycle would keep. What exists by now is passed over."""
    if gc.get_threshold()[0] == _RARELY:
        gc.freeze()
        gc.set_threshold(*_USUAL)
