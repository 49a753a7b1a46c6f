"""The catalogue of accelerators, and utilization measured against it."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from slicewise.spec.errors import InputError

_ALIASES = {"trillium": "v6e", "v5litepod": "v5e", "ironwood": "v7x", "7x": "v7x"}


@dataclass(frozen=True)
class Accelerator:
    """One chip. Rates are per second, and sizes are in bytes."""

    name: str
    device_kinds: tuple[str, ...]  # as JAX reports them
    devices_per_chip: int
    peak_flops: dict[str, float]  # for each precision with a published peak
    memory: int
    memory_bandwidth: float
    torus_axes: int  # 0 where a switch joins the chips
    largest_slice: int
    name_units_per_chip: int

    def utilization(self, flops_per_second: float, devices: int, precision: str) -> float | None:
        """MFU against the precision in use, and EMFU against bfloat16."""
        if precision not in self.peak_flops:
            return None
        return flops_per_second / (self.peak_flops[precision] * devices / self.devices_per_chip)


@cache
def catalogue() -> dict[str, Accelerator]:
    text = files(__package__).joinpath("accelerators.csv").read_text("utf-8")
    return {row["name"]: _accelerator(row) for row in csv.DictReader(text.splitlines())}


def find_accelerator(name: str) -> Accelerator:
    """By the part of a slice's name before the dash: `v6e`, `trillium`, `h100`."""
    short = {key.removeprefix("tpu-").partition("-")[0]: chip for key, chip in catalogue().items()}
    wanted = name.lower().removeprefix("tpu").lstrip("-")
    if chip := short.get(_ALIASES.get(wanted, wanted)):
        return chip
    raise InputError(f"{name!r} is not a known accelerator; use one of {', '.join(short)}")


def find_device_kind(kind: str) -> Accelerator | None:
    return next((chip for chip in catalogue().values() if kind in chip.device_kinds), None)


def _accelerator(row: dict[str, str]) -> Accelerator:
    peaks = {"bfloat16": row["bf16_tflops"], "int8": row["int8_tops"], "fp8": row["fp8_tflops"]}
    return Accelerator(
        name=row["name"],
        device_kinds=tuple(row["jax_device_kind"].split("|")),
        devices_per_chip=int(row["jax_devices_per_chip"]),
        peak_flops={precision: float(peak) * 1e12 for precision, peak in peaks.items() if peak},
        memory=int(row["hbm_size"]) * {"GiB": 2**30, "GB": 10**9}[row["hbm_unit"]],
        memory_bandwidth=float(row["hbm_GBps"]) * 1e9,
        torus_axes=int(row["torus_dims"]),
        largest_slice=int(row["max_slice_or_domain_chips"] or row["pod_chips"]),
        name_units_per_chip=int(row["slice_name_units_per_chip"] or 1),
    )
