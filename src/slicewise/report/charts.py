"""The charts of an analysis, as Plotly figures."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

from slicewise.analysis.goodput import PARTS
from slicewise.analysis.measures import Row
from slicewise.analysis.study import Member
from slicewise.analysis.system import Point
from slicewise.report.findings import dollars, figure
from slicewise.report.plotting import COLOURS, GUIDE, Chart, Trace, as_label, axis, chart
from slicewise.report.terminal import amount

Series = dict[str, list[Member]]

_PART_COLOURS = dict(
    zip(PARTS, (*COLOURS[:6], COLOURS[7], "#8c6d4f", COLOURS[6], "#6b7280", "#b4bac4"), strict=True)
)
_MOST_TIMELINES = 4


def charts(series: Series) -> list[Chart]:
    """For the series of one benchmark. A chart with nothing to show is left out."""
    members = [member for group in series.values() for member in group]
    found = [_throughput(series), _convergence(series), _cost(series)]
    found += [*_losses(members), _wall_time([member.row for member in members])]
    timed = [member for member in members if member.system.timeline]
    found += map(_timeline, timed if len(timed) <= _MOST_TIMELINES else ())
    return [one for one in found if any("hovertext" in trace for trace in one["data"])]


def _chips_axis(traces: list[Trace]) -> dict[str, Any]:
    sizes = sorted({chips for trace in traces for chips in trace["x"]})
    return axis("Chips", type="log", tickvals=sizes, tickformat=",d")


def _points(
    series: Series, x: str, y: str, hover: Callable[[Row], str], fewest: int
) -> Iterator[tuple[list[Row], Trace]]:
    for (title, members), colour in zip(series.items(), cycle(COLOURS)):
        rows = [member.row for member in members if member.row[x] and member.row[y]]
        if len(rows) >= fewest:
            yield rows, {
                "name": as_label(title),
                "legendgroup": title,
                "mode": "lines+markers",
                "x": [row[x] for row in rows],
                "y": [row[y] for row in rows],
                "hovertext": [f"{as_label(row['name'])}<br>{hover(row)}" for row in rows],
                "hoverinfo": "text",
                "line": {"color": colour},
                "marker": {"size": 8},
            }  # fmt: skip


def _throughput(series: Series) -> Chart:
    rows = [member.row for members in series.values() for member in members]
    steady = all(row["steady_tokens_per_second"] for row in rows if row["tokens_per_second"])
    key = "steady_tokens_per_second" if steady else "tokens_per_second"

    def hover(row: Row) -> str:
        ideal = f"<br>{row['throughput_scaling']:.1%} of ideal" if row["throughput_scaling"] else ""
        return f"{row['chips']:,} chips, {row[key]:,.0f} tokens/s{ideal}"

    traces: list[Trace] = []
    for found, trace in _points(series, "chips", key, hover, 1 if len(rows) > 1 else 2):
        base = next((row for row in found if row["is_base"]), None)
        if base and len(found) > 1:
            ideal = [base[key] * chips / base["chips"] for chips in trace["x"]]
            first = not any(one["name"] == "ideal" for one in traces)
            guide = {"name": "ideal", "x": trace["x"], "y": ideal, "showlegend": first}
            traces.append(GUIDE | guide)
        traces.append(trace)
    label = "Steady tokens a second" if steady else "Tokens a second, end to end"
    y = axis(label, type="log", tickformat="~s", dtick="D2")
    return chart("Throughput against chips", traces, _chips_axis(traces), y)


def _convergence(series: Series) -> Chart:
    def hover(row: Row) -> str:
        split = ""
        if row["throughput_part"]:
            split = f" = {row['throughput_part']:.3f} speed"
            split += f" x {row['sample_efficiency_part']:.3f} samples"
        return f"{row['chips']:,} chips: {row['convergence_scaling']:.3f}{split}"

    traces = [trace for _, trace in _points(series, "chips", "convergence_scaling", hover, 2)]
    x = _chips_axis(traces)
    ideal = GUIDE | {"name": "ideal", "x": x["tickvals"], "y": [1] * len(x["tickvals"])}
    y = axis("Speed-up over growth in chips", tickformat=".0%")
    return chart("Convergence scaling", [ideal, *traces], x, y)


def _cost(series: Series) -> Chart:
    def hover(row: Row) -> str:
        chips = f"{row['chips']:,} chips: " if row["chips"] else ""
        return f"{chips}{figure(row['minutes_to_train'])} minutes, {dollars(row['cost_usd'])}"

    traces = []
    for rows, trace in _points(series, "minutes_to_train", "cost_usd", hover, 1):
        ends = [row["minutes_range"] or [row["minutes_to_train"]] * 2 for row in rows]
        bars = {
            "array": [high - mean for (_, high), mean in zip(ends, trace["x"], strict=True)],
            "arrayminus": [mean - low for (low, _), mean in zip(ends, trace["x"], strict=True)],
        }
        traces.append(trace | {"error_x": bars | {"thickness": 1, "symmetric": False}})
    x = axis("Minutes to train, from the fastest run to the slowest", rangemode="tozero")
    y = axis("Cost to train", tickprefix="$", rangemode="tozero")
    return chart("Cost against time", traces, x, y)


def _losses(members: list[Member]) -> Iterator[Chart]:
    def spent(row: Row, point: Point) -> float | None:
        price = row["usd_per_chip_hour"]
        return point.minutes / 60 * row["chips"] * price if price and row["chips"] else None

    def hover(row: Row, kind: str, point: Point) -> str:
        usd = spent(row, point)
        where = f"{amount(point.tokens)} tokens, {figure(point.minutes)} minutes"
        where += f", {dollars(usd)}" if usd else ""
        return f"{as_label(row['name'])}<br>{kind} loss {point.loss:.4f}<br>{where}"

    axes: dict[str, Callable[[Row, Point], float | None]] = {
        "tokens": lambda _, point: point.tokens,
        "time": lambda _, point: point.minutes,
        "dollars": spent,
    }
    labels = {"tokens": axis("Tokens"), "time": axis("Minutes")}
    labels["dollars"] = axis("Dollars", tickprefix="$")
    for name, place in axes.items():
        traces = []
        for (system, row), colour in zip(members, cycle(COLOURS)):
            for kind, points in system.curves.items():
                if not points or place(row, points[0]) is None:
                    continue
                faint = kind == "training"
                traces.append(
                    {
                        "name": as_label(row["name"] + ", training" * faint),
                        "mode": "lines" if faint else "lines+markers",
                        "opacity": 0.55 if faint else 1,
                        "x": [place(row, point) for point in points],
                        "y": [point.loss for point in points],
                        "hovertext": [hover(row, kind, point) for point in points],
                        "hoverinfo": "text",
                        "line": {"color": colour, "width": 1.2 if faint else 2},
                        "marker": {"size": 4 if len(points) > 10 else 7},
                    }
                )
        yield chart(f"Loss against {name}", traces, labels[name], axis("Loss"))


def _timeline(member: Member) -> Chart:
    timeline, traces = member.system.timeline, []
    width = sum(columns[0] for columns in timeline.values())
    for part, columns in timeline.items():
        shares = [round(seconds / width, 4) for seconds in columns]
        traces.append(
            {
                "type": "bar",
                "name": PARTS[part],
                "marker": {"color": _PART_COLOURS[part], "line": {"width": 0}},
                "x0": width / 120,
                "dx": width / 60,
                "width": width / 60,
                "y": shares,
                "hovertext": [f"{PARTS[part]}: {share:.0%}" for share in shares],
                "hoverinfo": "text",
            }
        )
    y = axis("Share of the time", tickformat=".0%", range=[0, 1])
    return chart(f"Timeline of {member.row['name']}", traces, axis("Minutes"), y)


def _wall_time(rows: list[Row]) -> Chart:
    rows = [row for row in rows if row["wall_seconds"]]
    traces = []
    for part, colour in _PART_COLOURS.items():
        seconds, label = [row["wall_seconds"][part] for row in rows], PARTS[part]
        if any(seconds):
            bar: Trace = {
                "type": "bar",
                "orientation": "h",
                "name": label,
                "marker": {"color": colour},
            }
            bar["width"] = min(0.2 * len(rows), 0.7)
            hover = {"hovertext": [f"{label}: {figure(s)} s" for s in seconds], "hoverinfo": "text"}
            traces.append(bar | hover | {"x": [s / 60 for s in seconds], "y": [*range(len(rows))]})
    names = {
        "tickvals": [*range(len(rows))],
        "range": [len(rows) - 0.5, -0.5],
        "zeroline": False,
        "ticktext": [as_label(row["name"]) for row in rows],
    }
    return chart("Where the wall time went", traces, axis("Minutes"), names)
