"""Blocks, optimizers and families that other packages add."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Literal

from slicewise.spec.errors import InputError

Kind = Literal["block", "optimizer", "family"]
_ADDED: dict[Kind, dict[str, Any]] = {"block": {}, "optimizer": {}, "family": {}}


def register(kind: Kind, name: str, thing: Any) -> None:
    _ADDED[kind][name.lower()] = thing


def added(kind: Kind) -> dict[str, Any]:
    _import_plugins()
    return _ADDED[kind]


def find(kind: Kind, name: str, built_in: Iterable[str]) -> Any:
    """For a name that is not built in. Only then are other packages imported."""
    if name not in added(kind):
        raise InputError(
            f"the {kind} {name} is unknown; use one of {', '.join([*built_in, *added(kind)])}, "
            "or install the package that adds it"
        )
    return added(kind)[name]


@cache
def _import_plugins() -> None:
    for plugin in entry_points(group="slicewise.plugins"):
        plugin.load()
