"""A sweep as a page, with its charts."""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np

from slicewise.analysis.critical_batch import TradeOff
from slicewise.analysis.sweep import Setting, Sweep, numeric
from slicewise.report import sweep as words
from slicewise.report.page import render_page
from slicewise.report.plotting import COLOURS, GUIDE, Chart, Trace, as_label, axis, chart
from slicewise.report.terminal import amount

_CURVE_POINTS = 100
_GREY = "#8a8f98"
_HEAT = [[0, "#4a97e6"], [1, "#eef4fb"]]  # all light enough for dark figures
_MEASURES = (
    "With several seeds, a figure is their mean and ± is their standard deviation. Two settings "
    "are within the spread where their ranges of ± overlap.",
    "Tokens and steps to a target are interpolated between the evaluations on either side of it.",
    "At 2x chips is the convergence scaling to expect if the chips and the batch both double and a "
    "step takes no longer: the speed-up to the target, over 2. The noise scale is in sequences.",
)


def sweep_page(sweep: Sweep, title: str) -> str:
    charts = [*_curves(sweep), *(_against(sweep, name) for name in sweep.axes), *_heat_map(sweep)]
    sections: list[dict[str, Any]] = [
        {"title": "Results", "tables": {}, "charts": charts if sweep.best else []},
        {"title": "Ranking", "tables": {"": [words.ranking(sweep)]}, "charts": []},
    ]
    if batches := words.batch_grid(sweep):
        tables = {"": [batches]}
        sections.insert(0, {"title": "Batch size", "tables": tables, "charts": [*_trade(sweep)]})
    notes = {"Unfinished trials": words.failures(sweep), "Measures": _MEASURES}
    return render_page(title, words.findings(sweep), sections, notes)


def _hover(sweep: Sweep, setting: Setting) -> str:
    spread = f" ± {words.score(sweep, setting.spread)}" * (setting.spread is not None)
    value = words.score(sweep, setting.score) + spread if setting.score else ""
    return f"{as_label(words.name(setting))}<br>{value or words.remark(sweep, setting)}"


def _curves(sweep: Sweep) -> Iterator[Chart]:
    """The best few settings have a colour each, and the rest are grey behind them."""
    for kind in ("Evaluation", "Training"):
        traces: list[Trace] = []
        for rank, setting in enumerate(sweep.settings):
            label, leads = as_label(", ".join(setting.values.values())), rank < len(COLOURS)
            for result in setting.results:
                history = result.history
                losses = history.losses if kind == "Training" else history.eval_losses
                rows = np.stack([history.tokens, losses], axis=1)[np.isfinite(losses)]
                if len(rows) > 1:
                    parts = np.array_split(rows, min(len(rows), _CURVE_POINTS))
                    x, y = np.array([part.mean(0) for part in parts]).T.tolist()
                    line = {"color": COLOURS[rank] if leads else _GREY, "width": 1 + 0.6 * leads}
                    shown = {
                        "showlegend": leads and result is setting.results[0],
                        "legendrank": rank,
                    }
                    hover = {"hovertext": as_label(result.trial.label), "hoverinfo": "text+y"}
                    named = {"name": label, "legendgroup": label, "opacity": 1 if leads else 0.5}
                    traces.append(
                        {"mode": "lines", "x": x, "y": y, "line": line} | named | shown | hover
                    )
        if traces:
            # The first steps, and trials that blew up, would leave no room for the rest.
            low, first = min(min(trace["y"]) for trace in traces), traces[0]["y"]
            span = 1.5 * (max(first[len(first) // 20 :]) - low) or 1
            y_axis = axis("Loss", range=[low - span / 20, low + span])
            title = f"{kind} loss, by {' and '.join(sweep.axes)}"
            yield chart(title, traces[::-1], axis("Tokens", rangemode="tozero"), y_axis)


def _places(name: str, values: list[str]) -> tuple[dict[str, float], dict[str, Any]]:
    """Where each value lies, and the axis for them."""
    log = numeric(values) and float(values[0]) > 0
    places = {value: math.log(float(value)) if log else n for n, value in enumerate(values)}
    ticks = {"tickvals": [*places.values()], "ticktext": [*map(as_label, values)]}
    return places, axis(as_label(name), zeroline=False, **ticks)


def _against(sweep: Sweep, name: str) -> Chart:
    """A line for each value of a second axis. A point is the best over any further ones."""
    other = next((one for one in sweep.axes if one != name), None)
    places, x_axis = _places(name, sweep.axes[name])
    scored, traces = [setting for setting in reversed(sweep.settings) if setting.score], []
    for value, colour in zip(sweep.axes[other] if other else [""], cycle(COLOURS)):
        own = [s for s in scored if not other or s.values[other] == value]
        best = sorted({places[setting.values[name]]: setting for setting in own}.items())
        traces.append(
            {
                "name": as_label(f"{other}={value}"),
                "showlegend": bool(other),
                "mode": "lines+markers" if numeric(sweep.axes[name]) else "markers",
                "x": [place for place, _ in best],
                "y": [setting.score for _, setting in best],
                "error_y": {"array": [s.spread for _, s in best], "thickness": 1, "color": colour},
                "hovertext": [_hover(sweep, setting) for _, setting in best],
                "hoverinfo": "text",
                "line": {"color": colour},
                "marker": {"size": 8},
            }
        )
    scale = {"type": "log", "tickformat": "~s"} if sweep.target else {}
    title = f"{words.measure(sweep)} against {name}"
    return chart(title, traces, x_axis, axis("Tokens" if sweep.target else "Loss", **scale))


def _heat_map(sweep: Sweep) -> Iterator[Chart]:
    """Of the two longest axes. Colour goes by rank, which one bad trial can't wash out."""
    if len(sweep.axes) < 2:
        return
    across, up, *_ = sorted(sweep.axes, key=lambda name: -len(sweep.axes[name]))
    best = {(s.values[across], s.values[up]): s for s in reversed(sweep.settings)}
    cells = [[best[x, y] for x in sweep.axes[across]] for y in sweep.axes[up]]
    scores = sorted(setting.score for setting in best.values() if setting.score)
    trace = {
        "type": "heatmap",
        "z": [[scores.index(s.score) if s.score else None for s in row] for row in cells],
        "text": [[words.score(sweep, s.score) * bool(s.score) for s in row] for row in cells],
        "texttemplate": "%{text}",
        "textfont": {"color": "#10151c"},
        "hovertext": [[_hover(sweep, setting) for setting in row] for row in cells],
        "hoverinfo": "text",
        "colorscale": _HEAT,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }

    def ticks(name: str) -> dict[str, Any]:
        labels = [*map(as_label, sweep.axes[name])]
        places = {"tickvals": [*range(len(labels))], "ticktext": labels}
        return axis(as_label(name), showgrid=False, zeroline=False, **places)

    yield chart(f"{words.measure(sweep)}: darker is better", [trace], ticks(across), ticks(up))


def _trade(sweep: Sweep) -> Iterator[Chart]:
    batches, fit = list(sweep.by_batch), sweep.trade_off
    length = sweep.results[0].trial.config.data.seq_len
    for unit in ("Steps", "Tokens"):

        def cost(batch: float, steps: float, unit: str = unit) -> float:
            return steps if unit == "Steps" else steps * batch * length

        y = [cost(batch, sweep.steps(setting)) for batch, setting in sweep.by_batch.items()]
        names = (as_label(words.name(setting)) for setting in sweep.by_batch.values())
        hover = [f"{name}<br>{amount(n)} {unit.lower()}" for name, n in zip(names, y, strict=True)]
        measured = {"name": "measured", "mode": "markers", "x": batches, "y": y}
        marked = {
            "marker": {"size": 9, "color": COLOURS[0]},
            "hovertext": hover,
            "hoverinfo": "text",
        }
        traces: list[Trace] = [measured | marked]
        if isinstance(fit, TradeOff):
            x = np.geomspace(min(batches[0], fit.low), max(batches[-1], fit.high), 50).tolist()
            curve = GUIDE | {"name": "fitted", "x": x, "y": [cost(b, fit.steps(b)) for b in x]}
            bar = {"array": [fit.high - fit.critical], "arrayminus": [fit.critical - fit.low]}
            critical = {
                "name": "critical batch size",
                "mode": "markers",
                "x": [fit.critical],
                "y": [cost(fit.critical, fit.steps(fit.critical))],
                "error_x": bar | {"symmetric": False, "thickness": 1.5, "color": COLOURS[1]},
                "marker": {"size": 10, "symbol": "diamond", "color": COLOURS[1]},
                "hoverinfo": "x",
            }
            traces = [curve, *traces, critical]
        x_axis = axis("Sequences in a batch", type="log", tickvals=batches, tickformat=",d")
        y_axis = axis(unit, type="log", tickformat="~s")
        yield chart(f"{unit} to a loss of {sweep.target:g}", traces, x_axis, y_axis)
