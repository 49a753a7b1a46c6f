"""Slices of one accelerator: what each device has, and the links that each mesh axis gets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import psutil

from slicewise.spec.axes import MESH_AXES
from slicewise.spec.cluster import tori
from slicewise.spec.hardware import Accelerator, usable_cores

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
    def memory(self) -> float:
        """Of a device."""
        return self.chip.memory / self.chip.devices_per_chip

    @property
    def host_memory(self) -> float:
        """A device's share of it, taken low: the catalogue doesn't have it."""
        return min(3 * self.chip.memory, 100e9) / self.chip.devices_per_chip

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
    count = devices * slices
    share = (cores or len(usable_cores())) / count
    chip = Accelerator(
        name="cpu",
        device_kinds=("cpu",),
        devices_per_chip=1,
        peak_flops=dict.fromkeys(("bfloat16", "float32"), _CORE_FLOPS * share),
        memory=psutil.virtual_memory().total // count,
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
