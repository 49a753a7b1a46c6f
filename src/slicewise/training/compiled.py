"""The findings of `slicewise compile`."""

from collections.abc import Mapping
from typing import Any

from slicewise.report.terminal import Terminal


def show_compiled(result: Mapping[str, Any], terminal: Terminal) -> None:
    capacity, state = f"{result['capacity_gib']:.0f} GiB", f"{result['state_gib']:,.2f} GiB"
    needed = f"{result['hbm_gib']:,.2f} GiB of" if result["hbm_gib"] else "more than"
    terminal.say(
        f"\n{'Fits' if result['fits'] else 'Does not fit'}: each chip needs {needed} its "
        f"{capacity}, with {state} of weights and optimizer state",
        style="bold",
    )
    if result["host_gib"]:
        terminal.say(f"It also keeps {result['host_gib']:,.2f} GiB in its host's memory")
    for advice in result["advice"]:
        terminal.say(f"  Try {advice}")
    if collectives := result["collectives"]:
        terminal.say()
        terminal.table(("Collective", "Size", "Times", "In a step"), [*map(_row, collectives)])
    terminal.say(f"\nCompiled in {result['compile_seconds']:.0f} s. Nothing was run.")
    if result["saved"]:
        terminal.say(f"To train without compiling, add compute.executable={result['saved']}")


def _row(one: Mapping[str, Any]) -> list[str]:
    name, size = f"{one['network'].upper()} {one['kind']}", one["bytes"]
    return [name, _size(size), f"{one['times_per_step']:,}", _size(size * one["times_per_step"])]


def _size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size} B"
