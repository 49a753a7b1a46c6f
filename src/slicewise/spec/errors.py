"""The ways a command can end without its result."""

import importlib
from typing import Any


class InputError(ValueError):
    """Something the user gave can't be used. The message names the cause and the remedy."""

    cause, code = "input", 2


class RunError(RuntimeError):
    """A run started and then failed. A scheduler can tell by the exit code whether to try again."""

    cause, code = "error", 1


class Diverged(RunError):
    """The loss or the gradient has stopped being finite, or the loss has blown up."""

    cause = "diverged"

    def __init__(self, message: str, symptom: str | None = None) -> None:
        """`symptom` is what was seen, where the message goes on to give advice."""
        super().__init__(message)
        self.symptom = symptom or message


class HostLost(RunError):
    cause, code = "lost", 75


class Unavailable(RunError):
    """A service that the command needs has been failing for longer than it waits."""

    cause, code = "unavailable", 75


class Hung(RunError):
    cause, code = "hang", 76


class Corrupted(RunError):
    """A device holds or computes what it should not."""

    cause, code = "corruption", 77

    def __init__(self, message: str, host: int | None) -> None:
        super().__init__(message)
        self.host = host


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved first. `except Exception` does not swallow this."""

    def __init__(self, signal: int, result: dict[str, object] | None) -> None:
        """There is no result if a host of the job was ended before it could save."""
        saved = f"and saved at step {result['steps']}" if result else "with no new checkpoint"
        super().__init__(f"Stopped {saved}; the same command resumes")
        self.signal, self.result = signal, result


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the {extra} extra: pip install 'slicewise[{extra}]'"
        ) from None
