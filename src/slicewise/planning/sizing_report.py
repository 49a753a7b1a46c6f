"""A plan that also chooses the model reports the best sizes, and then the best one's layout."""

from collections.abc import Iterator, Sequence

from slicewise.analysis.law import CONFIDENCE, PUBLISHED
from slicewise.planning.forecast import Row
from slicewise.planning.report import where, within_limits
from slicewise.planning.sizing import MOST_EPOCHS, SERVING_MFU, USUAL_HOURS, Choice, Sizing
from slicewise.report.chart import Chart, Dot, axis, colour, log_axis
from slicewise.report.page import Report, Section
from slicewise.report.tables import Columns, dollars, duration, significant, tabulate, whole
from slicewise.report.terminal import amount, plural
from slicewise.spec.config_file import given_keys

_MODELS: Columns = {
    "where": ("Cluster", str),
    "parameters": ("Parameters", amount),
    "shape": ("Layers x width", str),
    "tokens": ("Tokens", amount),
    "global_batch": ("Batch", whole),
    "hours": ("Hours", significant),
    "cost_usd": ("Cost", dollars),
    "serving_usd": ("Serving", dollars),
    "loss": ("Loss", "{:.3f}".format),
}
_FAR = 100  # times the compute of the law's largest run
_MOST_ROWS = 6
_LONG_HOURS = 60 * 24


def sizing_report(sizing: Sizing, rows: list[Row], its: Report) -> Report:
    """`its` is the report on the first row's layout."""
    first = rows[0]
    usable = first["within_limits"] and its.result["best"]
    problems = list(dict.fromkeys(sizing.problems.values()))
    of_layout = its.findings[1 if its.result["best"] else 0 :]
    findings = [*sizing_findings(sizing, rows), *of_layout, *problems]
    sections = [
        Section("Models", [tabulate(_shown(rows), _MODELS)], charts=lambda: [_chart(sizing)]),
        *(
            one
            for one in its.sections
            if one.title not in ("Time and cost", "Keys for each layout")
        ),
        Section("The law", lines=[*_on_law(sizing, first), *sizing.question.notes]),
    ]
    law = sizing.question.law
    result = its.result | {
        "layouts": rows,
        "best": first if usable else None,
        "law": {**law.curve._asdict(), "source": law.source},
        "findings": findings,
        "problems": problems,
        "notes": sections[-1].lines,
    }
    report = Report("A plan for the best model", result, sections, findings)
    if usable:
        report.footer = {k: v for k, v in its.footer.items() if not k.startswith("Keys")}
    return report


def _shown(rows: Sequence[Row]) -> list[Row]:
    """The best few, and the best of each other cluster."""
    firsts = {where(row): row for row in reversed(rows)}
    most = _MOST_ROWS - len(firsts)
    return [
        row | {"where": where(row), "shape": f"{row['layers']} x {row['width']}"}
        for index, row in enumerate(rows)
        if index <= most or row is firsts[where(row)]
    ]


def sizing_findings(sizing: Sizing, rows: Sequence[Row]) -> Iterator[str]:
    options, question, row = sizing.options, sizing.question, rows[0]
    within = within_limits(options)
    cost = f" and {dollars(row['cost_usd'])}" if row["cost_usd"] else ""
    run = (
        f"{amount(row['parameters'])} parameters on {amount(row['tokens'])} tokens, which takes "
        f"{duration(row['hours'] * 60)}{cost} on {where(row)}"
    )
    goal = f"a loss of {question.target_loss:g}" if question.target_loss else "these keys"
    if not row["within_limits"]:
        yield f"There is no run with {goal}{within}. The nearest is {run}."
    elif question.target_loss:
        yield f"The {'cheapest' if cost else 'fastest'} way to {goal}{within} is {run}."
    else:
        yield f"The lowest loss{within} is {row['loss']:.3f}, with {run}."
    hours = " to ".join(duration(hours * 60) for hours in row["hours_range"])
    if ends := row["loss_range"]:
        yield f"The {CONFIDENCE:.0%} range of its loss is {ends[0]:.3f} to {ends[1]:.3f}."
    usd = " to ".join(map(dollars, row["cost_usd_range"] or ()))
    yield f"The range of its time is {hours}{usd and f', and of its cost {usd}'}."
    if question.law is PUBLISHED:
        yield (
            f"The law is a published one: {PUBLISHED.source}. The loss is on their text, with "
            "their tokenizer, and yours will differ. slicewise sweep --ladder measures your own."
        )
    yield from _on_distance(sizing, row)
    if row["serving_usd"]:
        yield (
            f"Serving {amount(question.serve_tokens)} tokens adds {dollars(row['serving_usd'])}, "
            f"on the same accelerator at {SERVING_MFU:.0%} of its peak."
        )
    yield from _on_data(question.unique_tokens, row)
    if not options.on:
        time = "the deadline" if options.deadline else f"{USUAL_HOURS // 24} days"
        yield f"The clusters are sized to take at most about {time}. --on names your own."
    elif not options.deadline and row["hours"] > _LONG_HOURS:
        yield "That is long. Offer more --slices with a --deadline, or leave --on out."
    spent = (row["cost_usd"] or 0) + (row["serving_usd"] or 0)
    in_a_hurry = options.deadline and row["hours"] > 0.95 * options.deadline
    if in_a_hurry and options.budget and spent < 0.8 * options.budget and not question.target_loss:
        yield "The deadline leaves part of the budget unspent. Offer more --slices, as in 1,2,4,8."


def _on_data(unique: int | None, row: Row) -> Iterator[str]:
    if not unique:
        yield f"It needs {amount(row['tokens'])} tokens of text. With less, give --unique-tokens N."
    elif row["epochs"] > 1.005:
        is_limit = row["epochs"] > 0.99 * MOST_EPOCHS
        start = "The data is the limit: it" if is_limit else "It"
        yield (
            f"{start} reads its {amount(unique)} tokens {row['epochs']:.2f} times, of at most "
            f"{MOST_EPOCHS}. With more text, give --unique-tokens N."
        )


def _on_distance(sizing: Sizing, row: Row) -> Iterator[str]:
    law, times = sizing.question.law, row["beyond"]
    smallest = min(parameters for parameters, _ in law.runs)
    if max(times.values()) > 1:
        size, tokens, compute = map(significant, times.values())
        yield (
            f"This extrapolates: it has {compute} times the compute of the law's largest run, "
            f"{size} times the most parameters, and {tokens} times the most tokens."
        )
    elif row["parameters"] < smallest:
        yield f"This extrapolates: the law's smallest model has {amount(smallest)} parameters."
    else:
        yield "This is no extrapolation: the law's runs include larger and longer ones."
    if times["compute"] > _FAR:
        yield "That is far. Give a ladder a few per cent of this budget first, and plan again."


def _on_law(sizing: Sizing, row: Row) -> Iterator[str]:
    law, keys = sizing.question.law, given_keys(None, row["overrides"])
    yield f"{law.curve}, from {law.source}."
    if base := keys.get("model.mup_base_width"):
        rate = keys.get("optim.lr", "the default")
        yield f"The rate is {rate} at width {base}, and muP carries it over."
    else:
        yield "The rate is not tuned for this size. Sweep optim.lr before a long run."
    if (best := sizing.best_batch(row["tokens"])) < row["global_batch"]:
        yield (
            f"A batch of {plural(best, 'sequence')} would be best for the loss. In its larger "
            f"ones, the run's tokens count as {amount(row['effective_tokens'])}."
        )
    if sizing.parameters(row["width"]) != row["parameters"]:
        yield "The law is taken to be of dense models, so only the active parameters count."
    if (
        row["precision"] in ("int8", "fp8")
        and "compute.quantize" not in sizing.question.shapes.keys
    ):
        yield f"What {row['precision']} does to the loss is not counted."


def _chart(sizing: Sizing) -> Chart:
    """Every size that was tried."""
    for_target = bool(sizing.question.target_loss)
    priced = all(one.cluster.chip.price for one in sizing.tried)
    name = ("Cost" if priced else "Hours") if for_target else "Loss"
    chart = Chart(f"{name} against size", log_axis("Parameters"), axis(name))

    def dot(one: Choice) -> Dot:
        value = (one.rank[1] if priced else one.rank[2] / 3600) if for_target else one.loss
        size, tokens = sizing.parameters(one.width), one.steps * one.batch * sizing.seq_len
        return Dot(size, value, f"{amount(size)} parameters, {amount(tokens)} tokens")

    for index, cluster in enumerate(sizing.clusters):
        own = sorted(dot(one) for one in sizing.tried if one.cluster is cluster)
        chart.add(str(cluster), colour(index), own)
    return chart
