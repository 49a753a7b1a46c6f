"""What an input says of one system, with the reason for all that it doesn't say."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar


@dataclass(frozen=True)
class Unknown:
    """Stands for a value. Whatever is computed from it is unknown for the same reason."""

    reason: str


T = TypeVar("T")
Maybe: TypeAlias = T | Unknown


def known(value: object) -> bool:
    return not isinstance(value, Unknown)


def derive(formula: Callable[..., Maybe[T]], *values: Any) -> Maybe[T]:
    missing = [value for value in values if isinstance(value, Unknown)]
    return missing[0] if missing else formula(*values)


def either(first: Maybe[T], second: Maybe[T]) -> Maybe[T]:
    """The first that is known, or else the first's reason."""
    return second if known(second) and not known(first) else first


class Point(NamedTuple):
    tokens: float
    minutes: float
    loss: float


_UNSAID = Unknown("the input does not say")
_UNRECORDED = Unknown("only a run folder records where the time went")


@dataclass
class System:
    """One benchmark or model on one cluster."""

    name: str
    path: str
    source: Literal["run", "mlperf", "csv"]

    # A series has these in common.
    benchmark: Maybe[str] = _UNSAID
    accelerator: Maybe[str] = _UNSAID
    submitter: str = ""
    round: str = ""
    variant: Hashable = None  # a run's model, length and precision; an MLPerf division

    goal: Hashable = None  # within a benchmark, times to train compare only where this is equal
    chips: Maybe[int] = _UNSAID
    slices: Maybe[int] = _UNSAID
    global_batch: Maybe[int] = _UNSAID
    precision: Maybe[str] = Unknown("the input does not say the precision; give --precision")
    flops_per_token: Maybe[float] = _UNSAID

    target_loss: Maybe[float] = _UNSAID
    minutes_to_train: Maybe[float] = _UNSAID
    # Progress is in tokens for a language model. Another unit still gives ratios.
    unit: str = "tokens"
    progress_to_train: Maybe[float] = _UNSAID
    rate: Maybe[float] = _UNSAID
    steady_rate: Maybe[float] = _UNSAID

    runs: int = 1
    failed_runs: int = 0
    skipped_lines: int = 0
    minutes_range: Maybe[list[float]] = Unknown("there is one run")
    steady_range: Maybe[list[float]] = Unknown("there is one run")

    goodput: Maybe[float] = _UNRECORDED
    wall_seconds: Maybe[dict[str, float]] = _UNRECORDED
    failures: Maybe[int] = _UNRECORDED
    suggested_checkpoint_seconds: Maybe[float] = _UNRECORDED
    timeline: dict[str, list[float]] = field(default_factory=dict)  # see Goodput.timeline
    stated: dict[str, float] = field(default_factory=dict)  # measures that a table gives itself
    curves: dict[str, list[Point]] = field(default_factory=dict)  # evaluation, training
    notes: list[str] = field(default_factory=list)

    @classmethod
    def unreadable(cls, name: str, path: str, source: Any, reason: str) -> "System":
        unsaid = [key for key, value in vars(cls).items() if isinstance(value, Unknown)]
        values: dict[str, Any] = dict.fromkeys(unsaid, Unknown(reason))
        return cls(name, path, source, **values)
