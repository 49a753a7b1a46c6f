"""An analysis in plain sentences."""

import math

from slicewise.analysis.critical_batch import CONFIDENCE
from slicewise.analysis.measures import Row
from slicewise.analysis.study import EQUAL_PEAKS, Study, comparable
from slicewise.report.figures import dollars, duration, figure
from slicewise.report.terminal import amount, counted
from slicewise.runs.goodput import on_goodput

_MOST_SENTENCES = 8  # on comparisons; a whole round has hundreds
_EXPLAINED = {  # where they are unknown
    "chips": "chips",
    "minutes_to_train": "time to train",
    "tokens_per_second": "tokens/s",
    "steady_tokens_per_second": "steady tokens/s",
    "mfu": "MFU",
    "emfu": "EMFU",
    "usd_per_chip_hour": "cost",
    "convergence_scaling": "convergence scaling",
}


def caveats(study: Study) -> list[str]:
    """What is unknown and why, and what a reader should know of the rest, each said once."""
    named: dict[str, list[str]] = {}
    for row in study.rows:
        reasons: dict[str, list[str]] = {}
        for key, words in _EXPLAINED.items():
            if key in row["unknown"]:
                reasons.setdefault(row["unknown"][key], []).append(words)
        remarks = [f"No {_any_of(keys)}: {reason}" for reason, keys in reasons.items()]
        remarks += [note[0].upper() + note[1:] for note in row["notes"] if note not in reasons]
        if row["skipped_lines"]:
            remarks.append(f"Skipped {counted(row['skipped_lines'], 'corrupt line')}")
        is_scaled = (row["weak_scaling"] or row["strong_scaling"]) and not row["is_base"]
        if is_scaled and row["scaling_basis"] == "end_to_end":
            remarks.append("Weak and strong scaling are end to end, for lack of a steady rate")
        for remark in remarks:
            named.setdefault(remark, []).append(row["name"])

    def whose(names: list[str]) -> str:
        if len(names) == len(study.rows):
            return ""
        return f" ({', '.join(names)})" if len(names) <= 2 else f" ({len(names)} systems)"

    return study.problems + [f"{remark}{whose(names)}." for remark, names in named.items()]


def _any_of(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if words[1:] else words[0]


def findings(study: Study) -> list[str]:
    sentences = []
    for title, members in study.series.items():
        rows = [member.row for member in members]
        sentences.append(_on_scaling(title, rows) if scaled(rows) else _on_system(rows))
        if critical := rows[0]["critical_batch_size"]:
            sentences.append(on_critical_batch(critical, *rows[0]["critical_batch_range"]))
    pairs: dict[tuple[str, str], list[Row]] = {}
    for one in study.comparisons:
        pairs.setdefault((one["cheaper_series"], one["dearer_series"]), []).append(one)
    sentences += [_on_cost(found) for found in pairs.values()][:_MOST_SENTENCES]
    if len(pairs) > _MOST_SENTENCES:
        sentences.append(f"--json has all {len(study.comparisons)} comparisons.")
    priced = {(row["benchmark"], row["accelerator"]) for row in study.rows if comparable(row)}
    if not pairs and len(priced) > len({benchmark for benchmark, _ in priced}):
        sentences.append(
            f"No two accelerators have total peaks within {EQUAL_PEAKS - 1:.0%} of each other on "
            "one benchmark and target, so none are compared."
        )
    return sentences


def on_critical_batch(critical: float, low: float, high: float) -> str:
    return (
        f"The critical batch size is {figure(critical)} sequences, with a {CONFIDENCE:.0%} "
        f"interval of {figure(low)} to {figure(high)}."
    )


def scaled(rows: list[Row]) -> list[Row]:
    """Those of a series that could be measured against its base."""
    others = (row for row in rows if not row["is_base"])
    return [row for row in others if row["throughput_scaling"] or row["convergence_scaling"]]


def _on_scaling(title: str, rows: list[Row]) -> str:
    """From the base to the system that is furthest from it."""
    base, others = next(row for row in rows if row["is_base"]), scaled(rows)
    others = [row for row in others if row["chips"] != base["chips"]] or others
    end = others[-1] if others[-1]["chips"] >= base["chips"] else others[0]
    throughput, convergence = end["throughput_scaling"], end["convergence_scaling"]
    span, claims = f"from {base['chips']:,} to {counted(end['chips'], 'chip')}", []
    if twins := end["chips"] == base["chips"]:
        span = f"from {base['name']} to {end['name']}, on the same number of chips"
        convergence = (
            end["throughput_part"] and end["throughput_part"] * end["sample_efficiency_part"]
        )
    if throughput and twins:
        claims.append(f"throughput is {throughput:.2f} times as high")
    elif throughput:
        kind = next(one for one in ("weak", "strong", "throughput") if end[f"{one}_scaling"])
        claims.append(f"{kind} scaling is {throughput:.1%}")
    if convergence:
        speed = base["minutes_to_train"] / end["minutes_to_train"]
        pace = f"{speed:.2f} times as fast" if speed >= 1 else f"{1 / speed:.2f} times as slowly"
        scaling = "" if twins else f"convergence scaling is {convergence:.1%}: "
        claims.append(f"{scaling}the target is reached {pace}")
    sentence = f"For {title}, {span}, {' and '.join(claims)}."
    if end["throughput_part"] and convergence < 0.98:
        return f"{sentence} The shortfall is mostly {_shortfall(base, end)}."
    return sentence


def _shortfall(base: Row, end: Row) -> str:
    speed, samples = end["throughput_part"], end["sample_efficiency_part"]
    if samples >= speed:
        return f"in speed: each chip does {1 - speed:.0%} less"
    grew = (end["global_batch"] or 0) > (base["global_batch"] or math.inf)
    cause = "from the larger batch, which needs" if grew else "in convergence, which takes"
    rest = (
        f"; each chip also does {1 - speed:.0%} less" if speed < 0.97 else ", and not the network"
    )
    return f"{cause} {1 / samples - 1:.0%} more samples{rest}"


def _on_system(rows: list[Row]) -> str:
    row = min(rows, key=lambda row: (row["minutes_to_train"] or math.inf, not row["goodput"]))
    name = f"{row['name']} ({row['benchmark']})" if row["benchmark"] else row["name"]
    where = f" on {counted(row['chips'], 'chip')}" if row["chips"] else ""
    if row["minutes_to_train"]:
        cost = f", for {dollars(row['cost_usd'])}" if row["cost_usd"] else ""
        sentence = f"{name} reaches its target in {duration(row['minutes_to_train'])}"
        sentence += f"{where}{cost}."
    elif row["tokens_per_second"]:
        sentence = f"{name} trains at {amount(row['tokens_per_second'])} tokens a second{where}."
    else:
        return f"{name} has no result."
    if row["wall_seconds"]:
        sentence += f" {on_goodput(row)}"
    return sentence


def _on_cost(comparisons: list[Row]) -> str:
    first, ratios = comparisons[0], [one["cost_ratio"] for one in comparisons]
    peak = first["peak_ratio"]
    peaks = "equal peak FLOP/s" if abs(peak - 1) < 0.005 else f"peaks {abs(peak - 1):.0%} apart"
    sentence = (
        f"At {peaks}, {first['cheaper']} trains {first['benchmark']} for {first['saving']:.0%} "
        f"less than {first['dearer']}: {first['cost_ratio']:.2f} times the performance per dollar."
    )
    if len(ratios) > 1:
        sentence += (
            f" Over {len(ratios)} such pairs, the ratio is {min(ratios):.2f} to {max(ratios):.2f}."
        )
    return sentence
