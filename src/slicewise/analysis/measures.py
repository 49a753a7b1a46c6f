"""The measures of one system, and its scaling against a base."""

from collections.abc import Sequence
from typing import Any

from slicewise.analysis.chips import Chip
from slicewise.analysis.system import System
from slicewise.analysis.unknown import Maybe, T, Unknown, either

Row = dict[str, Any]  # each value may be an `Unknown`


def measure(system: System, chip: Chip) -> Row:
    s, wall, price = system, system.wall_time, chip.price
    uncounted = Unknown(f"the logs count {s.unit}, whose tokens are not known")
    tokens: Maybe[int] = 1 if s.unit == "tokens" else uncounted  # in a unit of progress
    flops_a_chip = tokens * either(s.steady_rate, s.rate) * s.flops_per_token / s.chips
    usd = price if isinstance(price, Unknown) else price.usd
    hourly = s.chips * usd
    wall_hours = wall if isinstance(wall, Unknown) else wall.seconds / 3600
    interval = wall and wall.figures["suggested_checkpoint_seconds"]
    no_interval = Unknown("the run has had no failure, or no save")
    row: Row = {
        "benchmark": s.benchmark,
        "accelerator": chip.name,
        "submitter": s.submitter,
        "round": s.round,
        "chips": s.chips,
        "slices": s.slices,
        "global_batch": s.global_batch,
        "batch_per_chip": s.global_batch / s.chips,
        "precision": chip.precision,
        "target_loss": s.target_loss,
        "minutes_to_train": s.minutes_to_train,
        "minutes_range": s.minutes_range,
        "tokens_to_train": tokens * s.progress_to_train,
        "tokens_per_second": tokens * s.rate,
        "steady_tokens_per_second": tokens * s.steady_rate,
        "steady_range": tokens and s.steady_range,
        "flops_per_token": s.flops_per_token,
        "peak_flops": s.chips * chip.peak,
        "mfu": flops_a_chip / chip.peak_in_use,
        "emfu": flops_a_chip / chip.peak,
        "usd_per_chip_hour": usd,
        "price_basis": price and str(price),
        "cost_usd": s.minutes_to_train / 60 * hourly,
        "tokens_per_dollar": tokens * s.rate * 3600 / hourly,
        "goodput": wall and wall.figures["goodput"],
        "wall_seconds": wall and wall.parts,
        "failures": wall and wall.failures,
        "suggested_checkpoint_seconds": wall and (interval or no_interval),
        "spent_usd": wall_hours * hourly,
        "runs": s.runs,
        "failed_runs": s.failed_runs,
        "skipped_lines": s.skipped_lines,
        "source": s.source,
        "path": s.path,
        "notes": list(s.notes),
    }
    row |= {key: either(row[key], value) for key, value in s.stated.items()}
    if row["mfu"] and row["mfu"] > 1:
        row["notes"].append(
            "an MFU over 100% can't be; check the precision, the chips and the tokens"
        )
    return row


def scale(system: System, base: System, series: Sequence[System]) -> Row:
    """Each is a speed-up over the base, divided by the growth in chips: 1 is ideal."""
    growth = system.chips / _of_base(base.chips)
    other_unit = Unknown("the base counts its progress in another unit")
    units: Maybe[int] = 1 if system.unit == base.unit else other_unit
    steady = system.steady_rate / (units * _of_base(base.steady_rate)) / growth
    overall = system.rate / (units * _of_base(base.rate)) / growth
    throughput = either(steady, overall)
    convergence = 1 / (system.minutes_to_train / _of_base(base.minutes_to_train)) / growth
    if convergence and system.goal != base.goal:
        convergence = Unknown("the base has another target loss or optimizer, or other data")
    batch_growth = system.global_batch / _of_base(base.global_batch)
    kind = growth and batch_growth and _kind(growth, batch_growth)

    others = [one for one in series if one is not base] if system is base else [system]
    unscaled = growth and others and all(one.chips == base.chips for one in others)
    same_chips = Unknown("it has as many chips as the systems that it is measured against")

    def if_it_is(wanted: str) -> object:
        if unscaled:
            return same_chips
        if system is base or kind == wanted:
            return throughput
        return kind and Unknown(f"against the base, this is {kind} scaling")

    own, bases = system.steady_range, _of_base(base.steady_range)
    extremes = own and bases and growth and [own[0] / bases[1] / growth, own[1] / bases[0] / growth]
    return {
        "base": base.name,
        "is_base": system is base,
        "weak_scaling": if_it_is("weak"),
        "strong_scaling": if_it_is("strong"),
        "throughput_scaling": throughput,
        "scaling_basis": throughput and ("steady" if steady else "end_to_end"),
        "scaling_range": Unknown("this is the base") if system is base else extremes,
        "convergence_scaling": convergence and (same_chips if unscaled else convergence),
        "throughput_part": convergence and overall,
        # What is left is the base's tokens over this system's, with any MLPerf scaling factor.
        "sample_efficiency_part": convergence / overall,
    }


def _kind(chips: float, batch: float) -> str:
    if batch == 1:
        return "strong"
    return "weak" if (chips - 1) * (batch - 1) > 0 else "neither weak nor strong"


def _of_base(value: Maybe[T]) -> Maybe[T]:
    return Unknown(f"for the base, {value.reason}") if isinstance(value, Unknown) else value
