"""What all charts share. A chart is a Plotly figure as plain JSON, which the page draws."""

import html
from typing import Any

from slicewise.report.terminal import printable

Chart = dict[str, Any]
Trace = dict[str, Any]

# Each stands out from both a white and a near-black page.
COLOURS = ("#2f7ed8", "#e8710a", "#1a9e77", "#c8529e", "#8a6fdf", "#b8960c", "#d1453b", "#17a2b8")
GUIDE = {"mode": "lines", "hoverinfo": "skip", "line": {"dash": "dot", "color": "#8a8f98"}}


def as_label(words: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(printable(words), quote=False)


def chart(title: str, traces: list[Trace], x: dict[str, Any], y: dict[str, Any]) -> Chart:
    return {"title": title, "data": traces, "layout": {"xaxis": x, "yaxis": y}}


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **settings}
