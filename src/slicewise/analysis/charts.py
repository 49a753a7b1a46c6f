"""The charts of an analysis."""

from collections.abc import Iterator

from slicewise.analysis.comparison import Member
from slicewise.analysis.measures import Row
from slicewise.report.chart import (
    COLOURS,
    Axis,
    Chart,
    Dot,
    axis,
    colour,
    line_mode,
    log_axis,
    stacked_bars,
)
from slicewise.report.tables import dollars, significant
from slicewise.report.terminal import amount
from slicewise.runs.goodput import PARTS, Goodput
from slicewise.runs.history import metric_order

Series = dict[str, list[Member]]
_Lines = list[tuple[str, str, list[Row]]]  # each series' title, colour and rows

_PART_COLOURS = dict(
    zip(PARTS, (*COLOURS[:6], COLOURS[7], "#8c6d4f", COLOURS[6], "#6b7280", "#b4bac4"), strict=True)
)
_MAX_TIMELINES = 4


def charts(series: Series) -> Iterator[Chart]:
    """For the series of one benchmark."""
    members = [member for group in series.values() for member in group]
    lines = [(title, colour(n), [m.row for m in series[title]]) for n, title in enumerate(series)]
    if len(members) > 1:
        yield from (_throughput(lines), _convergence(lines))
    yield _cost(lines)
    yield from _losses(members)
    timed = [(system.name, system.wall_time) for system, _ in members if system.wall_time]
    yield _wall_time(timed)
    if len(timed) <= _MAX_TIMELINES:
        yield from (_timeline(*one) for one in timed)


def metric_charts(series: Series) -> Iterator[Chart]:
    """One for each metric that a run logged under a name of its own."""
    systems = [member.system for members in series.values() for member in members]
    for name in sorted({name for system in systems for name in system.metrics}, key=metric_order):
        chart = Chart(name, axis("Tokens"), axis(name))
        for index, system in enumerate(systems):
            dots = [
                Dot(tokens, value, f"{system.name}\n{value:.5g} at {amount(tokens)} tokens")
                for tokens, value in system.metrics.get(name, ())
            ]
            chart.add(system.name, colour(index), dots, mode=line_mode(len(dots)))
        yield chart


def _chips_axis(lines: _Lines) -> Axis:
    sizes = {row["chips"] for _, _, rows in lines for row in rows if row["chips"]}
    return log_axis("Chips", tickvals=sorted(sizes), tickformat=",d")


def _throughput(lines: _Lines) -> Chart:
    rated = [row for _, _, rows in lines for row in rows if row["tokens_per_second"]]
    key, title = "steady_tokens_per_second", "Steady tokens a second"
    if not all(row[key] for row in rated):
        key, title = "tokens_per_second", "Tokens a second, end to end"

    def dot(row: Row) -> Dot:
        ideal = f"\n{row['throughput_scaling']:.1%} of ideal" if row["throughput_scaling"] else ""
        hover = f"{row['name']}\n{row['chips']:,} chips, {row[key]:,.0f} tokens/s{ideal}"
        return Dot(row["chips"], row[key], hover)

    chart = Chart("Throughput against chips", _chips_axis(lines), log_axis(title, dtick="D2"))
    for name, own, rows in lines:
        rows = [row for row in rows if row["chips"] and row[key]]
        chart.add(name, own, map(dot, rows))
        for base in (row for row in rows if row["is_base"] and len(rows) > 1):
            sizes = [row["chips"] for row in rows]
            chart.guide("ideal", sizes, [base[key] * chips / base["chips"] for chips in sizes])
    return chart


def _convergence(lines: _Lines) -> Chart:
    def dot(row: Row) -> Dot:
        hover = f"{row['name']}\n{row['chips']:,} chips: {row['convergence_scaling']:.3f}"
        if speed := row["throughput_part"]:
            hover += f" = {speed:.3f} speed x {row['sample_efficiency_part']:.3f} samples"
        return Dot(row["chips"], row["convergence_scaling"], hover)

    x = _chips_axis(lines)
    chart = Chart("Convergence scaling", x, axis("Speed-up over growth in chips", tickformat=".0%"))
    chart.guide("ideal", x["tickvals"], [1] * len(x["tickvals"]))
    for name, own, rows in lines:
        if len(dots := [dot(row) for row in rows if row["convergence_scaling"]]) > 1:
            chart.add(name, own, dots)
    return chart


def _cost(lines: _Lines) -> Chart:
    def dot(row: Row) -> Dot:
        minutes, usd = row["minutes_to_train"], row["cost_usd"]
        chips = f"{row['chips']:,} chips: " if row["chips"] else ""
        hover = f"{row['name']}\n{chips}{significant(minutes)} minutes, {dollars(usd)}"
        return Dot(minutes, usd, hover, x_ends=row["minutes_range"])

    x = axis("Minutes to train, from the fastest run to the slowest", rangemode="tozero")
    chart = Chart("Cost against time", x, axis("Cost to train", tickprefix="$", rangemode="tozero"))
    for name, own, rows in lines:
        chart.add(name, own, (dot(r) for r in rows if r["minutes_to_train"] and r["cost_usd"]))
    return chart


def _losses(members: list[Member]) -> list[Chart]:
    by_tokens = Chart("Loss against tokens", axis("Tokens"), axis("Loss"))
    by_time = Chart("Loss against time", axis("Minutes"), axis("Loss"))
    by_cost = Chart("Loss against dollars", axis("Dollars", tickprefix="$"), axis("Loss"))
    for index, (system, row) in enumerate(members):
        usd_a_minute = (row["usd_per_chip_hour"] or 0) * (row["chips"] or 0) / 60
        for kind, points in system.curves.items():
            dots: dict[Chart, list[Dot]] = {by_tokens: [], by_time: [], by_cost: []}
            for tokens, minutes, loss in points:
                hover = f"{system.name}\n{kind} loss {loss:.4f}\n"
                hover += f"{amount(tokens)} tokens, {significant(minutes)} minutes"
                if usd := minutes * usd_a_minute:
                    hover += f", {dollars(usd)}"
                    dots[by_cost].append(Dot(usd, loss, hover))
                dots[by_tokens].append(Dot(tokens, loss, hover))
                dots[by_time].append(Dot(minutes, loss, hover))
            for chart, own in dots.items():
                if kind == "training":
                    faint = {"mode": "lines", "opacity": 0.55, "line": {"width": 1.2}}
                    chart.add(f"{system.name}, training", colour(index), own, **faint)
                else:
                    chart.add(system.name, colour(index), own)
    return [by_tokens, by_time, by_cost]


def _wall_time(runs: list[tuple[str, Goodput]]) -> Chart:
    parts = []
    for part, words in PARTS.items():
        seconds = [spent.parts[part] for _, spent in runs]
        dots = [Dot(one / 60, n, f"{words}: {significant(one)} s") for n, one in enumerate(seconds)]
        parts.append((words, _PART_COLOURS[part], dots))
    return stacked_bars("Where the wall time went", axis("Minutes"), [n for n, _ in runs], parts)


def _timeline(name: str, spent: Goodput) -> Chart:
    y = axis("Share of the time", tickformat=".0%", range=[0, 1])
    chart = Chart(f"Timeline of {name}", axis("Minutes"), y)
    for part, columns in spent.timeline().items():
        width = spent.seconds / len(columns)
        dots = [
            Dot((n + 0.5) * width / 60, seconds / width, f"{PARTS[part]}: {seconds / width:.0%}")
            for n, seconds in enumerate(columns)
        ]
        chart.add(PARTS[part], _PART_COLOURS[part], dots, type="bar", width=width / 60)
    return chart
