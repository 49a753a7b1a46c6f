"""The ways a command can end without its result."""

import importlib
from typing import Any


class InputError(ValueError):
    """Something the user gave can't be used. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run started and then failed."""


class Diverged(RunError):
    """The loss or the gradient is not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved first. `except Exception` does not swallow this."""

    def __init__(self, signal: int, result: dict[str, object]) -> None:
        super().__init__(f"Stopped and saved at step {result['steps']}; the same command resumes")
        self.signal, self.result = signal, result


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the {extra} extra: pip install 'slicewise[{extra}]'"
        ) from None
