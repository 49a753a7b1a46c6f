"""A sweep, from its settings to its result."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from slicewise.analysis.sweep import read_sweep
from slicewise.report.sweep import as_document
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import FINISHED, Trial, write_trials
from slicewise.spec.config_file import given_keys
from slicewise.studies.devices import find_machine, share_out
from slicewise.studies.grid import Grid, read_grid
from slicewise.studies.pool import Worker, run_trials
from slicewise.studies.preview import sweep_facts, trials_table
from slicewise.studies.slurm import srun, write_job
from slicewise.studies.trials import make_trials, study_folder


def sweep(
    source: str | None,
    overrides: Sequence[str],
    terminal: Terminal,
    *,
    devices: int | None,
    parallel: int | None,
    stop_early: bool,
    slurm: bool,
    dry_run: bool,
) -> tuple[dict[str, Any], int | None]:
    """The result so far, and the signal that stopped the sweep if one did."""
    grid = read_grid(source, overrides)
    folder = study_folder(_folder_name(grid))
    trials = make_trials(grid, folder, terminal.progress)
    settled = [*FINISHED, "diverged"]
    worker = [sys.executable, "-m", "slicewise.studies.worker", str(folder.path)]
    if stop_early:
        settled.append("stopped")
        worker.append("--stop-early")
    left = [trial for trial in trials if trial.outcome().status not in settled]
    # Under Slurm, this machine's devices are not those that the trials will have.
    machine = None if slurm else find_machine(devices, parallel)
    shares = share_out(machine, trials, parallel) if machine else []
    if machine and machine.platform == "cpu":
        worker += ["--devices", str(shares[0].devices)]

    terminal.table(*trials_table(trials, left))
    terminal.say()
    terminal.facts(sweep_facts(folder, trials, left, machine, len(shares)))
    if dry_run:
        return as_document(read_sweep(trials), folder).result, None

    with folder.locked():
        write_trials(folder, trials)
        workers = [Worker(worker, share) for share in shares]
        signal = run_trials(left, workers, terminal) if left and workers else None
        document = as_document(read_sweep(trials), folder)
        if document.result["best"] or not slurm:
            folder.replace("report.html", document.page().encode())
            terminal.say()
            document.show(terminal)
        if left and slurm:
            terminal.say("\nSubmit this, with one trial's resources, then give the sweep again:")
            terminal.say(f"  {_write_array(folder, left, worker, parallel)}")
    return document.result, signal


def _folder_name(grid: Grid) -> str:
    names = [name.rpartition(".")[2] for name in grid.axes if name != "run.seed"]
    usual = "runs/" + re.sub(r"\W+", "-", "-".join(["sweep", *names]))
    return str(given_keys(grid.file, grid.fixed).get("run.dir", usual))


def _write_array(
    folder: RunFolder, trials: list[Trial], worker: list[str], most: int | None
) -> str:
    array = f"array=0-{len(trials) - 1}" + (f"%{most}" if most else "")
    names = ["trials=(", *(f"  {trial.folder.path.name}" for trial in trials), ")"]
    command = srun(worker) + ' --trial "${trials[$SLURM_ARRAY_TASK_ID]}"'
    return write_job(folder, "sweep", [array], *names, command)
