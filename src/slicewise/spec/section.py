"""What a section of the config is made of: the kinds of value, as people type them."""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from slicewise.spec import limits


class Section(BaseModel):
    """Frozen, so that a section can be a static argument of a compiled function.

    The docstrings of a section and of its keys are the manual's reference, and the schema's help.
    One that says "By default" has a default that is worked out, whatever stands beside its type.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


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
