"""What a system's accelerator can do and what it costs: the catalogue, and the user's word."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from slicewise.analysis.numbers import by_accelerator
from slicewise.analysis.system import System
from slicewise.analysis.unknown import Maybe, Unknown, either
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Price, precision_name, recognize

_PRECISIONS = ("bfloat16", "float16", "float32", "int8", "fp8")


class Chip(NamedTuple):
    name: Maybe[str]
    precision: Maybe[str]
    peak: Maybe[float]  # bf16 FLOP/s
    peak_in_use: Maybe[float]
    price: Maybe[Price]


class Overrides:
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
            if not recognize(name) and not any(_means(name, full) for full in present):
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
    named = [value for name, value in values.items() if _means(name, full)]
    return named[-1] if named else None


def _means(name: str, full: str) -> bool:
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
    return model if _means(model, full) else "-".join(words)
