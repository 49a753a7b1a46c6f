"""From what each host has found or raised to a verdict that all of them share."""

import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from slicewise.parallel.hosts import gather, lost_touch
from slicewise.spec.check import Check
from slicewise.spec.errors import InputError, RunError
from slicewise.spec.objectives import REGISTRIES

T = TypeVar("T")


class _Failed(Exception):
    """On all hosts, with a message that is ready."""


def attempt(name: str, work: Callable[[], list[Check]]) -> list[Check]:
    """A check fails if it does on any host. If `work` raises, that is the check `name`."""
    try:
        checks = work()
    except Exception as error:
        checks = [Check(name, False, explained(error))]
    failures = gather({check.name: check.detail for check in checks if not check.passed})
    verdicts = {own: Check(own, True, detail) for own, _, detail in gather(checks)[0]}
    for own in dict.fromkeys(own for failed in failures for own in failed):
        hosts = [host for host, failed in enumerate(failures) if own in failed]
        where = "" if len(hosts) == len(failures) else f"on host {hosts[0]}, "
        verdicts[own] = Check(own, False, where + failures[hosts[0]][own])
    return [*verdicts.values()]


def passed_by_all(work: Callable[[], T]) -> T:
    """For work on each host alone, after which the others would wait for one that has raised."""
    fault = None
    try:
        result = work()
    except Exception as error:
        fault = explained(error)
    for host, found in enumerate(faults := gather(fault)):
        if found:
            raise _Failed(found if all(faults) else f"on host {host}, {found}")
    return result


def explained(error: Exception) -> str:
    if lost_touch(error):
        raise error
    if isinstance(error, _Failed):
        return str(error)
    ours = isinstance(error, InputError | RunError)
    cause = " ".join(str(error).split())[:500]
    cause = cause if ours else f"{type(error).__name__}: {cause}"
    return f"{plugin} raised {cause}" if (plugin := plugin_at_fault(error)) else cause


def plugin_at_fault(error: Exception) -> str | None:
    """The innermost one that the error came through, with the last line of its file that ran."""
    functions = [
        (f"the {kind} {name}", getattr(function, "func", function))
        for kind, registry in REGISTRIES.items()
        for name, plugin in registry.all().items()
        if registry.is_plugin(name)
        for part in vars(plugin).values()
        for function in (vars(part).values() if inspect.isclass(part) else [part])
    ]
    frames = list(traceback.walk_tb(error.__traceback__))
    for frame, _ in reversed(frames):
        if names := {name: None for name, function in functions if _runs(frame, function)}:
            file = frame.f_code.co_filename
            line = [line for one, line in frames if one.f_code.co_filename == file][-1]
            return f"{' or '.join(names)} ({Path(file).name}, line {line})"
    return None


def _runs(frame: FrameType, function: Any) -> bool:
    """The functions that one factory makes share their code, and differ in their closures."""
    function = getattr(function, "__func__", function)
    if getattr(function, "__code__", None) is not frame.f_code:
        return False
    closure = inspect.getclosurevars(function).nonlocals
    return all(frame.f_locals.get(name) is value for name, value in closure.items())
