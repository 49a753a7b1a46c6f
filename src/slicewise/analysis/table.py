"""A user's own results, from a CSV file with a row for each system."""

import difflib
import re
from pathlib import Path
from typing import Any

from slicewise.analysis.benchmarks import benchmark_flops, benchmark_target
from slicewise.analysis.numbers import Cell, read_number
from slicewise.analysis.sheet import Form, read_sheet
from slicewise.analysis.system import Maybe, System, Unknown, derive, either, known
from slicewise.spec.hardware import precision_name

_TEXTS = ("name", "benchmark", "accelerator", "submitter", "round", "precision", "series")
_WHOLE = ("chips", "slices", "global_batch")
_TIMES = ("minutes_to_train", "tokens_per_second", "steady_tokens_per_second")
_STATED = ("cost_usd", "mfu", "emfu")
_NUMBERS = (*_WHOLE, *_TIMES, *_STATED, "tokens_to_train", "flops_per_token", "target_loss")
_COLUMNS = (*_TEXTS, *_NUMBERS, "goodput")
_ALIASES = {"system": "name", "global_batch_size": "global_batch", "model": "benchmark"}
_FRACTIONS = {"goodput": 1, "mfu": 1, "emfu": 4}  # the most that each can be
_FORM = Form(
    _TEXTS,
    _WHOLE,
    [column for column in _COLUMNS if column not in (*_TEXTS, *_WHOLE)],
    [["name"], _TIMES],
    "a table of results needs the columns name and minutes_to_train (or tokens_per_second), "
    "and should have accelerator and chips",
    _ALIASES,
)


def read_table(path: Path) -> list[System]:
    header, records, mark = read_sheet(path, _FORM)
    return [_system(path, line, record, mark, header) for line, record in records]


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
