"""What a system's accelerator can do and what it costs: the catalogue, and the user's word."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slicewise.analysis.numbers import positive
from slicewise.analysis.system import Maybe, System, Unknown
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Price, precision_name, recognize

_PRECISIONS = ("bfloat16", "float16", "float32", "int8", "fp8")


@dataclass(frozen=True)
class Chip:
    name: Maybe[str]
    peak: Maybe[float]  # bf16 FLOP/s
    precision: Maybe[str]
    peak_in_use: Maybe[float]
    price: Maybe[Price]


class Overrides:
    """Each is by accelerator. A precision may be for all, under the name ''."""

    def __init__(
        self, prices: Mapping[str, Any], peaks: Mapping[str, Any], precisions: Mapping[str, str]
    ) -> None:
        self._prices = {name: _number("--price", name, usd) for name, usd in prices.items()}
        self._peaks = {name: _number("--peak", name, peak) * 1e12 for name, peak in peaks.items()}
        self._precisions = {name: precision_name(kind) for name, kind in precisions.items()}
        for kind in self._precisions.values():
            if kind not in _PRECISIONS:
                raise InputError(f"--precision {kind} should be one of {', '.join(_PRECISIONS)}")

    def check_used(self, systems: Sequence[System]) -> None:
        """A misspelt name would otherwise leave the list price in place, unnoticed."""
        present = sorted({s.accelerator for s in systems if isinstance(s.accelerator, str)})
        for name in filter(None, [*self._prices, *self._peaks, *self._precisions]):
            if not recognize(name) and not any(_means(name, full) for full in present):
                raise InputError(
                    f"{name!r} is not a known accelerator, nor one of these results': "
                    + (", ".join(present) or "they name none")
                )

    def chip(self, system: System) -> Chip:
        full = system.accelerator
        precision = system.precision
        if isinstance(precision, Unknown):
            precision = _find(self._precisions, full) or self._precisions.get("") or precision
        if isinstance(full, Unknown):
            return Chip(full, full, precision, full, _stated_price(system) or full)
        listed = recognize(full)
        hint = _shortest_name(full)
        absent = f"{full} is not in the catalogue; give"
        peaks = dict(listed.peak_flops) if listed else {}
        if peak := _find(self._peaks, full):
            peaks["bfloat16"] = peak
        bf16 = peaks.get("bfloat16") or Unknown(f"{absent} its bf16 TFLOP/s as --peak {hint}=N")
        in_use: Maybe[float] = precision if peaks and isinstance(precision, Unknown) else bf16
        if peaks and isinstance(precision, str) and precision not in ("bfloat16", "float16"):
            in_use = peaks.get(precision) or Unknown(f"{full} has no known peak in {precision}")
        usd = _find(self._prices, full)
        price = Price(usd, "given by --price") if usd else _stated_price(system)
        unpriced = Unknown(f"{absent} its dollars a chip-hour as --price {hint}=N")
        price = price or (listed.price if listed else None)
        return Chip(
            listed.short_name if listed else full, bf16, precision, in_use, price or unpriced
        )


def _stated_price(system: System) -> Price | None:
    cost, chips, minutes = system.stated.get("cost_usd"), system.chips, system.minutes_to_train
    if cost is None or isinstance(chips, Unknown) or isinstance(minutes, Unknown):
        return None
    return Price(float(f"{cost / chips / minutes * 60:.12g}"), "from the table's cost_usd")


def _find(values: Mapping[str, Any], full: Maybe[str]) -> Any:
    named = [value for name, value in values.items() if name and _means(name, full)]
    return named[-1] if named else None


def _means(name: str, full: Maybe[str]) -> bool:
    """`trillium` means "TPU v6e", `gaudi2` "Intel Gaudi2", and `h100` not "H100-PCIe"."""
    if isinstance(full, Unknown):
        return False
    if chip := recognize(name):
        return chip is recognize(full)
    return bool(_words(name)) and set(_words(name)) <= set(_words(full))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _number(option: str, name: str, value: Any) -> float:
    if name and (number := positive(str(value).lstrip("$"))):
        return number
    example = "v6e=2.70" if option == "--price" else "gb200=2500"
    given = f"{name}={value}" if name else value
    raise InputError(f"{option} {given} should be a name and a positive number, as in {example}")


def _shortest_name(full: str) -> str:
    """For a remedy: what the user can type to mean this accelerator."""
    words = _words(full)
    model = next((word for word in words if re.search(r"\d", word)), "")
    return model if _means(model, full) else "-".join(words)
