"""One HTML page that needs no network, and an analysis as such a page."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from slicewise.analysis.study import Study
from slicewise.report.charts import Series, charts
from slicewise.report.findings import caveats, findings, grids, prices
from slicewise.report.terminal import printable

_MEASURES = (
    "Minutes are to the target loss, without start-up and compiling. Runs is half their range. "
    "Cost is chips x that time x the price.",
    "Tokens/s is end to end, and Steady is the median rate. MFU is model FLOP/s, with causal "
    "attention, over the peak of the precision in use, and EMFU over the bf16 peak. Goodput is the "
    "share of the wall time in steps that were kept.",
    "Scaling is a speed-up divided by the growth in chips, so 1 is ideal. It is weak where the "
    "batch grew, and strong where it did not. Convergence scaling is that of the time to train: "
    "the product of a part from speed, and a part from the samples that the target took.",
)


def render_page(
    title: str,
    findings: Sequence[str],
    sections: Sequence[Mapping[str, Any]],
    notes: Mapping[str, Sequence[str]],
) -> str:
    """A section has a `title`, `tables` (lists of grids, by heading) and `charts`."""
    from jinja2 import Environment
    from plotly.offline import get_plotlyjs

    template = files(__package__).joinpath("page.html").read_text("utf-8")
    page = Environment(autoescape=True, finalize=_visible).from_string(template)
    return page.render(
        title=title, findings=findings, sections=sections, notes=notes, plotly=get_plotlyjs()
    )


def as_page(study: Study) -> str:
    benchmarks: dict[str, Series] = {}
    for title, members in study.series.items():
        name = members[0].row["benchmark"] or "An unknown model"
        benchmarks.setdefault(name, {})[title] = members
    sections = [
        {
            "title": name,
            "tables": {title: [*grids([m.row for m in group])] for title, group in series.items()},
            "charts": charts(series),
        }
        for name, series in benchmarks.items()
    ]
    rows = study.rows
    heading = rows[0]["name"] if len(rows) == 1 else "Scaling and cost to train"
    notes = {"Prices": prices(study), "Notes": caveats(study), "Measures": _MEASURES}
    return render_page(heading, findings(study), sections, notes)


def _visible(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # not what is marked as safe
