"""The charts of a plan, and of the planner's error."""

from collections.abc import Sequence
from itertools import cycle

from slicewise.planning.plan import Plan, Row
from slicewise.report.findings import dollars, figure
from slicewise.report.plotting import COLOURS, GUIDE, Chart, Trace, as_label, axis, chart


def where(row: Row) -> str:
    narrow = f", {row['precision']}" * (row["precision"] in ("int8", "fp8"))
    return f"{row['slices']} x " * (row["slices"] > 1) + row["cluster"] + narrow


def shown(plan: Plan) -> list[Row]:
    """Of several clusters, each one's best layout, and any that was compiled."""
    firsts = {where(row): row for row in reversed(plan.layouts)}
    alone = len(firsts) == 1
    return [row for row in plan.layouts if alone or row["compiled"] or row is firsts[where(row)]]


def plan_charts(plan: Plan) -> list[Chart]:
    rows = shown(plan)
    priced = [row for row in rows if row["cost_usd"]]
    return [*([_frontier(priced)] if priced else []), _parts(rows)]


def _frontier(rows: list[Row]) -> Chart:
    rows = sorted(rows, key=lambda row: row["hours"])
    edge = [row for row in rows if row["on_frontier"]]
    traces = [
        GUIDE
        | {"name": "frontier", "x": [r["hours"] for r in edge], "y": [r["cost_usd"] for r in edge]}
    ]
    for name, colour in zip(dict.fromkeys(row["cluster"] for row in rows), cycle(COLOURS)):
        own = [row for row in rows if row["cluster"] == name]
        hover = [
            f"{as_label(where(r))}<br>{r['mesh']}<br>"
            f"{figure(r['hours'])} hours, {dollars(r['cost_usd'])}"
            for r in own
        ]
        traces.append(
            _points(name, colour, [r["hours"] for r in own], [r["cost_usd"] for r in own], hover)
        )
    x, y = (
        axis("Hours", type="log", dtick="D2", tickformat=",~r"),
        axis("Cost to train", tickprefix="$", rangemode="tozero"),
    )
    return chart("Cost against time", traces, x, y)


def _parts(rows: list[Row]) -> Chart:
    places = [*range(len(rows))]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "x": [row["step_parts"][part] / row["step_seconds"] for row in rows],
            "y": places,
            "hovertext": [f"{part}: {figure(row['step_parts'][part])} s" for row in rows],
            "hoverinfo": "text",
            "marker": {"color": colour},
        }
        for part, colour in zip(rows[0]["step_parts"], (*COLOURS, "#8a8f98"), strict=True)
        if any(row["step_parts"][part] for row in rows)
    ]
    labels = [as_label(f"{n}. {where(row)}") for n, row in enumerate(rows, 1)]
    y = {
        "tickvals": places,
        "ticktext": labels,
        "range": [len(rows) - 0.5, -0.5],
        "zeroline": False,
    }
    return chart("Where a step's time goes", traces, axis("Share of the step", tickformat=".0%"), y)


def error_chart(runs: Sequence[Row]) -> Chart:
    runs = [run for run in runs if run["error"] is not None]
    times = sorted(run["step_seconds"] for run in runs)
    traces = [GUIDE | {"name": "exact", "x": times, "y": times}]
    for group, colour in zip(dict.fromkeys(run["group"] for run in runs), cycle(COLOURS)):
        own = [run for run in runs if run["group"] == group]
        x, y = ([run[key] for run in own] for key in ("step_seconds", "predicted_step_seconds"))
        hover = [f"{as_label(run['id'])}: {run['error']:+.1%}" for run in own]
        traces.append(_points(group or "runs", colour, x, y, hover))
    return chart(
        "Seconds a step", traces, axis("Measured", type="log"), axis("Predicted", type="log")
    )


def _points(name: str, colour: str, x: list[float], y: list[float], hover: list[str]) -> Trace:
    style = {"mode": "markers", "hoverinfo": "text", "marker": {"size": 9, "color": colour}}
    return style | {"name": as_label(name), "x": x, "y": y, "hovertext": hover}
