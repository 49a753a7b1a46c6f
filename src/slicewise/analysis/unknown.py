"""A value that can't be known, and carries the reason through whatever is computed from it."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, TypeVar


@dataclass(frozen=True)
class Unknown:
    """Like NaN, it is the result of any product or ratio that it is in. Like None it is false,
    so `price and price.usd` passes it on too."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False

    def __mul__(self, other: object) -> Self:
        return self

    __rmul__ = __truediv__ = __rtruediv__ = __mul__


T = TypeVar("T")
Maybe: TypeAlias = T | Unknown


def either(first: Maybe[T], second: Maybe[T] | None) -> Maybe[T]:
    """The first that is known, or else the first's reason."""
    return first or second or first
