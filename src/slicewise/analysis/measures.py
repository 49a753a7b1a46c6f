"""The measures of one system, at its chips' peak and price, and its scaling against a base."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from slicewise.analysis.system import System
from slicewise.analysis.values import Maybe, T, Unknown, by_accelerator, either
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Price, precision_name, recognize

_PRECISIONS = ("bfloat16", "float16", "float32", "int8", "fp8")

Row = dict[str, Any]  # each value may be an `Unknown`


class Chip(NamedTuple):
    name: Maybe[str]
    precision: Maybe[str]
    peak: Maybe[float]  # bf16 FLOP/s
    peak_in_use: Maybe[float]
    price: Maybe[Price]


class ChipOptions:
    """Each is by accelerator. A precision may be for all, under the name ''."""

    def __init__(
        self,
        prices: Mapping[str, Any] | None = None,
        peaks: Mapping[str, Any] | None = None,
        precision: str | Mapping[str, str] | None = None,
    ) -> None:
        self._prices = by_accelerator("--price", prices)
        self._peaks = by_accelerator("--peak", peaks)
        precisions = {"": precision} if isinstance(precision, str) else precision or {}
        self._precisions = {name: precision_name(kind) for name, kind in precisions.items()}
        for kind in self._precisions.values():
            if kind not in _PRECISIONS:
                raise InputError(f"--precision {kind} should be one of {', '.join(_PRECISIONS)}")

    def check_used(self, systems: Sequence[System]) -> None:
        """A misspelt name would otherwise leave the list price in place, unnoticed."""
        present = sorted({system.accelerator for system in systems if system.accelerator})
        for name in filter(None, [*self._prices, *self._peaks, *self._precisions]):
            if not recognize(name) and not any(_matches(name, full) for full in present):
                raise InputError(
                    f"{name!r} is not a known accelerator, nor one of these results': "
                    + (", ".join(present) or "they name none")
                )

    def chip(self, system: System) -> Chip:
        full, stated_price = system.accelerator, _stated_price(system)
        given = _find(self._precisions, full or "") or self._precisions.get("")
        precision = either(system.precision, given)
        if isinstance(full, Unknown):
            return Chip(full, precision, full, full, stated_price or full)
        listed = recognize(full)

        def unlisted(what: str, option: str) -> Unknown:
            remedy = f"give its {what} as {option} {_shortest_name(full)}=N"
            return Unknown(f"{full} is not in the catalogue; {remedy}")

        peaks = dict(listed.peak_flops) if listed else {}
        if tflops := _find(self._peaks, full):
            peaks["bfloat16"] = tflops * 1e12
        peak = peaks.get("bfloat16") or unlisted("bf16 TFLOP/s", "--peak")
        in_use = peak
        if peak and isinstance(precision, Unknown):
            in_use = precision
        elif peak and precision not in ("bfloat16", "float16"):
            no_peak = Unknown(f"{full} has no known peak in {precision}")
            in_use = peaks.get(str(precision)) or no_peak

        usd = _find(self._prices, full)
        price = Price(usd, "given by --price") if usd else stated_price or (listed and listed.price)
        name = listed.short_name if listed else full
        return Chip(
            name, precision, peak, in_use, price or unlisted("dollars a chip-hour", "--price")
        )


def _stated_price(system: System) -> Price | None:
    usd = system.stated.get("cost_usd", 0) / system.chips / system.minutes_to_train * 60
    return Price(float(f"{usd:.12g}"), "from the table's cost_usd") if usd else None


def _find(values: Mapping[str, Any], full: str) -> Any:
    named = [value for name, value in values.items() if _matches(name, full)]
    return named[-1] if named else None


def _matches(name: str, full: str) -> bool:
    """`trillium` means "TPU v6e", `gaudi2` "Intel Gaudi2", and `h100` not "H100-PCIe"."""
    if chip := recognize(name):
        return chip is recognize(full)
    return bool(_words(name)) and set(_words(name)) <= set(_words(full))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _shortest_name(full: str) -> str:
    """For a remedy: what the user can type to mean this accelerator."""
    words = _words(full)
    model = next((word for word in words if re.search(r"\d", word)), "")
    return model if _matches(model, full) else "-".join(words)


def measure(system: System, chip: Chip) -> Row:
    s, wall, price = system, system.wall_time, chip.price
    uncounted = Unknown(f"the logs count {s.unit}, whose tokens are not known")
    tokens: Maybe[int] = 1 if s.unit == "tokens" else uncounted  # in a unit of progress
    flops_a_chip = tokens * either(s.steady_rate, s.rate) * s.flops_per_token / s.chips
    usd = price if isinstance(price, Unknown) else price.usd
    hourly = s.chips * usd
    wall_hours = wall if isinstance(wall, Unknown) else wall.seconds / 3600
    interval = wall and wall.summary["suggested_checkpoint_seconds"]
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
        "goodput": wall and wall.summary["goodput"],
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
