"""An analysis for the terminal, for programs and for spreadsheets."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slicewise.analysis.study import Study
from slicewise.report.findings import caveats, findings, grids, prices
from slicewise.report.page import as_page
from slicewise.report.terminal import Terminal, printable
from slicewise.spec.errors import InputError

AnyPath = str | os.PathLike[str]


def as_result(study: Study) -> dict[str, Any]:
    return {
        "systems": study.rows,
        "comparisons": study.comparisons,
        "findings": findings(study),
        "problems": study.problems,
    }


def show_study(study: Study, terminal: Terminal) -> None:
    for title, members in study.series.items():
        terminal.paragraph(title, style="bold")
        for grid in grids([member.row for member in members]):
            terminal.table(*grid)
            terminal.say()
    sections = {"Prices": prices(study), "Notes": caveats(study), "Findings": findings(study)}
    for index, (title, lines) in enumerate(item for item in sections.items() if item[1]):
        terminal.say("\n" * bool(index) + title, style="bold")
        for line in lines:
            terminal.paragraph(line, "- ")


def as_csv(study: Study) -> str:
    """A row for each system, which `analyze` reads again. A range becomes two columns."""
    rows = []
    for row in study.rows:
        flat: dict[str, Any] = {}
        for key, value in row.items():
            if key.endswith("_range"):
                name = key.removesuffix("_range")
                flat[f"{name}_min"], flat[f"{name}_max"] = value or (None, None)
            elif key not in ("wall_seconds", "unknown"):
                flat[key] = "; ".join(value) if key == "notes" else value
        rows.append({key: _inert(value) for key, value in flat.items()})
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(tuple("=+-@")) + printable(value)


def check_outputs(inputs: Sequence[AnyPath], **outputs: AnyPath | None) -> dict[str, Path]:
    files, taken = {}, [Path(os.path.expanduser(path)).resolve() for path in inputs]
    for kind, path in outputs.items():
        if path is not None:
            files[kind] = file = Path(os.path.expanduser(path))
            if file.resolve() in taken:
                raise InputError(f"--{kind} {path} would overwrite an input or output; rename it")
            if file.is_dir() or not file.parent.is_dir():
                raise InputError(f"--{kind} {path} should be a file in a folder that exists")
            taken.append(file.resolve())
    return files


def save_study(study: Study, files: dict[str, Path]) -> None:
    for kind, file in files.items():
        try:
            file.write_text(as_page(study) if kind == "html" else as_csv(study), "utf-8")
        except OSError as error:
            raise InputError(f"--{kind} {file} can't be written: {error.strerror}") from None
