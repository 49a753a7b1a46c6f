"""Positive numbers, from logs and from options."""

from collections.abc import Mapping
from typing import Any

from slicewise.spec.errors import InputError

_EXAMPLES = {"--price": "v6e=2.70", "--peak": "gb200=2500"}


def positive(value: Any) -> float | None:
    """From a number or its text. Within these bounds, no measure overflows or rounds to zero."""
    try:
        return float(value) if 1e-18 < float(value) < 1e18 else None
    except (TypeError, ValueError, OverflowError):
        return None


def by_accelerator(option: str, given: Mapping[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for name, value in (given or {}).items():
        number = positive(str(value).lstrip("$"))
        if not (name and number):
            typed = f"{name}={value}" if name else value
            raise InputError(
                f"{option} {typed} should be a name and a positive number, "
                f"as in {_EXAMPLES[option]}"
            )
        numbers[name] = number
    return numbers
