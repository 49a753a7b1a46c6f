"""What a sweep says before it starts: its trials, their devices and about how long they take."""

import math

from slicewise.report.tables import Table, duration
from slicewise.report.terminal import amount, plural
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import read_history
from slicewise.runs.trials import Trial
from slicewise.spec.hardware import find_device_kind, usable_cores
from slicewise.studies.devices import Machine
from slicewise.studies.trials import flops_by

_ASSUMED_MFU, _ASSUMED_CORE_FLOPS = 0.4, 25e9


def trials_table(trials: list[Trial], left: list[Trial]) -> Table:
    to_run = {one.folder for one in left}
    rows = [
        [
            *one.values.values(),
            f"{one.config.steps:,}",
            "to run" if one.folder in to_run else "done",
        ]
        for one in trials
    ]
    return Table([*trials[0].values, "Steps", ""], rows)


def sweep_facts(
    folder: RunFolder, trials: list[Trial], left: list[Trial], machine: Machine | None, shares: int
) -> dict[str, str]:
    tokens = amount(sum(trial.config.tokens_by(trial.config.steps) for trial in left))
    flops = sum(map(flops_by, left))
    most = "at most " if any(trial.config.eval.target_loss for trial in left) else ""
    work = f"{plural(len(left), 'trial')}, {most}{tokens} tokens and {flops:.2g} FLOPs"
    facts = {"Sweep": folder.name, "To run": work if left else "nothing"}
    if machine and left:
        each = plural(machine.devices // shares, f"{machine.kind} device")
        facts["Devices"] = f"{each} for a trial, {shares} at a time"
        speed, basis = _speed(trials, machine, shares)
        busy = len(left) / shares / math.ceil(len(left) / shares)  # the last round is not full
        if speed:
            facts["Time"] = (
                f"about {duration(flops / speed / busy / 60)} at {basis}, plus compiling"
            )
    ours = {trial.folder.path for trial in trials}
    if others := sum(file.parent not in ours for file in folder.path.glob("*/run.json")):
        facts["Left out"] = f"{plural(others, 'earlier trial')} here, with other settings or data"
    return facts


def _speed(trials: list[Trial], machine: Machine, shares: int) -> tuple[float, str]:
    """The whole machine's model FLOP/s, or 0 if there is no telling, and what that rests on."""
    histories = [(trial, read_history(trial.folder)) for trial in trials]
    if begun := [(trial, history) for trial, history in histories if len(history.steps)]:
        done = sum(flops_by(trial, int(history.steps[-1])) for trial, history in begun)
        seconds = sum(history.clock[-1] for _, history in begun)
        return shares * done / seconds, "the speed of the trials so far"
    if machine.platform == "cpu":
        basis = f"{_ASSUMED_CORE_FLOPS / 1e9:.0f} GFLOP/s a core"
        return _ASSUMED_CORE_FLOPS * len(usable_cores()), basis
    chip = find_device_kind(machine.kind)
    peak = chip.peak_flops["bfloat16"] / chip.devices_per_chip if chip else 0
    return _ASSUMED_MFU * machine.devices * peak, f"{_ASSUMED_MFU:.0%} MFU"
