"""The clusters that a user can name: the catalogue, under their own hardware and prices."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slicewise.analysis.sheet import Form, read_sheet
from slicewise.analysis.values import Unknown, by_accelerator
from slicewise.planning.clusters import Cluster, cpu_cluster
from slicewise.spec import hardware, limits
from slicewise.spec.cluster import parse_slice
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Accelerator, Price

_WHOLE = ("torus_dims", "max_slice_or_domain_chips", "mxu_size")
_REAL = (
    *("bf16_tflops", "int8_tops", "fp8_tflops", "hbm_size", "hbm_GBps", "dcn_Gbps_per_chip"),
    *("link_GBps_one_way_per_link", "link_GBps_one_way_all_links", "usd_per_chip_hour"),
)
_FORM = Form(
    texts=("name", "hbm_unit"),
    whole=_WHOLE,
    real=_REAL,
    needed=[["name"], _REAL + _WHOLE],
    remedy=f"a table of hardware needs the column name, and any of {', '.join(_REAL + _WHOLE)}",
    may_be_none=["torus_dims"],
)
_NEEDED = ("bf16_tflops", "hbm_size", "hbm_GBps", "max_slice_or_domain_chips")  # of a new one
_USUAL = {"hbm_unit": "GB", "torus_dims": 0, "jax_devices_per_chip": 1}


class Market:
    def __init__(self, file: Any = None, prices: Mapping[str, Any] | None = None) -> None:
        self.chips = hardware.catalogue() | {"cpu": cpu_cluster(1).chip}
        for line, row in read_sheet(file, _FORM).rows.items() if file else ():
            try:
                chip = _accelerator(row, os.path.basename(file))
            except InputError as error:
                raise InputError(f"{file}, line {line}: {error}") from None
            self.chips[chip.name] = chip
        for name, usd in by_accelerator("--price", prices).items():
            chip = self.find(name) or hardware.find_accelerator(name)
            self.chips[chip.name] = replace(chip, price=Price(usd, "given by --price"))

    def find(self, name: str) -> Accelerator | None:
        listed = hardware.recognize(name)
        return self.chips.get(listed.name if listed else _own_name(name))

    def cluster(self, name: str, slices: int) -> Cluster:
        family = name.strip().lower().rpartition("-")[0]
        target = parse_slice(name, self.chips.get(_own_name(family)))
        chip = self.chips[target.accelerator.name]
        limits.check(
            target.chips * slices, limits.CHIPS, f"the number of chips in {slices} x {name}"
        )
        if family == "cpu":
            simulated = cpu_cluster(target.chips, slices)
            return replace(simulated, chip=replace(simulated.chip, price=chip.price))
        if target.chips > (most := chip.largest_slice):
            hosts = -(-target.chips // most) * slices
            raise InputError(
                f"a slice of {family} has {most} chips; use --on {family}-{most} --slices {hosts}"
            )
        return Cluster(chip, target.chips, slices)


def _own_name(name: str) -> str:
    """With no dash, after which a name is cut short: h100-pcie would pass for the listed h100."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _accelerator(given: dict[str, Any], file_name: str) -> Accelerator:
    """A listed accelerator keeps what the row leaves empty."""
    if unread := [value for value in given.values() if isinstance(value, Unknown)]:
        raise InputError(unread[0].reason)
    if not (name := given.pop("name", "")):
        raise InputError("the row has no name; give the accelerator's")
    listed = hardware.recognize(name)
    usual = hardware.catalogue_rows()[listed.name] if listed else _USUAL | {"name": _own_name(name)}
    row: dict[str, Any] = defaultdict(str, {**usual, **given})

    if not (unit := {"gb": "GB", "gib": "GiB"}.get(row["hbm_unit"].lower())):
        raise InputError(f"hbm_unit is {row['hbm_unit']!r}; use GB or GiB")
    if (sides := int(row["torus_dims"])) not in (0, 2, 3):
        raise InputError(f"torus_dims is {sides}; use 2 or 3, or 0 for chips on a switch")
    link = "link_GBps_one_way_" + ("per_link" if sides else "all_links")
    if missing := [column for column in (link, *(() if listed else _NEEDED)) if not row[column]]:
        raise InputError(f"the catalogue lacks {name}'s {', '.join(missing)}; give them")
    chip = hardware.accelerator_from(row | {"hbm_unit": unit})
    limits.check(chip.largest_slice, limits.CHIPS, "max_slice_or_domain_chips")
    if usd := given.get("usd_per_chip_hour"):
        return replace(chip, price=Price(usd, f"from {file_name}"))
    return chip
