"""The measures of one system, and its scaling against a base."""

from typing import Any

from slicewise.analysis.chips import Chip
from slicewise.analysis.system import Maybe, System, Unknown, derive, either, known

Row = dict[str, Any]  # each value may be an `Unknown`


def measure(system: System, chip: Chip) -> Row:
    s = system
    uncounted = Unknown(f"the logs count {s.unit}, whose tokens are not known")

    def in_tokens(value: Maybe[Any]) -> Maybe[Any]:
        return value if s.unit == "tokens" else uncounted

    def stated(key: str, measured: Maybe[float]) -> Maybe[float]:
        return measured if known(measured) else s.stated.get(key, measured)

    def utilization(key: str, peak: Maybe[float]) -> Maybe[float]:
        speed = in_tokens(either(s.steady_rate, s.rate))
        values = (speed, s.flops_per_token, s.chips, peak)
        measured = derive(lambda speed, flops, chips, peak: speed * flops / chips / peak, *values)
        return stated(key, measured)

    hourly = derive(lambda chips, price: chips * price.usd, s.chips, chip.price)
    wall = derive(lambda parts: sum(parts.values()) / 60, s.wall_seconds)
    mfu, notes = utilization("mfu", chip.peak_in_use), list(s.notes)
    if isinstance(mfu, float) and mfu > 1:
        notes.append("an MFU over 100% can't be; check the precision, the chips and the tokens")
    return {
        "name": s.name,
        "benchmark": s.benchmark,
        "accelerator": chip.name,
        "submitter": s.submitter,
        "round": s.round,
        "chips": s.chips,
        "slices": s.slices,
        "global_batch": s.global_batch,
        "batch_per_chip": derive(_ratio, s.global_batch, s.chips),
        "precision": chip.precision,
        "target_loss": s.target_loss,
        "minutes_to_train": s.minutes_to_train,
        "minutes_range": s.minutes_range,
        "tokens_to_train": in_tokens(s.progress_to_train),
        "tokens_per_second": in_tokens(s.rate),
        "steady_tokens_per_second": in_tokens(s.steady_rate),
        "steady_range": in_tokens(s.steady_range),
        "flops_per_token": s.flops_per_token,
        "peak_flops": derive(lambda chips, peak: chips * peak, s.chips, chip.peak),
        "mfu": mfu,
        "emfu": utilization("emfu", chip.peak),
        "usd_per_chip_hour": derive(lambda price: price.usd, chip.price),
        "price_basis": derive(str, chip.price),
        "cost_usd": stated("cost_usd", derive(_cost, s.minutes_to_train, hourly)),
        "tokens_per_dollar": derive(lambda rate, usd: rate * 3600 / usd, in_tokens(s.rate), hourly),
        "goodput": s.goodput,
        "wall_seconds": s.wall_seconds,
        "failures": s.failures,
        "suggested_checkpoint_seconds": s.suggested_checkpoint_seconds,
        "spent_usd": derive(_cost, wall, hourly),
        "runs": s.runs,
        "failed_runs": s.failed_runs,
        "skipped_lines": s.skipped_lines,
        "source": s.source,
        "path": s.path,
        "notes": notes,
    }


def scale(system: System, base: System) -> Row:
    """Each is a speed-up over the base, divided by the growth in chips: 1 is ideal."""
    growth = derive(_ratio, system.chips, _of_base(base.chips))

    def efficiency(faster: Maybe[float], slower: Maybe[float]) -> Maybe[float]:
        return derive(lambda a, b, growth: a / b / growth, faster, slower, growth)

    same_unit = system.unit == base.unit
    other_unit = Unknown("the base counts its progress in another unit")
    steady = efficiency(system.steady_rate, _of_base(base.steady_rate) if same_unit else other_unit)
    overall = efficiency(system.rate, _of_base(base.rate) if same_unit else other_unit)
    throughput = either(steady, overall)
    times = (system.minutes_to_train, _of_base(base.minutes_to_train))
    convergence = efficiency(*(derive(_ratio, 1, t) for t in times))
    if known(convergence) and system.goal != base.goal:
        convergence = Unknown("the base has another target loss, or other data")
    kind = derive(_kind, growth, derive(_ratio, system.global_batch, _of_base(base.global_batch)))

    def named(wanted: str) -> Maybe[float]:
        if system is base or kind == wanted:
            return throughput
        return derive(lambda kind: Unknown(f"against the base, this is {kind} scaling"), kind)

    def extremes(own: list[float], bases: list[float], growth: float) -> list[float]:
        return [own[0] / bases[1] / growth, own[1] / bases[0] / growth]

    ranges = (system.steady_range, _of_base(base.steady_range), growth)
    return {
        "base": base.name,
        "is_base": system is base,
        "weak_scaling": named("weak"),
        "strong_scaling": named("strong"),
        "throughput_scaling": throughput,
        "scaling_basis": derive(lambda _: "steady" if known(steady) else "end_to_end", throughput),
        "scaling_range": Unknown("this is the base")
        if system is base
        else derive(extremes, *ranges),
        "convergence_scaling": convergence,
        "throughput_part": derive(lambda _, part: part, convergence, overall),
        # What is left is the base's tokens over this system's, with any MLPerf scaling factor.
        "sample_efficiency_part": derive(_ratio, convergence, overall),
    }


def _kind(chips: float, batch: float) -> str:
    if batch == 1:
        return "strong"
    return "weak" if (chips - 1) * (batch - 1) >= 0 else "neither weak nor strong"


def _of_base(value: Maybe[Any]) -> Maybe[Any]:
    return Unknown(f"for the base, {value.reason}") if isinstance(value, Unknown) else value


def _ratio(a: float, b: float) -> float:
    return a / b


def _cost(minutes: float, hourly: float) -> float:
    return minutes / 60 * hourly
