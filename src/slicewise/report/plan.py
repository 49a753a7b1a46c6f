"""A plan, and a check of the planner, for the terminal, for programs and as a page."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from slicewise.planning.cost import CHIP_HOURS_TO_FAILURE, RESTART_SECONDS
from slicewise.planning.plan import DILOCO_ROUND, Plan, Row, pace, price
from slicewise.planning.step import fitted
from slicewise.report.findings import Columns, Grid, dollars, duration, figure, grid_of
from slicewise.report.page import render_page
from slicewise.report.plan_charts import error_chart, plan_charts, shown, where
from slicewise.report.terminal import Terminal, amount, counted
from slicewise.report.training import model_facts
from slicewise.spec.errors import InputError


def as_result(plan: Plan) -> dict[str, Any]:
    return {
        "layouts": plan.layouts,
        "best": plan.best,
        "critical_batch_size": plan.critical,
        "corrections": plan.corrections,
        "findings": _findings(plan),
        "problems": plan.problems,
    }


def show_plan(plan: Plan, terminal: Terminal) -> None:
    terminal.facts({"Model": model_facts(plan.config)["Model"]})
    for title, grid in _tables(plan).items():
        terminal.say(f"\n{title}", style="bold")
        terminal.table(*grid)
    for title, lines in {"Notes": [*_notes(plan)], "Findings": _findings(plan)}.items():
        terminal.say(f"\n{title}", style="bold")
        for line in lines:
            terminal.paragraph(line, "- ")
    if plan.best:
        terminal.say("\nTo train so, add these keys, or write the whole config with --yaml FILE:")
        terminal.say(f"  {shlex.join(plan.best['overrides'])}")


def save_plan(plan: Plan, files: Mapping[str, Path]) -> None:
    if "html" in files:
        tables = {title: [grid] for title, grid in _tables(plan).items()}
        section = {"title": "Layouts", "tables": tables, "charts": plan_charts(plan)}
        keys = [f"{n}: {shlex.join(row['overrides'])}" for n, row in enumerate(shown(plan), 1)]
        notes = {"Keys for each layout": keys, "Notes": [*_notes(plan)]}
        title = f"A plan for {plan.config.model.name}"
        _write(files["html"], render_page(title, _findings(plan), [section], notes))
    if "yaml" in files:
        if not plan.best:
            raise InputError(f"--yaml has no layout to write. {_findings(plan)[0]}")
        _write(files["yaml"], plan.as_yaml(plan.best))


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"{file} can't be written: {error.strerror}") from None


_LAYOUTS: Columns = {
    "remat": ("Remat", str),
    "accumulate": ("Accumulate", str),
    "step_seconds": ("Step s", figure),
    "bound": ("Bound", str),
    "hbm_gib": ("GiB", "{:.1f}".format),
    "compiled": ("Compiled", lambda one: f"{one['hbm_gib']:.1f}" if one["fits"] else "too large"),
}
_COSTS: Columns = {
    "chips": ("Chips", "{:,}".format),
    "global_batch": ("Batch", "{:,}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "goodput": ("Goodput", "{:.1%}".format),
    "extra_tokens": ("Tokens", "+{:.0%}".format),
    "hours": ("Hours", figure),
    "cost_usd": ("Cost", lambda usd: f"${amount(usd)}" if usd >= 1e4 else dollars(usd)),
}
_AMONG_CLUSTERS: Columns = {
    "convergence_scaling": ("Scaling", "{:.2f}".format),
    "on_frontier": ("Frontier", lambda on: "*" * on),
}
_PARTS = {"memory": "memory traffic", "ici": "ICI", "dcn": "DCN", "host": "offload"}


def _tables(plan: Plan) -> dict[str, Grid]:
    rows = shown(plan)
    costs = _COSTS | (_AMONG_CLUSTERS if len(set(map(where, rows))) > 1 else {})

    def named(name: Callable[[Row], str]) -> list[Row]:
        return [row | {"name": f"{n}. {name(row)}"} for n, row in enumerate(rows, 1)]

    return {
        "Time and cost": grid_of("Cluster", named(where), costs),
        "Layouts": grid_of("Mesh", named(lambda row: row["mesh"]), _LAYOUTS),
    }


def _findings(plan: Plan) -> list[str]:
    best, asked = plan.best, plan.question
    limits = [duration(asked.deadline * 60)] if asked.deadline else []
    limits += [dollars(asked.budget)] if asked.budget else []
    within = f" within {' and '.join(limits)}" if limits else ""
    cheapest = min(plan.layouts, key=price)
    other = [f"The cheapest of all is {_outcome(cheapest)}."] if cheapest["cost_usd"] else []
    if best is None:
        fitting = " that the compiler accepts" * any(row["compiled"] for row in plan.layouts)
        fastest = f"The fastest of all is {_outcome(min(plan.layouts, key=pace))}."
        return [f"No layout{fitting} finishes{within}. {fastest}", *other, *plan.problems]
    ends = " to ".join(duration(hours * 60) for hours in best["hours_range"])
    if best["cost_usd"]:
        ends += ", and " + " to ".join(map(dollars, best["cost_usd_range"]))
    aim = "cheapest" if asked.deadline and best["cost_usd"] else "fastest"
    tokens = amount(best["tokens"])
    found = [f"The {aim}{within} is {_outcome(best)}, for {tokens} tokens. The range is {ends}."]
    found += [*_on_step(best), *other * (where(cheapest) != where(best))]
    return found + plan.problems


def _outcome(row: Row) -> str:
    cost = f" and {dollars(row['cost_usd'])}" if row["cost_usd"] else ""
    return f"{where(row)}, at {duration(row['hours'] * 60)}{cost}"


def _on_step(row: Row) -> Iterator[str]:
    seconds = row["step_seconds"]
    parts = sorted(row["step_parts"].items(), key=lambda part: -part[1])
    shares = [f"{s / seconds:.0%} {_PARTS.get(n, n)}" for n, s in parts if s > seconds / 200]
    sizes = [f"{size:.1f} of {name}" for name, size in row["hbm_parts"].items() if size >= 0.05]
    yield f"Its step of {figure(seconds)} s is {', '.join(shares)}."
    held = f"Each device holds {figure(row['hbm_gib'])} of its {row['capacity_gib']:.0f} GiB"
    yield f"{held}: {', '.join(sizes)}." if sizes else f"{held}."
    if alone := row["diloco_step_seconds"]:
        yield (
            f"diloco.sync_every={DILOCO_ROUND} would save {1 - alone / seconds:.1%} of each step, "
            "on DCN. It is another algorithm, and may need more tokens."
        )


def _notes(plan: Plan) -> Iterator[str]:
    rows, (low, high) = plan.layouts, fitted()["range"]
    prices = {row["accelerator"]: row["price_basis"] for row in rows}
    yield from (f"{name}: {basis}." for name, basis in prices.items() if basis)
    for name, ratio in plan.corrections.items():
        yield f"On {name}, times are calibrated: your runs took {ratio:.2f} times the prediction."
    if "cpu" in prices.keys() - plan.corrections.keys():
        yield "A CPU's speed is assumed, and may be several times off. --calibrate RUN corrects it."
    if prices.keys() - plan.corrections.keys() - {"cpu"}:
        yield (
            "Slicewise has not been measured on this hardware, so its efficiencies are borrowed "
            f"from MaxText. Nine in ten published runs lay within the range of {low - 1:+.0%} to "
            f"{high - 1:+.0%}. --calibrate RUN corrects the times by a run of your own."
        )
    if rows[0]["checkpoint_seconds"]:
        yield (
            f"Hours include a failure every {plan.question.mtbf or CHIP_HOURS_TO_FAILURE:,.0f} "
            f"chip-hours, restarts of {RESTART_SECONDS // 60} minutes and checkpoints, and no "
            "evaluation or first start."
        )
    if not plan.fixed.keys() & {"run.tokens", "run.steps"}:
        yield f"run.tokens is not set, so all this is for {counted(plan.config.steps, 'step')}."
    if plan.critical:
        yield (
            f"The critical batch is {figure(plan.critical)} sequences. The run's length is taken "
            "to suit a far smaller one; raise it by the Tokens column when you train."
        )
    elif len({row["global_batch"] for row in rows}) > 1:
        yield "The batch grows with the cluster. --critical-batch counts the tokens that it costs."


def show_check(result: Mapping[str, Any], terminal: Terminal) -> None:
    terminal.table(*_errors(result))
    for line in _check_notes(result):
        terminal.paragraph(line, "- ")


def save_check(result: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    if "html" in files:
        tables, charts = {"": [_errors(result)]}, [error_chart(result["runs"])]
        section = {"title": "By group", "tables": tables, "charts": charts}
        _write(
            files["html"],
            render_page("Predicted against measured", _check_notes(result), [section], {}),
        )


def _errors(result: Mapping[str, Any]) -> Grid:
    """Or, for a table with no measured time, the predictions."""
    if not result["compared"]:
        runs = [run for run in result["runs"] if run["predicted_step_seconds"]]
        return Grid(
            ["Run", "Predicted s"], [[r["id"], figure(r["predicted_step_seconds"])] for r in runs]
        )
    groups = [group for group in result["groups"] if group["compared"] and group["group"]]
    rows = [
        [
            one.get("group", "All"),
            str(one["compared"]),
            *(f"{one[f'{name}_error']:.1%}" for name in ("median", "mean", "p90")),
            f"{one['bias']:+.1%}",
        ]
        for one in [*groups, result]
    ]
    return Grid(["Error in step time", "Runs", "Median", "Mean", "90th", "Bias"], rows)


def _check_notes(result: Mapping[str, Any]) -> list[str]:
    left_out = fitted()["left_out"]
    return [
        *(f"{run['id']}: {note}." for run in result["runs"] for note in run["notes"]),
        "Runs that the planner was fitted to flatter it. With each model left out of the fit, its "
        f"error on those was {left_out['median_error']:.1%} at the median and "
        f"{left_out['p90_error']:.1%} at the 90th percentile.",
    ]
