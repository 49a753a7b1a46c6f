"""A sweep, from its settings to its result."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from slicewise.analysis.sweep import read_sweep
from slicewise.report import sweep as report
from slicewise.report.findings import duration
from slicewise.report.sweep_page import sweep_page
from slicewise.report.terminal import Terminal, amount, counted
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import read_history
from slicewise.runs.trials import FINISHED, Trial, write_trials
from slicewise.spec.config_file import given_keys
from slicewise.spec.hardware import find_device_kind
from slicewise.studies.devices import Machine, find_machine, share_out, usable_cores
from slicewise.studies.grid import Grid, read_grid
from slicewise.studies.pool import Worker, run_trials, worker_command
from slicewise.studies.slurm import srun, write_job
from slicewise.studies.trials import flops_by, make_trials, study_folder

_ASSUMED_MFU, _ASSUMED_CORE_FLOPS = 0.4, 25e9


class Options(NamedTuple):
    devices: int | None = None
    parallel: int | None = None
    stop_early: bool = False
    slurm: bool = False
    dry_run: bool = False


def sweep(
    source: str | None, overrides: Sequence[str], options: Options, terminal: Terminal
) -> tuple[dict[str, Any], int | None]:
    """The result so far, and the signal that stopped the sweep if one did."""
    grid = read_grid(source, overrides)
    folder = study_folder(_folder_name(grid))
    trials = make_trials(grid, folder, terminal.progress)
    settled = (*FINISHED, "diverged", *["stopped"] * options.stop_early)
    left = [trial for trial in trials if trial.outcome().status not in settled]
    # Under Slurm, this machine's devices are not those that the trials will have.
    machine = None if options.slurm else find_machine(options.devices, options.parallel)
    shares = share_out(machine, trials, options.parallel) if machine else []

    report.show_trials(trials, left, terminal)
    terminal.facts(_facts(folder, trials, left, machine, len(shares)))
    if options.dry_run:
        return report.as_result(read_sweep(trials), folder), None

    with folder.locked():
        write_trials(folder, trials)
        signal, flags = None, [folder.path, *["--stop-early"] * options.stop_early]
        if machine and left:
            flags += ["--devices", str(shares[0].devices)] if machine.platform == "cpu" else []
            workers = [Worker(worker_command(*flags), share) for share in shares]
            signal = run_trials(left, workers, terminal)
        found = read_sweep(trials)
        if machine or found.best:
            folder.replace("report.html", sweep_page(found, folder.path.name).encode())
            report.show_sweep(found, folder, terminal)
        if left and not machine:
            submit = _write_array(folder, left, worker_command(*flags), options.parallel)
            terminal.say("\nSubmit this, with one trial's resources, then give the sweep again:")
            terminal.say(f"  {submit}")
    return report.as_result(found, folder), signal


def _folder_name(grid: Grid) -> str:
    names = [name.rpartition(".")[2] for name in grid.axes if name != "run.seed"]
    usual = "runs/" + re.sub(r"\W+", "-", "-".join(["sweep", *names]))
    return str(given_keys(grid.file, grid.fixed).get("run.dir", usual))


def _facts(
    folder: RunFolder, trials: list[Trial], left: list[Trial], machine: Machine | None, shares: int
) -> dict[str, str]:
    facts = {"Sweep": folder.name, "To run": _estimate(trials, left, machine, shares)}
    if machine and left:
        each = counted(machine.devices // shares, f"{machine.kind} device")
        facts["Devices"] = f"{each} for a trial, {shares} at a time"
    ours = {trial.folder.path for trial in trials}
    if others := sum(file.parent not in ours for file in folder.path.glob("*/run.json")):
        facts["Left out"] = f"{counted(others, 'earlier trial')} here, with other settings or data"
    return facts


def _write_array(
    folder: RunFolder, trials: list[Trial], worker: list[str], most: int | None
) -> str:
    array = f"array=0-{len(trials) - 1}" + (f"%{most}" if most else "")
    names = ["trials=(", *(f"  {trial.folder.path.name}" for trial in trials), ")"]
    command = srun(worker) + ' --trial "${trials[$SLURM_ARRAY_TASK_ID]}"'
    return write_job(folder, "sweep", [array], *names, command)


def _estimate(trials: list[Trial], left: list[Trial], machine: Machine | None, shares: int) -> str:
    if not left:
        return "nothing"
    tokens = sum(trial.config.tokens_by(trial.config.steps) for trial in left)
    flops = sum(map(flops_by, left))
    most = "at most " * any(trial.config.eval.target_loss for trial in left)
    text = f"{counted(len(left), 'trial')}, {most}{amount(tokens)} tokens and {flops:.2g} FLOPs"
    if not machine:
        return text
    begun = [(one, h) for one in trials if len((h := read_history(one.folder)).steps)]
    chip = find_device_kind(machine.kind)
    if begun:
        done = sum(flops_by(trial, int(history.steps[-1])) for trial, history in begun)
        speed = shares * done / sum(history.clock[-1] for _, history in begun)
        basis = "the speed of the trials so far"
    elif chip:
        chips = machine.devices / chip.devices_per_chip
        speed, basis = _ASSUMED_MFU * chips * chip.peak_flops["bfloat16"], f"{_ASSUMED_MFU:.0%} MFU"
    elif machine.platform == "cpu":
        speed = _ASSUMED_CORE_FLOPS * len(usable_cores())
        basis = f"{_ASSUMED_CORE_FLOPS / 1e9:.0f} GFLOP/s a core"
    else:
        return text
    busy = len(left) / shares / math.ceil(len(left) / shares)
    return f"{text}\nabout {duration(flops / speed / busy / 60)} at {basis}, plus compiling"
