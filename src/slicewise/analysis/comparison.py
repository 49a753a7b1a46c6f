"""A whole analysis: systems in series, and accelerators compared."""

import difflib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from slicewise.analysis.critical_batch import crossing, fit_critical_batch
from slicewise.analysis.inputs import read_systems
from slicewise.analysis.measures import ChipOptions, Row, measure, scale
from slicewise.analysis.system import System
from slicewise.analysis.values import Unknown
from slicewise.spec.errors import InputError

EQUAL_PEAKS = 1.1  # clusters come in steps, so peaks within this ratio count as equal


class Member(NamedTuple):
    system: System
    row: Row  # with None for what is unknown, and the reasons under "unknown"


@dataclass(frozen=True)
class Analysis:
    series: dict[str, list[Member]]  # each in order of size
    comparisons: list[Row]
    problems: list[str]

    @property
    def rows(self) -> list[Row]:
        return [member.row for members in self.series.values() for member in members]


def compare_systems(
    paths: Sequence[str | os.PathLike[str]],
    bases: Sequence[str] = (),
    chip_options: ChipOptions | None = None,
    target_loss: float | None = None,
) -> Analysis:
    chip_options = chip_options or ChipOptions()
    if target_loss is not None and not 0 < target_loss < math.inf:
        raise InputError(f"--target-loss {target_loss} should be a positive number")
    systems, problems = read_systems(paths, target_loss)
    chip_options.check_used(systems)
    if target_loss and any(system.source != "run" for system in systems):
        problems.append("--target-loss applies to run folders; logs and tables keep their own.")
    chosen = [system for name in bases for system in _named(name, systems)]

    groups: dict[tuple[Any, ...], list[Member]] = {}
    for system in systems:
        row = measure(system, chip_options.chip(system))
        groups.setdefault(_series_key(system, row), []).append(Member(system, row))
    series: dict[str, list[Member]] = {}
    for members in sorted(groups.values(), key=lambda members: _title(members[0])):
        members.sort(key=lambda member: _size(member.system))
        alike = [member.system for member in members]
        title, base = _title(members[0]), _base(alike, chosen)
        if same_title := sum(_title(others[0]) == title for others in series.values()):
            title += f" ({same_title + 1})"
        fit = _critical_batch(alike, base)
        series[title] = []
        for system, row in members:
            row = {"name": system.name, "series": title} | row | scale(system, base, alike)
            row |= fit | {"task": system.task}
            series[title].append(Member(system, _plain(row)))
    comparisons = [one for pair in combinations(series.values(), 2) for one in _compare(*pair)]
    return Analysis(series, comparisons, problems)


def _series_key(system: System, row: Row) -> tuple[Any, ...]:
    names = (row["benchmark"], row["accelerator"], system.submitter, system.round)
    # Outside a table, a system that doesn't say what it is can't be shown to be like any other.
    alone = system.source != "csv" and not all(names[:2])
    folded = (name.casefold() if isinstance(name, str) else None for name in names)
    return (*folded, system.variant, system.path if alone else None)


def _title(member: Member) -> str:
    benchmark = member.row["benchmark"] or "an unknown model"
    title = f"{benchmark} on {member.row['accelerator'] or 'an unknown accelerator'}"
    origin = f"{member.system.submitter} {member.system.round}".strip()
    return f"{title}, {origin}" if origin else title


def _size(system: System) -> tuple[float, float, str]:
    return system.chips or math.inf, system.global_batch or math.inf, system.name


def _named(name: str, systems: list[System]) -> list[System]:
    """One system may have results for several benchmarks. A path tells equal names apart."""
    path = os.path.abspath(os.path.expanduser(name))
    found = [system for system in systems if system.name == name] or [
        system
        for system in systems
        if system.name.casefold() == name.casefold()
        or (system.source != "csv" and path in (system.path, os.path.dirname(system.path)))
    ]
    if not found:
        near = difflib.get_close_matches(name, {system.name for system in systems}, 3, cutoff=0)
        raise InputError(f"--base {name} is not among the systems; the nearest: {', '.join(near)}")
    return found


def _base(systems: list[System], chosen: list[System]) -> System:
    """The smallest system that has the most to be measured against, unless one was named."""
    named = [system for system in systems if any(system is one for one in chosen)]
    if len(named) > 1:
        both = " and ".join(f"{system.name} in {system.path}" for system in named[:2])
        raise InputError(f"--base means two systems of one series, {both}; give one, or its path")
    return min(named or systems, key=lambda s: (not s.chips, not s.minutes_to_train, not s.rate))


def _critical_batch(systems: list[System], base: System) -> Row:
    """From the best system of each batch size, among those that have the base's target."""
    steps: dict[int, float] = {}
    for system in systems:
        batch, progress = system.global_batch, system.progress_to_train
        if system.source == "run" and system.target_loss and progress:
            curve = [(point.tokens, point.loss) for point in system.curves["evaluation"]]
            progress = crossing(curve, system.target_loss)
        alike = (system.goal, system.unit) == (base.goal, base.unit)
        if alike and batch and progress and not system.is_ramped:
            steps[batch] = min(steps.get(batch, math.inf), progress / batch)
    fit = fit_critical_batch(steps)
    return {
        "critical_batch_size": fit and fit.critical,
        "critical_batch_range": fit and [fit.low, fit.high],
    }


def _plain(row: Row) -> Row:
    reasons = {key: value.reason for key, value in row.items() if isinstance(value, Unknown)}
    return row | dict.fromkeys(reasons) | {"unknown": reasons}


def comparable(row: Row) -> bool:
    return all(row[key] for key in ("benchmark", "minutes_to_train", "cost_usd", "peak_flops"))


def _compare(first: list[Member], second: list[Member]) -> Iterator[Row]:
    """Systems that train the same thing, on different accelerators of equal total peak."""
    for one, other in ((a, b) for a in first for b in second):
        rows = (one.row, other.row)
        if not all(map(comparable, rows)):
            continue
        cheaper, dearer = sorted(rows, key=lambda row: row["cost_usd"])
        peak_ratio = dearer["peak_flops"] / cheaper["peak_flops"]
        if (
            cheaper["benchmark"].casefold() == dearer["benchmark"].casefold()
            and one.system.goal == other.system.goal
            and cheaper["accelerator"].casefold() != dearer["accelerator"].casefold()
            and 1 / EQUAL_PEAKS <= peak_ratio <= EQUAL_PEAKS
        ):
            cost_ratio = dearer["cost_usd"] / cheaper["cost_usd"]
            tokens = (cheaper["tokens_per_dollar"], dearer["tokens_per_dollar"])
            yield {
                "benchmark": cheaper["benchmark"],
                "cheaper": cheaper["name"],
                "dearer": dearer["name"],
                "cheaper_series": cheaper["series"],
                "dearer_series": dearer["series"],
                "cost_ratio": cost_ratio,
                "saving": 1 - 1 / cost_ratio,
                "time_ratio": dearer["minutes_to_train"] / cheaper["minutes_to_train"],
                "peak_ratio": peak_ratio,
                "tokens_per_dollar_ratio": tokens[0] / tokens[1] if all(tokens) else None,
            }
