"""The clusters that a user names, with their own hardware and prices, and each one's links."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from slicewise.analysis.numbers import Cell, positive, read_number
from slicewise.analysis.sheet import Form, read_sheet
from slicewise.spec import hardware
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.cluster import parse_slice, tori
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Accelerator, Price

# One core of an AMD Zen 3 in float32, until a run on the user's own CPU says better.
_CORE_FLOPS, _CORE_BANDWIDTH, _COPY_BANDWIDTH = 100e9, 8e9, 2e9


@dataclass(frozen=True)
class Cluster:
    chip: Accelerator
    chips: int  # in a slice
    slices: int = 1

    @property
    def name(self) -> str:
        return f"{self.chip.short_name}-{self.chips * self.chip.name_units_per_chip}"

    def __str__(self) -> str:
        return f"{self.slices} x {self.name}" if self.slices > 1 else self.name

    @property
    def devices(self) -> int:
        """In a slice."""
        return self.chips * self.chip.devices_per_chip

    @property
    def is_cpu(self) -> bool:
        return self.chip.name == "cpu"

    def peak(self, precision: str) -> float:
        """Of a device. In float32 a TPU takes six bf16 passes, and a GPU its plain cores."""
        slower = (6 if self.chip.torus_axes else 15) if precision == "float32" else 1
        peaks = self.chip.peak_flops
        return peaks.get(precision, peaks["bfloat16"] / slower) / self.chip.devices_per_chip

    @property
    def host_bandwidth(self) -> float:
        """Of a device. Assumed: half the rate of PCIe 4.0, or of 5.0 for the faster chips."""
        fast = self.chip.peak_flops["bfloat16"] > 900e12
        return (32e9 if fast else 16e9) / self.chip.devices_per_chip

    @cached_property
    def _torus(self) -> tuple[int, ...]:
        return tori(self.chip).get(self.chips, (self.chips,))

    def links(self, mesh: Mapping[str, int]) -> dict[str, float]:
        """The links that each ICI axis sends on. The inner axes take the torus's sides first.

        A whole side that wraps around is a ring, used both ways. An axis that has only every n-th
        chip of a side shares its links with n - 1 others.
        """
        torus, found = self._torus, {}
        left = list(torus)
        for axis in reversed(MESH_AXES if self.chip.torus_axes else ()):
            if (degree := mesh.get(axis, 1)) == 1 or axis.startswith("dcn_"):
                continue
            links = 0.0
            for side in sorted(range(len(torus)), key=lambda side: left[side] != degree):
                if (taken := math.gcd(degree, left[side])) > 1:
                    wraps = self.chips >= 64 if len(torus) == 3 else torus[side] == 16
                    links += (1 + (wraps and taken == left[side])) * left[side] / torus[side]
                    left[side], degree = left[side] // taken, degree // taken
            found[axis] = links or 1.0
        return found


def cpu_cluster(devices: int, slices: int = 1, cores: int | None = None) -> Cluster:
    """Simulated devices, which share one machine."""
    count, memory = devices * slices, 2**34
    with suppress(AttributeError, ValueError):  # not on Windows
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = (cores or len(hardware.usable_cores())) / count
    chip = Accelerator(
        name="cpu",
        device_kinds=("cpu",),
        devices_per_chip=1,
        peak_flops=dict.fromkeys(("bfloat16", "float32"), _CORE_FLOPS * share),
        memory=memory // count,
        memory_bandwidth=_CORE_BANDWIDTH * share,
        tile=8,
        torus_axes=0,
        link_bandwidth=_COPY_BANDWIDTH * share,
        dcn_bandwidth=_COPY_BANDWIDTH * share,
        largest_slice=devices,
        name_units_per_chip=1,
        price=None,
    )
    return Cluster(chip, devices, slices)


_NEEDED = ("bf16_tflops", "hbm_size", "hbm_GBps", "max_slice_or_domain_chips")
_WHOLE = ("torus_dims", "max_slice_or_domain_chips", "mxu_size")
_REAL = (
    *("bf16_tflops", "int8_tops", "fp8_tflops", "hbm_size", "hbm_GBps", "dcn_Gbps_per_chip"),
    *("link_GBps_one_way_per_link", "link_GBps_one_way_all_links", "usd_per_chip_hour"),
)
_FORM = Form(
    ("name", "hbm_unit"),
    _WHOLE,
    [column.lower() for column in _REAL],
    [["name"], [column.lower() for column in (*_REAL, *_WHOLE)]],
    f"a table of hardware needs the column name, and any of {', '.join(_REAL + _WHOLE)}",
)
_NEW = {"hbm_unit": "GB", "torus_dims": "0", "jax_devices_per_chip": "1"}


class Market:
    """The catalogue, under a user's file of hardware and then their prices."""

    def __init__(self, file: Any = None, prices: Mapping[str, Any] | None = None) -> None:
        self.chips = hardware.catalogue() | {"cpu": cpu_cluster(1).chip}
        if file:
            path = Path(os.path.expanduser(file))
            sheet = read_sheet(path, _FORM)
            for line, record in sheet.records:
                chip = self._changed(path, line, record, sheet.mark)
                self.chips[chip.name] = chip
        for name, usd in (prices or {}).items():
            if not (name and (number := positive(str(usd).lstrip("$")))):
                raise InputError(f"--price {name}={usd} should be a name and dollars: v6e=2.70")
            chip = self.find(name) or hardware.find_accelerator(name)
            self.chips[chip.name] = replace(chip, price=Price(number, "given by --price"))

    def find(self, name: str) -> Accelerator | None:
        listed = hardware.recognize(name)
        return self.chips.get(name.strip().lower()) or (listed and self.chips[listed.name])

    def cluster(self, name: str, slices: int) -> Cluster:
        family, _, number = name.strip().lower().rpartition("-")
        if family == "cpu" and number.isdecimal() and int(number):
            simulated = cpu_cluster(int(number), slices)
            return replace(simulated, chip=replace(simulated.chip, price=self.chips["cpu"].price))
        target = parse_slice(name, self.chips.get(family))
        chip = self.chips[target.accelerator.name]
        if target.chips > (most := chip.largest_slice):
            hosts = -(-target.chips // most) * slices
            raise InputError(
                f"a slice of {family} has {most} chips; use --on {family}-{most} --slices {hosts}"
            )
        return Cluster(chip, target.chips, slices)

    def _changed(self, path: Path, line: int, record: dict[str, str], mark: str) -> Accelerator:
        """A listed accelerator keeps what the row leaves empty."""
        if not (name := record.get("name", "").lower()):
            raise InputError(f"{path}: line {line} has no name; give the accelerator's")
        rows, listed = hardware.catalogue_rows(), hardware.recognize(name)
        blank = dict.fromkeys(next(iter(rows.values())), "")
        row = dict(rows[listed.name]) if listed else blank | _NEW | {"name": name}
        for column in (*_REAL, *_WHOLE):
            if text := record.get(column.lower()):
                cell = Cell(line, column, text, column in _WHOLE)
                value = 0 if (column, text) == ("torus_dims", "0") else read_number(cell, mark)
                if value is None or (column == "torus_dims" and value not in (0, 2, 3)):
                    wanted = "0, 2 or 3" if column == "torus_dims" else "a positive number"
                    raise InputError(f"{path}: {cell} should be {wanted}")
                row[column] = str(int(value) if cell.whole else value)
        unit = record.get("hbm_unit", row["hbm_unit"])
        row["hbm_unit"] = {"gb": "GB", "gib": "GiB"}.get(unit.lower(), "")
        if not row["hbm_unit"]:
            raise InputError(f"{path}: hbm_unit is {unit!r} in line {line}; use GB or GiB")
        link = "link_GBps_one_way_" + ("all_links" if row["torus_dims"] == "0" else "per_link")
        row["max_slice_or_domain_chips"] = row["max_slice_or_domain_chips"] or row["pod_chips"]
        if missing := [column for column in (*_NEEDED, link) if not row[column]]:
            raise InputError(
                f"{path}: the catalogue lacks {name}'s {', '.join(missing)}; give them"
            )
        chip = hardware.accelerator_from(row)
        if chip.price and "usd_per_chip_hour" in record:
            return replace(chip, price=Price(chip.price.usd, f"from {path.name}"))
        return chip
