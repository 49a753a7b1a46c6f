"""An analysis as a document, and as a table for spreadsheets."""

import csv
import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from slicewise.analysis.charts import Series, charts, metric_charts
from slicewise.analysis.chips import Overrides
from slicewise.analysis.findings import caveats, findings, scaled
from slicewise.analysis.measures import Row
from slicewise.analysis.study import Study, study
from slicewise.report.document import Document, Section
from slicewise.report.figures import (
    Columns,
    Table,
    dollars,
    figure,
    percent,
    ratio,
    tabulate,
    whole,
)
from slicewise.report.formats import PAGE, TABLE
from slicewise.report.outputs import AnyPath, Outputs
from slicewise.report.terminal import amount, counted, printable

_GLOSSARY = (
    "Minutes are to the target loss, without start-up and compiling. ± is half the range over "
    "single runs. Cost is chips x that time x the price.",
    "Tokens/s is end to end, and Steady is the median rate. MFU is model FLOP/s, with causal "
    "attention, over the peak of the precision in use, and EMFU over the bf16 peak. Goodput is the "
    "share of the wall time in steps that were kept.",
    "Scaling is a speed-up divided by the growth in chips, so 1 is ideal. It is weak where the "
    "batch grew, and strong where it did not. Convergence scaling is that of the time to train: "
    "the product of a part from speed, and a part from the samples that the target took.",
)


def _spread(ends: list[float]) -> str:
    return percent((ends[1] - ends[0]) / (ends[1] + ends[0]))


_MEASURES: Columns = {
    "name": ("System", str),
    "chips": ("Chips", whole),
    "global_batch": ("Batch", whole),
    "minutes_to_train": ("Minutes", figure),
    "minutes_range": ("±", _spread),
    "tokens_per_second": ("Tokens/s", amount),
    "steady_tokens_per_second": ("Steady", amount),
    "predicted_tokens_per_second": ("Predicted", amount),
    "mfu": ("MFU", percent),
    "emfu": ("EMFU", percent),
    "goodput": ("Goodput", percent),
    "cost_usd": ("Cost", dollars),
}
_SCALING: Columns = {
    "batch_per_chip": ("Batch/chip", "{:.3g}".format),
    "weak_scaling": ("Weak", ratio),
    "strong_scaling": ("Strong", ratio),
    "scaling_range": ("±", _spread),
    "convergence_scaling": ("Convergence", ratio),
    "throughput_part": ("= Speed", ratio),
    "sample_efficiency_part": ("x Samples", ratio),
}


def analyze(
    paths: AnyPath | Sequence[AnyPath],
    base: str | Sequence[str] = (),
    prices: Mapping[str, Any] | None = None,
    peaks: Mapping[str, Any] | None = None,
    precision: str | Mapping[str, str] | None = None,
    target_loss: float | None = None,
    html: AnyPath | None = None,
    csv: AnyPath | None = None,
    *,
    add_predictions: Callable[[Study], None],
) -> Document:
    """`add_predictions` is the planner's, which is built on this package."""
    inputs = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    outputs = Outputs(inputs, html=(html, PAGE), csv=(csv, TABLE))
    overrides = Overrides(prices, peaks, precision)
    found = study(inputs, [base] if isinstance(base, str) else base, overrides, target_loss)
    add_predictions(found)
    document = as_document(found)
    outputs.write(html=document.page, csv=lambda: _as_csv(found.rows))
    return document


def as_document(study: Study) -> Document:
    benchmarks: dict[str, Series] = {}
    for title, members in study.series.items():
        benchmark = members[0].row["benchmark"] or "an unknown model"
        benchmarks.setdefault(benchmark, {})[title] = members
    sections = []
    for benchmark, series in benchmarks.items():
        for title, members in series.items():
            sections.append(Section(title, _tables([member.row for member in members])))
        sections.append(Section(f"Charts of {benchmark}", charts=partial(charts, series)))
        sections.append(Section(f"Metrics of {benchmark}", charts=partial(metric_charts, series)))
    rows, sentences = study.rows, findings(study)
    prices = (f"{row['accelerator']}: {row['price_basis']}." for row in rows if row["price_basis"])
    sections.append(Section("Notes", lines=[*dict.fromkeys(prices), *caveats(study)]))
    result = {
        "systems": rows,
        "comparisons": study.comparisons,
        "findings": sentences,
        "problems": study.problems,
    }
    heading = rows[0]["name"] if len(rows) == 1 else "Scaling and cost to train"
    return Document(heading, result, sections, sentences, _GLOSSARY)


def _tables(rows: list[Row]) -> list[Table]:
    tables = [tabulate(rows, _MEASURES)]
    if scaled(rows):
        chips = next(counted(row["chips"], "chip") for row in rows if row["is_base"])
        grew = len({row["chips"] for row in rows if row["chips"]}) > 1
        title = f"Scaling from {chips}" if grew else f"Against the base, on {chips}"
        tables.append(tabulate(rows, {"name": (title, str), **_SCALING}))
    return tables


def _as_csv(rows: list[Row]) -> str:
    """A row for each system, which `analyze` reads again. A range becomes two columns."""
    flat: list[Row] = [{} for _ in rows]
    for row, cells in zip(rows, flat, strict=True):
        for key, value in row.items():
            if key.endswith("_range"):
                name = key.removesuffix("_range")
                cells[f"{name}_min"], cells[f"{name}_max"] = value or (None, None)
            elif key not in ("wall_seconds", "unknown"):
                cells[key] = _inert("; ".join(value) if key == "notes" else value)
    file = io.StringIO()
    writer = csv.DictWriter(file, list(flat[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    return file.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if value.lstrip().startswith(tuple("=+-@")) else value)
