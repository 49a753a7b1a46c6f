"""What a user asks of the planner besides the config, checked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slicewise.analysis.sweep import critical_tokens
from slicewise.analysis.values import positive
from slicewise.spec import limits
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import precision_name


@dataclass
class Question:
    """Each field is the option of that name."""

    on: Any  # this and the next two: one value, several, or text with commas
    slices: Any = ()
    precision: Any = ()
    deadline: float | None = None
    budget: float | None = None
    critical_batch: Any = None
    mtbf: float | None = None
    prices: Mapping[str, Any] | None = None
    hardware: Any = None
    calibrate: Any = ()
    top: int = 3
    verify: bool = False

    def __post_init__(self) -> None:
        self.on, self.calibrate = _words(self.on), _each(self.calibrate)
        if not self.on:
            raise InputError("name a cluster, as in --on v6e-256, or a table with --check RUNS.csv")
        for count in _words(self.slices):
            if not limits.whole(count):
                raise InputError(f"--slices {count} should be counts from 1 up, as in 1,2,4")
            limits.check(limits.whole(count), limits.CHIPS, f"--slices {count}")
        self.slices = [limits.whole(count) for count in _words(self.slices)]
        self.precision = list(dict.fromkeys(map(precision_name, _words(self.precision))))
        if others := set(self.precision) - {"bfloat16", "int8", "fp8"}:
            raise InputError(f"--precision {min(others)} should be any of bf16, int8 and fp8")
        limits.check(self.top, limits.PLANNED_LAYOUTS, f"--top {self.top}")
        for name in ("deadline", "budget", "mtbf", "top"):
            if (value := getattr(self, name)) is not None and not positive(value):
                raise InputError(f"--{name} {value} should be a positive number below 1e18")
        clusters = len(self.on) * max(len(self.slices), 1)
        limits.check(clusters, limits.PLANNED_CLUSTERS, f"--on x --slices, {clusters:,} clusters,")

    def critical_sequences(self, seq_len: int) -> float | None:
        """A sweep's critical batch carries over in tokens."""
        given = self.critical_batch
        if given is None or positive(given):
            return positive(given)
        if not os.path.isdir(os.path.expanduser(str(given))):
            raise InputError(
                f"--critical-batch {given} should be a number of sequences, or a sweep's folder"
            )
        return critical_tokens(given) / seq_len


def _each(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int | os.PathLike) else list(given or ())


def _words(given: Any) -> list[str]:
    return [word for one in _each(given) for word in str(one).replace(",", " ").split()]
