"""A slice, named as its vendor names it: `v6e-256`, `v5p-4096`."""

import itertools
import math
from dataclasses import dataclass

from slicewise.spec import limits
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Accelerator, find_accelerator


@dataclass(frozen=True)
class Slice:
    accelerator: Accelerator
    chips: int

    @property
    def torus(self) -> tuple[int, ...]:
        """The chips along each axis of a TPU slice."""
        return tori(self.accelerator)[self.chips]


def parse_slice(name: str, accelerator: Accelerator | None = None) -> Slice:
    """Of an accelerator in the catalogue, unless one is given."""
    family, _, number = name.strip().rpartition("-")
    if not (family and (count := limits.whole(number))):
        raise InputError(f"{name!r} is not a slice's name, such as v6e-256 or v5p-4096")
    accelerator = accelerator or find_accelerator(family)
    # v4 and v5p are named by their cores, two to a chip.
    units = accelerator.name_units_per_chip
    sizes = [chips * units for chips in tori(accelerator)]
    if sizes and count not in sizes:
        nearest = min(sizes, key=lambda size: abs(size - count))
        several = ", and --slices for more chips" * (count > max(sizes))
        raise InputError(f"there is no {name} slice; use {family}-{nearest}{several}")
    limits.check(count // units, limits.CHIPS, f"the number of chips in {name}")
    return Slice(accelerator, count // units)


def tori(chip: Accelerator) -> dict[int, tuple[int, ...]]:
    """For each size of slice that is sold, its shape."""
    shapes: list[tuple[int, ...]] = []
    if chip.torus_axes == 2:
        shapes = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
    elif chip.torus_axes == 3:
        # From 64 chips on, a slice is made of 4x4x4 cubes. The most compact shape comes last.
        cubes = itertools.combinations_with_replacement(range(4, 33, 4), 3)
        shapes = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), *sorted(cubes, key=sum, reverse=True)]
    return {math.prod(shape): shape for shape in shapes if math.prod(shape) <= chip.largest_slice}
