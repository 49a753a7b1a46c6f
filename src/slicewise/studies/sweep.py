"""A sweep, from its settings to its result."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from slicewise.analysis.sweep import read_sweep
from slicewise.analysis.unknown import Unknown
from slicewise.analysis.yardstick import yardstick_for
from slicewise.report.formats import PAGE
from slicewise.report.outputs import study_output
from slicewise.report.sweep import as_document
from slicewise.report.terminal import Terminal
from slicewise.runs.trials import FINISHED, Trial, check_sweep, write_trials
from slicewise.spec import limits
from slicewise.spec.config_file import given_keys
from slicewise.spec.errors import InputError
from slicewise.studies.devices import find_machine, share_out
from slicewise.studies.grid import Grid, read_grid
from slicewise.studies.pool import WORKER_COMMAND, Worker, run_trials
from slicewise.studies.preview import sweep_facts, trials_table
from slicewise.studies.slurm import JobScript, srun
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
    limits.check(devices, limits.SIMULATED_DEVICES, f"--devices {devices}")
    limits.check(parallel, limits.TRIALS if slurm else limits.PROCESSES, f"--parallel {parallel}")
    grid = read_grid(source, overrides)
    folder = study_folder(_folder_name(grid))
    check_sweep(folder)
    page = study_output(folder, "report.html", PAGE)
    trials = make_trials(grid, folder, terminal.progress)
    settled, options = [*FINISHED, "diverged"], []
    if stop_early:
        settled.append("stopped")
        options.append("--stop-early")
    if executable := trials[0].config.compute.executable:
        options.append(f"--executable={executable}")
    left = [trial for trial in trials if trial.outcome().status not in settled]
    if left and isinstance(yardstick := yardstick_for(trials), Unknown):
        raise InputError(yardstick.reason)
    script = JobScript(folder, "sweep", "sweep.json") if left and slurm else None
    # Under Slurm, this machine's devices are not those that the trials will have.
    machine = None if slurm else find_machine(devices, parallel)
    shares = share_out(machine, trials, parallel) if machine else []
    if machine and machine.platform == "cpu":
        options += ["--devices", str(shares[0].devices)]

    terminal.table(*trials_table(trials, left))
    terminal.say()
    terminal.facts(sweep_facts(folder, trials, left, machine, len(shares)))
    if dry_run:
        return as_document(read_sweep(trials), folder).result, None

    with folder.locked():
        write_trials(folder, trials)
        workers = [Worker([str(folder.path), *options], share) for share in shares]
        signal = run_trials(left, workers, terminal) if left and workers else None
        found = read_sweep(trials)
        document = as_document(found, folder)
        if found.finished or not slurm:
            page.write(document.page())
            terminal.say()
            document.show(terminal)
        if script:
            terminal.say("\nSubmit this, with one trial's resources, then give the sweep again:")
            terminal.say(f"  {_write_array(script, left, options, parallel)}")
    return document.result, signal


def _folder_name(grid: Grid) -> str:
    names = [name.rpartition(".")[2] for name in grid.axes if name != "run.seed"]
    usual = "runs/" + re.sub(r"\W+", "-", "-".join(["sweep", *names]))
    return str(given_keys(grid.file, grid.fixed).get("run.dir", usual))


def _write_array(
    script: JobScript, trials: list[Trial], options: list[str], most: int | None
) -> str:
    array = f"array=0-{len(trials) - 1}" + (f"%{most}" if most else "")
    names = ["trials=(", *(f"  {trial.folder.path.name}" for trial in trials), ")"]
    which = '"$folder" --trial "${trials[$SLURM_ARRAY_TASK_ID]}"'
    return script.write(
        [array], *names, " ".join([srun(WORKER_COMMAND), which, *map(shlex.quote, options)])
    )
