"""The charts of a sweep."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from slicewise.analysis.run_folder import smoothed
from slicewise.analysis.sweep import Result, Setting, Sweep, numeric
from slicewise.analysis.yardstick import Yardstick
from slicewise.report.chart import (
    COLOURS,
    GREY,
    Chart,
    Dot,
    axis,
    colour,
    label,
    log_axis,
    named_axis,
)
from slicewise.report.terminal import amount
from slicewise.runs.history import Curve, metric_order

_CURVE_POINTS = 100
_HEAT = [[0, "#4a97e6"], [1, "#eef4fb"]]  # all light enough for dark figures


def score_name(sweep: Sweep) -> str:
    if sweep.target:
        return f"Tokens to a loss of {sweep.target:g}"
    return _yardstick(sweep).name.capitalize()


def _yardstick(sweep: Sweep) -> Yardstick:
    return sweep.yardstick or Yardstick()


def _unit(sweep: Sweep) -> str:
    return "Bits per byte" if _yardstick(sweep).per_byte else "Loss"


def score_text(sweep: Sweep, value: float | None) -> str:
    return "-" if value is None else amount(value) if sweep.target else f"{value:.4f}"


def result_charts(sweep: Sweep) -> Iterator[Chart]:
    if sweep.best:
        yardstick = _yardstick(sweep)
        yield _loss_chart(sweep, yardstick.name.capitalize(), partial(_evaluations, yardstick))
        trained_on = {str(one.trial.config.data.train) for one in sweep.results}
        if yardstick.is_loss and len(trained_on) == 1:  # or the training losses don't compare
            yield _loss_chart(sweep, "Training loss", _training_losses)
        yield from (_against(sweep, name) for name in sweep.axes)
        if len(sweep.axes) > 1:
            yield _heat_map(sweep)


def metric_charts(sweep: Sweep) -> Iterator[Chart]:
    """One for each metric that a trial logged under a name of its own."""
    names = {name for result in sweep.results for name in result.history.metrics}
    for name in sorted(names, key=metric_order):
        chart = Chart(name, axis("Tokens", rangemode="tozero"), axis(name))
        _add_trials(chart, sweep, partial(_logged, name))
        yield chart


def _hover(sweep: Sweep, setting: Setting) -> str:
    spread = "" if setting.spread is None else f" ± {score_text(sweep, setting.spread)}"
    return f"{setting.name}\n{sweep.fate(setting) or score_text(sweep, setting.score) + spread}"


def _evaluations(yardstick: Yardstick, result: Result) -> Curve:
    """With NaN at the steps that had none."""
    rows, steps = result.history.eval_rows, result.history.steps.tolist()
    values = np.array([yardstick.of(rows[n]) if n in rows else None for n in steps], float)
    return Curve(result.history.tokens, values)


def _training_losses(result: Result) -> Curve:
    return Curve(result.history.tokens, result.history.losses)


def _logged(name: str, result: Result) -> Curve | None:
    return result.history.metrics.get(name)


def _loss_chart(sweep: Sweep, name: str, curve_of: Callable[[Result], Curve]) -> Chart:
    y = axis(_unit(sweep))
    chart = Chart(f"{name}, by {' and '.join(sweep.axes)}", axis("Tokens", rangemode="tozero"), y)
    _add_trials(chart, sweep, curve_of, fewest_points=2)
    if chart.traces:
        # The first steps, and trials that blew up, would leave no room for the rest.
        low, best = min(min(trace["y"]) for trace in chart.traces), chart.traces[-1]["y"]
        span = 1.5 * (max(best[len(best) // 20 :]) - low) or 1
        y["range"] = [low - span / 20, low + span]
    return chart


def _add_trials(
    chart: Chart, sweep: Sweep, curve_of: Callable[[Result], Curve | None], fewest_points: int = 1
) -> None:
    """A line for each. The best few settings have a colour, and the rest are grey behind them."""
    for rank, setting in reversed(list(enumerate(sweep.settings))):
        leads = rank < len(COLOURS)
        in_legend = leads
        for result in reversed(setting.results):
            curve = curve_of(result)
            points = smoothed(curve, _CURVE_POINTS) if curve else []
            if len(points) < fewest_points:
                continue
            chart.add(
                ", ".join(setting.values.values()),
                COLOURS[rank] if leads else GREY,
                [Dot(tokens, value, result.trial.label) for tokens, value in points],
                mode="lines" if len(points) > 1 else "markers",
                hoverinfo="text+y",
                line={"width": 1.6 if leads else 1},
                opacity=1 if leads else 0.5,
                showlegend=in_legend,
                legendrank=rank,
            )
            in_legend = False


def _against(sweep: Sweep, name: str) -> Chart:
    """A line for each value of a second axis. A point is the best over any further ones."""
    values, other = sweep.axes[name], next((one for one in sweep.axes if one != name), None)
    on_log_scale = numeric(values) and float(values[0]) > 0
    places = {one: math.log(float(one)) if on_log_scale else n for n, one in enumerate(values)}
    x = named_axis(name, values, list(places.values()))
    y = log_axis("Tokens") if sweep.target else axis(_unit(sweep))
    chart = Chart(f"{score_name(sweep)} against {name}", x, y)
    for index, value in enumerate(sweep.axes[other] if other else [""]):
        dots: dict[float, Dot] = {}
        for one in sweep.settings:
            if one.score and (not other or one.values[other] == value):
                ends = (one.score - one.spread, one.score + one.spread) if one.spread else None
                place = places[one.values[name]]
                dots.setdefault(place, Dot(place, one.score, _hover(sweep, one), y_ends=ends))
        style = {
            "mode": "lines+markers" if numeric(values) else "markers",
            "showlegend": bool(other),
        }
        chart.add(f"{other}={value}", colour(index), sorted(dots.values()), **style)
    return chart


def _heat_map(sweep: Sweep) -> Chart:
    """Of the two longest axes. Colour goes by rank, which one bad trial can't wash out."""
    across, up, *_ = sorted(sweep.axes, key=lambda name: -len(sweep.axes[name]))
    best = {(s.values[across], s.values[up]): s for s in reversed(sweep.settings)}
    cells = [[best[x, y] for x in sweep.axes[across]] for y in sweep.axes[up]]
    scores = sorted(setting.score for setting in best.values() if setting.score)
    x, y = (named_axis(name, sweep.axes[name]) | {"showgrid": False} for name in (across, up))
    chart = Chart(f"{score_name(sweep)}: darker is better", x, y)
    heat = {
        "type": "heatmap",
        "z": [[scores.index(s.score) if s.score else None for s in row] for row in cells],
        "text": [[score_text(sweep, s.score) if s.score else "" for s in row] for row in cells],
        "texttemplate": "%{text}",
        "textfont": {"color": "#10151c"},
        "hovertext": [[label(_hover(sweep, setting)) for setting in row] for row in cells],
        "hoverinfo": "text",
        "colorscale": _HEAT,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    chart.traces.append(heat)
    return chart


def batch_charts(sweep: Sweep) -> Iterator[Chart]:
    """The trade of steps against tokens, as measured and as fitted."""
    batches, fit = list(sweep.by_batch), sweep.trade_off
    length = sweep.results[0].trial.config.data.seq_len
    for unit, per_step in (("steps", lambda _: 1), ("tokens", lambda batch: batch * length)):
        x = log_axis("Sequences in a batch", tickvals=batches, tickformat=",d")
        chart = Chart(f"{unit.title()} to a loss of {sweep.target:g}", x, log_axis(unit.title()))
        dots = []
        for batch, setting in sweep.by_batch.items():
            count = setting.steps * per_step(batch)
            dots.append(Dot(batch, count, f"{setting.name}\n{amount(count)} {unit}"))
        chart.add("measured", COLOURS[0], dots, mode="markers")
        if fit:
            sizes = np.geomspace(min(batches[0], fit.low), max(batches[-1], fit.high), 50).tolist()
            chart.guide("fitted", sizes, [fit.steps(size) * per_step(size) for size in sizes])
            count = fit.steps(fit.critical) * per_step(fit.critical)
            dot = Dot(fit.critical, count, f"{fit.critical:,.1f} sequences", (fit.low, fit.high))
            chart.add("critical batch size", COLOURS[1], [dot], mode="markers")
        yield chart
