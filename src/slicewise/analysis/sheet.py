"""A CSV file as people save it: any separator, titles above the header, notes below the rows."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from slicewise.analysis.numbers import Cell, decimal_mark
from slicewise.spec.errors import InputError

_BLANK = re.compile(r"|-+|[\u2013\u2014?]|#?n/?a|nan|null|none", re.I)
_SUMMARY = re.compile(r"(grand |sub-?)?totals?:?|sum|average|mean", re.I)

Lines = list[tuple[int, list[str]]]
Record = tuple[int, dict[str, str]]  # a line's number, and its cells by column


class Form(NamedTuple):
    """The columns that one kind of table may have. Others are ignored."""

    texts: Sequence[str]  # the first names the row
    whole: Sequence[str]
    real: Sequence[str]
    needed: Sequence[Sequence[str]]  # one column of each
    remedy: str  # for a file that lacks them
    aliases: Mapping[str, str] = {}
    settings: Sequence[str] = ()  # texts in which "none" is a value

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.texts, *self.whole, *self.real)


class Sheet(NamedTuple):
    header: list[str]
    records: list[Record]  # without their blank cells
    mark: str  # the decimal one


def read_sheet(path: Path, form: Form) -> Sheet:
    try:
        delimiter, header, lines = _find_header(_text(path), form)
        records = list(_records(header, lines, form))
        if not records:
            raise InputError("there is no row under the header; give one for each system")
        cells = [
            Cell(line, column, text, column in form.whole)
            for line, record in records
            for column, text in record.items()
            if column not in form.texts
        ]
        return Sheet(header, records, decimal_mark(cells, delimiter))
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; give a CSV file") from None


def _text(path: Path) -> str:
    from charset_normalizer import from_bytes

    encodings = ["utf_8", "utf_16", "cp1252"]  # the three that spreadsheets save
    return str(from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=1).best() or "")


def _columns(titles: list[str], form: Form) -> list[str]:
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", title) for title in titles)
    names = ["_".join(re.findall(r"[a-z\d]+", title.lower())) for title in spaced]
    aliases = {alias: name for alias, name in form.aliases.items() if name not in names}
    return [aliases.get(name, name) for name in names]


def _find_header(text: str, form: Form) -> tuple[str, list[str], Lines]:
    """The line that names the most columns, under whichever delimiter makes it do so."""
    best: tuple[int, str, list[str], Lines] = (0, ",", [], [])
    for delimiter in ",;\t|":
        file = io.StringIO(text, newline=None)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for index, (_, cells) in enumerate(lines[:50]):
            header = _columns(cells, form)
            if (count := len(set(header) & set(form.columns))) > best[0]:
                best = (count, delimiter, header, lines[index + 1 :])
    _, delimiter, header, lines = best
    if not all(set(header) & set(choices) for choices in form.needed):
        found = ", ".join(filter(None, header)) or "none of them"
        raise InputError(f"{form.remedy}; this has {found}")
    if twice := [column for column in form.columns if header.count(column) > 1]:
        raise InputError(f"two columns give {twice[0]}; keep one")
    return delimiter, header, lines


def _records(header: list[str], lines: Lines, form: Form) -> Iterator[Record]:
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise InputError(
                f"line {line} has more cells than the header; "
                "put quotes around a name or a number that has a comma in it"
            )
        if len(cells) < len(header) and any("\n" in cell for cell in cells):
            start = cells[-1].partition("\n")[0]
            raise InputError(f"the quote before {start!r} takes in the rows below it; close it")
        pairs = zip(header, cells, strict=False)
        record = {k: text for k, text in pairs if k in form.columns and _says(text, k, form)}
        name = record.get(form.texts[0], "")
        # Empty rows, footnotes, a repeated header and a row of totals are not systems.
        repeated = _columns(cells, form) == header
        if len(record) > 1 and not repeated and not _SUMMARY.fullmatch(name):
            yield line, record


def _says(text: str, column: str, form: Form) -> bool:
    return not _BLANK.fullmatch(text) or (column in form.settings and text.lower() == "none")
