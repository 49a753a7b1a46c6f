"""Numbers as logs and spreadsheets write them, with one decimal mark for a whole file."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from slicewise.spec.errors import InputError

_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


class Cell(NamedTuple):
    line: int
    column: str
    text: str
    whole: bool

    def __str__(self) -> str:
        return f"{self.text!r} ({self.column}, line {self.line})"


def positive(value: Any) -> float | None:
    """From a number or its text. Within these bounds, no measure overflows or rounds to zero."""
    try:
        return float(value) if 1e-18 < float(value) < 1e18 else None
    except (TypeError, ValueError, OverflowError):
        return None


def read_number(cell: Cell, mark: str) -> float | None:
    """None unless it is a positive number under this decimal mark."""
    text = cell.text.translate(_FULL_WIDTH)
    text = re.sub(r"^(US)?\$|^USD|\$$|USD$|[\s'\u2019_]", "", text)
    point, group = re.escape(mark), re.escape(",."[mark == ","])
    digits = rf"\d*|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}"
    if not re.fullmatch(rf"\+?(?=.?\d)({digits})({point}\d*)?([eE][+-]?\d{{1,2}})?%?", text):
        return None
    value = float(re.sub(f"{group}|%", "", text).replace(mark, ".")) / (100 if "%" in text else 1)
    return positive(value) if value.is_integer() or not cell.whole else None


def decimal_mark(cells: Sequence[Cell], delimiter: str) -> str:
    """The mark under which all the numbers can be read. 27.330 alone could be read either way."""
    readings = [(cell, read_number(cell, "."), read_number(cell, ",")) for cell in cells]
    points = [cell for cell, point, comma in readings if point and not comma]
    commas = [cell for cell, point, comma in readings if comma and not point]
    if points and commas:
        raise InputError(
            f"{points[0]} needs a decimal point and {commas[0]} a decimal comma; "
            "write all numbers one way, with no thousands separators"
        )
    if points or commas:
        return "," if commas else "."
    for cell, point, comma in readings:
        # A file that commas separate has decimal points, unless a number itself has a comma.
        if point and comma and point != comma and (delimiter != "," or "," in cell.text):
            raise InputError(
                f"{cell} may be {min(point, comma):g} or {max(point, comma):.0f}; write it with no "
                "thousands separator, or with other than three decimals"
            )
    return "."
