"""What a section of the config is made of: the kinds of value, as people type them."""

import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from slicewise.spec import limits
from slicewise.spec.errors import InputError


class Section(BaseModel):
    """Frozen, so that a section can be a static argument of a compiled function.

    The docstrings of a section and of its keys are the manual's reference, and the schema's help.
    One that says "By default" has a default that is worked out, whatever stands beside its type.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Options(Section):
    """A block's, an objective's or an optimizer's own keys: subclass it, with a field for each."""

    model_config = ConfigDict(validate_default=True, use_attribute_docstrings=False)


class OpenSection(Section):
    """Also holds the values of some `Options`. They are checked only by a command that uses them,
    so a run opens without its plugins."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _frozen_lists(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {key: tuple(one) if isinstance(one, list) else one for key, one in keys.items()}

    @property
    def given(self) -> dict[str, Any]:
        return self.model_extra or {}


def is_empty(section: OpenSection) -> bool:
    return not section.given


def complaint(failure: ValidationError, prefix: str = "") -> tuple[str, Any, str]:
    """The first key that is wrong, its value, and what is wrong with it."""
    error = failure.errors()[0]
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
    if error["type"] == "less_than_equal" and (most := error["ctx"]["le"]) >= 1000:
        reason = f"is past the limit of {most:,}; lower it"
    return prefix + ".".join(map(str, error["loc"])), error["input"], reason


def check_options(
    options: type[Options], given: Mapping[str, Any], prefix: str, owner: str
) -> dict[str, Any]:
    """Every option's value, with its type. `prefix` leads their keys."""
    known = options.model_fields
    if unknown := sorted(given.keys() - known.keys()):
        own = f"its options are {', '.join(prefix + name for name in known)}"
        remedy = own if known else "leave it out, or choose one that has it"
        raise InputError(f"{prefix}{unknown[0]} is not an option of {owner}; {remedy}")
    if missing := [name for name in known if known[name].is_required() and name not in given]:
        raise InputError(f"{owner} needs {prefix}{missing[0]}; set it")
    try:
        return options.model_validate(given).model_dump(mode="json")
    except ValidationError as failure:
        key, value, reason = complaint(failure, prefix)
    raise InputError(f"{owner}: {reason}" if key == prefix else f"{key}={value} {reason}")


def _whole_number(value: Any) -> Any:
    """Read `2e9` and `1_000` as the integers that they are."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
            if number.is_finite() and number.adjusted() < 30 and number == int(number):
                return int(number)
        except InvalidOperation:
            pass
    return value


def choice(value: Any) -> Any:
    spellings = {"bf16": "bfloat16", "fp32": "float32", "f32": "float32"}
    if isinstance(value, str):
        return spellings.get(value.strip().lower(), value.strip().lower())
    return value


def listed(value: Any) -> Any:
    """`[a, b]` or `a,b`, as typed on a command line."""
    return re.findall(r"[^\s,\[\]]+", str(value)) if isinstance(value, str | int) else value


Whole = Annotated[int, Field(ge=0, le=10**18), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, le=10**18), BeforeValidator(_whole_number)]
Size = Annotated[int, Field(ge=1, le=limits.SIZE), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
AnyCase = BeforeValidator(choice)
