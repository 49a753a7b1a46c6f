"""A user's own results, from a CSV file with a row for each system."""

import difflib
import re
from pathlib import Path
from typing import Any

from slicewise.analysis.benchmarks import benchmark_flops, benchmark_target
from slicewise.analysis.sheet import Form, read_sheet
from slicewise.analysis.system import System
from slicewise.analysis.unknown import Unknown, either
from slicewise.spec.hardware import precision_name

_TIMES = ("minutes_to_train", "tokens_per_second", "steady_tokens_per_second")
_FRACTIONS = {"goodput": 1, "mfu": 1, "emfu": 4}  # the most that each can be
_STATED = ("cost_usd", *_FRACTIONS)
_FORM = Form(
    texts=("name", "benchmark", "accelerator", "submitter", "round", "precision", "series", "task"),
    whole=("chips", "slices", "global_batch"),
    real=(*_TIMES, *_STATED, "tokens_to_train", "flops_per_token", "target_loss"),
    needed=[["name"], _TIMES],
    remedy="a table of results needs the columns name and minutes_to_train "
    "(or tokens_per_second), and should have accelerator and chips",
    aliases={"system": "name", "global_batch_size": "global_batch", "model": "benchmark"},
)


def read_table(path: Path) -> list[System]:
    header, rows = read_sheet(path, _FORM)
    blank = {column: _lacking(path, header, column) for column in _FORM.columns}
    # With no benchmark named, a file's rows are taken to be of one.
    usual = {} if "benchmark" in header else {"benchmark": path.stem}
    return [_system(path, line, usual | row, blank) for line, row in rows.items()]


def _lacking(path: Path, header: list[str], column: str) -> Unknown:
    if column in header:
        return Unknown(f"{path.name} leaves {column} empty")
    others = {title.lower(): title for title in header if title not in _FORM.columns}
    near = difflib.get_close_matches(column, others, 1, cutoff=0.7)
    remedy = f"; rename {others[near[0]]}" if near else ""
    return Unknown(f"{path.name} has no column {column}{remedy}")


def _system(path: Path, line: int, given: dict[str, Any], blank: dict[str, Unknown]) -> System:
    row: dict[str, Any] = {**blank}
    notes = []
    for column, value in given.items():
        if value and column in _FRACTIONS and value > _FRACTIONS[column]:
            value = Unknown(f"{value:g} ({column}, line {line}) should be a fraction, or have a %")
        if isinstance(value, Unknown):
            notes.append(f"in {path.name}, {value.reason}")
            value = Unknown(notes[-1])
        # An apostrophe in front is how a spreadsheet is told that a cell is not a formula.
        row[column] = re.sub(r"^'(?=[=+@-])", "", value) if isinstance(value, str) else value

    minutes, rate, steady_rate = (row[column] for column in _TIMES)
    tokens, benchmark = row["tokens_to_train"], row["benchmark"]
    target = either(row["target_loss"], benchmark and benchmark_target(benchmark))
    return System(
        row["name"] or f"line {line}",
        str(path),
        "csv",
        benchmark=benchmark,
        accelerator=row["accelerator"],
        submitter=row["submitter"] or "",
        round=row["round"] or "",
        variant=row["series"] or None,
        goal=(target or None, row["task"]) if row["task"] else target or None,
        task=row["task"],
        chips=row["chips"],
        slices=row["slices"],
        global_batch=row["global_batch"],
        precision=precision_name(row["precision"]) if row["precision"] else System.precision,
        flops_per_token=either(row["flops_per_token"], benchmark and benchmark_flops(benchmark)),
        target_loss=target,
        minutes_to_train=either(minutes, tokens / rate / 60),
        progress_to_train=either(tokens, minutes * 60 * rate),
        rate=either(rate, tokens / minutes / 60),
        steady_rate=steady_rate,
        stated={column: row[column] for column in _STATED},
        notes=notes,
    )
