"""The planner's error on a table of runs, as a document."""

from collections.abc import Iterator
from typing import Any

from slicewise.planning.check import check
from slicewise.planning.market import Market
from slicewise.planning.published import read_runs
from slicewise.planning.step import fitted
from slicewise.report.chart import Chart, Dot, colour, log_axis
from slicewise.report.document import Document, Section
from slicewise.report.figures import Columns, figure, percent, tabulate
from slicewise.report.outputs import PAGE, Outputs

_PREDICTIONS: Columns = {"id": ("Run", str), "predicted_step_seconds": ("Predicted s", figure)}
_ERRORS: Columns = {
    "group": ("Group", str),
    "compared": ("Runs", str),
    "median_error": ("Median", percent),
    "mean_error": ("Mean", percent),
    "p90_error": ("90th", percent),
    "bias": ("Bias", "{:+.1%}".format),
}


def check_table(file: str, hardware: str | None, html: str | None) -> Document:
    outputs = Outputs([file, hardware], html=(html, PAGE))
    result = check(read_runs(file, Market(hardware)))
    runs, left_out = result["runs"], fitted()["left_out"]
    if result["compared"]:
        groups = [group for group in result["groups"] if group["compared"] and group["group"]]
        table = tabulate([*groups, result | {"group": "All"}], _ERRORS)
        section = Section("Error in step time", [table], charts=lambda: _chart(runs))
    else:
        section = Section("Step time", [tabulate(runs, _PREDICTIONS)])
    notes = [f"{run['id']}: {note}." for run in runs for note in run["notes"]]
    caution = (
        "Runs that the planner was fitted to flatter it. With each model left out of the fit, its "
        f"error on those was {left_out['median_error']:.1%} at the median and "
        f"{left_out['p90_error']:.1%} at the 90th percentile."
    )
    sections = [section, Section("Notes", lines=notes)]
    document = Document("Predicted against measured", result, sections, [caution])
    outputs.write(html=document.page)
    return document


def _chart(runs: list[dict[str, Any]]) -> Iterator[Chart]:
    groups: dict[str, list[Dot]] = {}
    for run in (run for run in runs if run["error"] is not None):
        hover = f"{run['id']}: {run['error']:+.1%}"
        dot = Dot(run["step_seconds"], run["predicted_step_seconds"], hover)
        groups.setdefault(run["group"] or "runs", []).append(dot)
    x, y = (log_axis(title, tickformat="~g") for title in ("Measured", "Predicted"))
    chart = Chart("Seconds a step", x, y)
    times = sorted(dot.x for dots in groups.values() for dot in dots)
    chart.guide("exact", times, times)
    for index, (group, dots) in enumerate(groups.items()):
        chart.add(group, colour(index), dots, mode="markers")
    yield chart
