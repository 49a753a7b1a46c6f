"""An analysis as one HTML page that needs no network."""

from importlib.resources import files
from typing import Any

from slicewise.analysis.study import Study
from slicewise.report.charts import Series, charts
from slicewise.report.findings import caveats, findings, grids, prices
from slicewise.report.terminal import printable


def as_page(study: Study) -> str:
    from jinja2 import Environment
    from plotly.offline import get_plotlyjs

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
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    page = Environment(autoescape=True, finalize=_visible).from_string(template)
    rows = study.rows
    return page.render(
        title=rows[0]["name"] if len(rows) == 1 else "Scaling and cost to train",
        findings=findings(study),
        sections=sections,
        prices=prices(study),
        caveats=caveats(study),
        plotly=get_plotlyjs(),
    )


def _visible(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # not what is marked as safe
