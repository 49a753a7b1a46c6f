"""A user's own results, from a CSV file with a row for each system."""

import csv
import difflib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slicewise.analysis.benchmarks import benchmark_flops, benchmark_target
from slicewise.analysis.numbers import Cell, decimal_mark, read_number
from slicewise.analysis.system import Maybe, System, Unknown, derive, either, known
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import precision_name

_TEXTS = ("name", "benchmark", "accelerator", "submitter", "round", "precision", "series")
_WHOLE = ("chips", "slices", "global_batch")
_TIMES = ("minutes_to_train", "tokens_per_second", "steady_tokens_per_second")
_STATED = ("cost_usd", "mfu", "emfu")
_NUMBERS = (*_WHOLE, *_TIMES, *_STATED, "tokens_to_train", "flops_per_token", "target_loss")
_COLUMNS = (*_TEXTS, *_NUMBERS, "goodput")
_ALIASES = {"system": "name", "global_batch_size": "global_batch", "model": "benchmark"}
_FRACTIONS = {"goodput": 1, "mfu": 1, "emfu": 4}  # the most that each can be
_BLANK = re.compile(r"|-+|[\u2013\u2014?]|#?n/?a|nan|null|none", re.I)
_SUMMARY = re.compile(r"(grand |sub-?)?totals?:?|sum|average|mean", re.I)

Record = tuple[int, dict[str, str]]  # a line's number, and its cells by column


def read_table(path: Path) -> list[System]:
    try:
        delimiter, header, lines = _find_header(_text(path))
        records = list(_records(header, lines))
        if not records:
            raise InputError("there is no row under the header; give one for each system")
        cells = [
            Cell(line, column, text, column in _WHOLE)
            for line, record in records
            for column, text in record.items()
            if column not in _TEXTS
        ]
        mark = decimal_mark(cells, delimiter)
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    return [_system(path, line, record, mark, header) for line, record in records]


def _text(path: Path) -> str:
    from charset_normalizer import from_bytes

    encodings = ["utf_8", "utf_16", "cp1252"]  # the three that spreadsheets save
    return str(from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=1).best() or "")


def _columns(titles: list[str]) -> list[str]:
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", title) for title in titles)
    names = ["_".join(re.findall(r"[a-z\d]+", title.lower())) for title in spaced]
    aliases = {alias: name for alias, name in _ALIASES.items() if name not in names}
    return [aliases.get(name, name) for name in names]


def _find_header(text: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The line that names the most columns, under whichever delimiter makes it do so."""
    best: tuple[int, str, list[str], list[tuple[int, list[str]]]] = (0, ",", [], [])
    for delimiter in ",;\t|":
        file = io.StringIO(text, newline=None)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for index, (_, cells) in enumerate(lines[:50]):
            header = _columns(cells)
            if (count := len(set(header) & set(_COLUMNS))) > best[0]:
                best = (count, delimiter, header, lines[index + 1 :])
    _, delimiter, header, lines = best
    if "name" not in header or not set(header) & set(_TIMES):
        found = ", ".join(filter(None, header)) or "none of them"
        raise InputError(
            f"a table of results needs the columns name and minutes_to_train (or "
            f"tokens_per_second), and should have accelerator and chips; this has {found}"
        )
    if twice := [column for column in _COLUMNS if header.count(column) > 1]:
        raise InputError(f"two columns give {twice[0]}; keep one")
    return delimiter, header, lines


def _records(header: list[str], lines: list[tuple[int, list[str]]]) -> Iterator[Record]:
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
        record = {
            key: text for key, text in pairs if key in _COLUMNS and not _BLANK.fullmatch(text)
        }
        name = record.get("name", "")
        # Empty rows, footnotes, a repeated header and a row of totals are not systems.
        repeated = _columns(cells) == header
        if len(record) > 1 and not repeated and not _SUMMARY.fullmatch(name):
            yield line, record


def _system(path: Path, line: int, record: dict[str, str], mark: str, header: list[str]) -> System:
    def lacking(column: str) -> Unknown:
        if column in header:
            return Unknown(f"{path.name} leaves {column} empty")
        others = [title for title in header if title not in _COLUMNS]
        near = difflib.get_close_matches(column, others, 1, cutoff=0.7)
        return Unknown(
            f"{path.name} has no column {column}" + f"; rename {''.join(near)}" * len(near)
        )

    def text(column: str) -> Maybe[str]:
        # An apostrophe in front is how a spreadsheet is told that a cell is not a formula.
        return re.sub(r"^'(?=[=+@-])", "", record[column]) if column in record else lacking(column)

    def number(column: str) -> Any:
        if column not in record:
            return lacking(column)
        cell = Cell(line, column, record[column], column in _WHOLE)
        value = read_number(cell, mark)
        if value is None or value > _FRACTIONS.get(column, value):
            wanted = "a fraction" if value else f"a positive {'whole ' * cell.whole}number"
            notes.append(reason := f"in {path.name}, {cell} should be {wanted}")
            return Unknown(reason)
        return int(value) if cell.whole else value

    notes: list[str] = []
    values = {column: number(column) for column in _COLUMNS if column not in _TEXTS}
    minutes, tokens, rate = (values[k] for k in (_TIMES[0], "tokens_to_train", _TIMES[1]))
    name = text("name")
    system = System(
        name if isinstance(name, str) else f"line {line}",
        str(path),
        "csv",
        # With no benchmark named, a file's rows are taken to be of one.
        benchmark=text("benchmark") if "benchmark" in header else path.stem,
        accelerator=text("accelerator"),
        submitter=record.get("submitter", ""),
        round=record.get("round", ""),
        variant=record.get("series"),
        minutes_to_train=either(minutes, derive(lambda n, rate: n / rate / 60, tokens, rate)),
        progress_to_train=either(tokens, derive(lambda t, rate: t * 60 * rate, minutes, rate)),
        rate=either(rate, derive(lambda n, minutes: n / minutes / 60, tokens, minutes)),
        steady_rate=values["steady_tokens_per_second"],
        stated={key: values[key] for key in _STATED if isinstance(values[key], float)},
        notes=notes,
        **{key: values[key] for key in (*_WHOLE, "goodput")},
    )
    system.target_loss = either(values["target_loss"], derive(benchmark_target, system.benchmark))
    system.goal = system.target_loss if known(system.target_loss) else None
    usual = derive(benchmark_flops, system.benchmark)
    system.flops_per_token = either(values["flops_per_token"], usual)
    if "precision" in record:
        system.precision = precision_name(record["precision"])
    return system
