"""A plan in words, tables and charts."""

import shlex
from collections.abc import Iterator
from typing import Any

from slicewise.planning.forecast import DILOCO_ROUND, RESTART_SECONDS, Row
from slicewise.planning.plan import (
    Plan,
    PlanOptions,
    hours_per_token,
    usd_per_token,
)
from slicewise.report.chart import GREY, Chart, Dot, axis, colour, log_axis, stacked_bars
from slicewise.report.page import Report, Section
from slicewise.report.tables import (
    Columns,
    dollars,
    duration,
    percent,
    significant,
    tabulate,
    whole,
)
from slicewise.report.terminal import amount, plural
from slicewise.spec.objective import Work
from slicewise.spec.objectives import work_of
from slicewise.spec.parameters import parameter_count

_LAYOUTS: Columns = {
    "numbered_mesh": ("Mesh", str),
    "remat": ("Remat", str),
    "accumulate": ("Accumulate", str),
    "step_seconds": ("Step s", significant),
    "bound": ("Bound", str),
    "hbm_gib": ("GiB", "{:.1f}".format),
    "compiled": ("Compiled", lambda one: f"{one['hbm_gib']:.1f}" if one["fits"] else "too large"),
}
_COSTS: Columns = {
    "numbered_cluster": ("Cluster", str),
    "chips": ("Chips", whole),
    "global_batch": ("Batch", whole),
    "mfu": ("MFU", percent),
    "goodput": ("Goodput", percent),
    "extra_tokens": ("Tokens", "+{:.0%}".format),
    "hours": ("Hours", significant),
    "cost_usd": ("Cost", lambda usd: f"${amount(usd)}" if usd >= 1e4 else dollars(usd)),
}
_AMONG_CLUSTERS: Columns = {
    "convergence_scaling": ("Scaling", "{:.2f}".format),
    "on_frontier": ("Frontier", lambda on: "*" if on else ""),
}
_PARTS = {"memory": "memory traffic", "ici": "ICI", "dcn": "DCN", "host": "offload"}
_PARTS |= {"launches": "starting kernels", "forward": "forward-only passes"}
_PARTS |= {"unexplained": "a fitted allowance for many slices"}
_SIZES = {"frozen": "frozen models", "cache": "KV cache"}


def plan_report(plan: Plan, pins: dict[str, Any] | None = None) -> Report:
    # Of several clusters, each one's best layout is shown, and any that was compiled.
    firsts = {where(row): row for row in reversed(plan.layouts)}
    several = len(firsts) > 1
    shown = [r for r in plan.layouts if not several or r["compiled"] or r is firsts[where(r)]]
    rows = [
        row | {"numbered_cluster": f"{n}. {where(row)}", "numbered_mesh": f"{n}. {row['mesh']}"}
        for n, row in enumerate(shown, 1)
    ]
    costs = tabulate(rows, _COSTS | _AMONG_CLUSTERS if several else _COSTS)
    keys = [f"{row['numbered_cluster']}: {shlex.join(row['overrides'])}" for row in rows]
    sections = [
        Section("Time and cost", [costs], charts=lambda: [_frontier(rows), _step_parts(rows)]),
        Section("Layouts", [tabulate(rows, _LAYOUTS)]),
        Section("Keys for each layout", lines=keys, page_only=True),
        Section("Notes", lines=list(_notes(plan))),
    ]
    findings = _findings(plan) + ([_on_pins(pins)] if pins else [])
    result = {
        "layouts": plan.layouts,
        "best": plan.best,
        "critical_batch_size": plan.assumptions.critical,
        "corrections": {name: one.ratio for name, one in plan.assumptions.calibrations.items()},
        "pinned": pins,
        "findings": findings,
        "problems": plan.problems,
    }
    report = Report(f"A plan for {plan.config.model.name}", result, sections, findings)
    if plan.best:
        keys_to_add = shlex.join(plan.best["overrides"])
        report.footer = {
            "Keys to add": keys_to_add,
            "Whole config": "add --yaml FILE",
            "Launch file": "add --slurm FILE or --jobset FILE",
        }
    return report


def where(row: Row) -> str:
    cluster = f"{row['slices']} x {row['cluster']}" if row["slices"] > 1 else row["cluster"]
    return f"{cluster}, {row['precision']}" if row["precision"] in ("int8", "fp8") else cluster


def within_limits(options: PlanOptions) -> str:
    """The end of a sentence, or nothing."""
    limits = [duration(options.deadline * 60)] if options.deadline else []
    limits += [dollars(options.budget)] if options.budget else []
    return f" within {' and '.join(limits)}" if limits else ""


def _findings(plan: Plan) -> list[str]:
    best, options, within = plan.best, plan.options, within_limits(plan.options)
    cheapest = min(plan.layouts, key=usd_per_token)
    among = "of all" if all(row["cost_usd"] for row in plan.layouts) else "with a price"
    other = [f"The cheapest {among} is {_outcome(cheapest)}."] if cheapest["cost_usd"] else []
    if best is None:
        fitting = " that the compiler accepts" if any(r["compiled"] for r in plan.layouts) else ""
        fastest = f"The fastest of all is {_outcome(min(plan.layouts, key=hours_per_token))}."
        return [f"No layout{fitting} finishes{within}. {fastest}", *other, *plan.problems]
    ends = " to ".join(duration(hours * 60) for hours in best["hours_range"])
    if best["cost_usd"]:
        ends += ", and " + " to ".join(map(dollars, best["cost_usd_range"]))
    aim = "cheapest" if options.deadline and best["cost_usd"] else "fastest"
    tokens = amount(best["tokens"])
    found = [f"The {aim}{within} is {_outcome(best)}, for {tokens} tokens. The range is {ends}."]
    found += _on_step(best)
    if where(cheapest) != where(best):
        found += other
    return found + plan.problems


def _on_pins(pins: dict[str, Any]) -> str:
    pinned, them = f"The config pins {' '.join(pins['keys'])}", "them" if pins["keys"][1:] else "it"
    if pins["saving"] < 0.005:
        return f"{pinned}. Freeing {them} would save nothing here."
    return (
        f"{pinned}. Freeing {them} would save {pins['saving']:.0%} of the time and the cost: "
        f"add {pins['to_free']}."
    )


def _outcome(row: Row) -> str:
    cost = f" and {dollars(row['cost_usd'])}" if row["cost_usd"] else ""
    return f"{where(row)}, at {duration(row['hours'] * 60)}{cost}"


def _on_step(row: Row) -> Iterator[str]:
    seconds = row["step_seconds"]
    parts = sorted(row["step_parts"].items(), key=lambda part: -part[1])
    shares = [f"{s / seconds:.0%} {_PARTS.get(n, n)}" for n, s in parts if s > seconds / 200]
    sizes = [
        f"{size:.1f} of {_SIZES.get(name, name)}"
        for name, size in row["hbm_parts"].items()
        if size >= 0.05
    ]
    batch = f"{row['global_batch']:,} x {row['seq_len']:,} tokens"
    yield f"Its step of {batch} takes {significant(seconds)} s: {', '.join(shares)}."
    if len(row["phases"]) > 1:
        phases = (
            f"{plural(one['steps'], 'step')} of {one['global_batch']:,} x {one['seq_len']:,} at "
            f"{significant(one['step_seconds'])} s"
            for one in row["phases"]
        )
        yield f"The hours count {'; '.join(phases)}."
    if ahead := row["precompute_seconds"]:
        yield f"Before the first step, frozen models take {duration(ahead / 60)} to read the data."
    held = f"Each device holds {significant(row['hbm_gib'])} of its {row['capacity_gib']:.0f} GiB"
    yield f"{held}: {', '.join(sizes)}." if sizes else f"{held}."
    if alone := row["diloco_step_seconds"]:
        yield (
            f"diloco.sync_every={DILOCO_ROUND} would save {1 - alone / seconds:.1%} of each step, "
            "on DCN. It is another algorithm, and may need more tokens."
        )


def _notes(plan: Plan) -> Iterator[str]:
    rows, assumptions, model = plan.layouts, plan.assumptions, plan.config.model
    yield (
        f"The model has {parameter_count(model):,} parameters: {plural(model.layers, 'layer')}, "
        f"width {model.width}, {plural(model.heads, 'head')}, vocabulary {model.vocab_size:,}."
    )
    if plan.options.budget and not any(key.startswith("model.") for key in assumptions.fixed):
        yield "No model is set, so that is the default one. --law chinchilla chooses its size."
    length = f"A sequence has {plan.config.data.seq_len:,} tokens"
    if plan.chosen:
        yield f"{length}, as is usual for such a model, since data.seq_len is not set."
    else:
        yield f"{length}." if "data.seq_len" in assumptions.fixed else f"{length}, by default."
    firsts = {row["accelerator"]: row for row in reversed(rows)}
    yield from filter(None, map(_on_price, reversed(firsts.values())))
    networks = {row["accelerator"]: row["dcn_gbps"] for row in rows if row["slices"] > 1}
    if rates := [f"{gbps:g} Gbps for each {name}" for name, gbps in networks.items() if gbps]:
        yield f"Between slices, the network has {', '.join(rates)}. --hardware FILE gives yours."
    yield from (_on_range(plan, row) for row in reversed(firsts.values()))
    if firsts.keys() - assumptions.calibrations.keys() - {"cpu"}:
        yield (
            "Slicewise itself has not been timed on such hardware, so its efficiencies are "
            "borrowed from other trainers. --calibrate RUN corrects the times by a run of your own."
        )
    if (work := work_of(plan.config)) != Work():
        samples = " and every sample at its longest" if work.samples else ""
        name = plan.config.objective.name
        yield f"The objective {name} is counted at its most, with every row full{samples}."
    if rows[0]["checkpoint_seconds"]:
        yield (
            f"Hours include a failure every {assumptions.chip_hours_to_failure:,.0f} "
            f"chip-hours, restarts of {RESTART_SECONDS // 60} minutes and checkpoints, and no "
            "evaluation or first start."
        )
    if not assumptions.fixed.keys() & {"run.tokens", "run.steps"}:
        by_epochs = plan.config.run.epochs or (model.load and not plan.config.data.is_synthetic)
        why = " The run itself would count epochs, and a plan reads no data." if by_epochs else ""
        steps = plural(plan.config.steps, "step")
        yield f"run.tokens is not set, so all this is for {steps}.{why}"
    if assumptions.critical:
        yield (
            f"The critical batch is {significant(assumptions.critical)} sequences. The run's "
            "length is taken to suit a far smaller one; raise it by the Tokens column when you "
            "train."
        )
    elif len({row["global_batch"] for row in rows}) > 1:
        yield "The batch grows with the cluster. --critical-batch counts the tokens that it costs."


def _on_price(row: Row) -> str | None:
    name = row["accelerator"]
    if not row["price_basis"]:
        return None if name == "cpu" else f"{name} has no listed price; give --price {name}=USD."
    others = [f"${one['usd_per_chip_hour']:.2f} ({one['basis']})" for one in row["other_prices"]]
    listed = f"The catalogue also has {', '.join(others)}. " if others else ""
    costed = f"{name} is costed at {row['price_basis']}."
    return f"{costed} {listed}To use another, give --price {name}=USD."


def _on_range(plan: Plan, row: Row) -> str:
    name, runs = row["accelerator"], row["range_runs"]
    low, high = (end / row["step_seconds"] - 1 for end in row["step_seconds_range"])
    ends = f"{low:+.0%} to {high:+.0%}"
    if own := plan.assumptions.calibrations.get(name):
        overheads = ""
        if own.range:
            overheads = " Hours include the start and the evaluations, as they had them."
        return (
            f"On {name}, times are calibrated by {plural(own.runs, 'run')} of yours, which took "
            f"{own.ratio:.2f} times the prediction. The range is {ends}.{overheads}"
        )
    if name == "cpu":
        speed = "from two of check's tests" if plan.catalogue.measured_cpu else "assumed"
        return f"A CPU's speed is {speed}, and may be well off. --calibrate RUN corrects it."
    if not runs:
        return f"No run on {name} is in the planner's fit, so its range of {ends} is assumed."
    few = ", and with so few, on other accelerators' too" if runs < 10 else ""
    return (
        f"The range on {name} is {ends}, for nine runs in ten or more. It rests on the errors of "
        f"{plural(runs, 'published run')} there{few}."
    )


def _frontier(rows: list[Row]) -> Chart:
    rows = sorted((row for row in rows if row["cost_usd"]), key=lambda row: row["hours"])
    x = log_axis("Hours", dtick="D2", tickformat=",~r")
    chart = Chart("Cost against time", x, axis("Cost to train", tickprefix="$", rangemode="tozero"))
    edge = [row for row in rows if row["on_frontier"]]
    chart.guide("frontier", [row["hours"] for row in edge], [row["cost_usd"] for row in edge])
    clusters: dict[str, list[Dot]] = {}
    for row in rows:
        hours, usd = row["hours"], row["cost_usd"]
        hover = f"{where(row)}\n{row['mesh']}\n{significant(hours)} hours, {dollars(usd)}"
        clusters.setdefault(row["cluster"], []).append(Dot(hours, usd, hover))
    for index, (name, dots) in enumerate(clusters.items()):
        chart.add(name, colour(index), dots, mode="markers")
    return chart


def _step_parts(rows: list[Row]) -> Chart:
    parts = []
    shown = [part for part in rows[0]["step_parts"] if any(row["step_parts"][part] for row in rows)]
    for index, part in enumerate(shown):
        own = GREY if part == "unexplained" else colour(index)
        name, times = _PARTS.get(part, part), [row["step_parts"][part] for row in rows]
        dots = [
            Dot(seconds / rows[n]["step_seconds"], n, f"{name}: {significant(seconds)} s")
            for n, seconds in enumerate(times)
        ]
        parts.append((name, own, dots))
    x, names = axis("Share of the step", tickformat=".0%"), [r["numbered_cluster"] for r in rows]
    return stacked_bars("Where a step's time goes", x, names, parts)
