"""A scaling study: one config at several host counts, here or as jobs for a cluster."""

import shlex
from collections.abc import Sequence
from typing import Any

from slicewise.analysis.comparison import Analysis, compare_systems
from slicewise.analysis.report import analysis_report
from slicewise.intake.request import new_request
from slicewise.launch.supervisor import LaunchOptions, supervise
from slicewise.planning.calibration import add_predictions
from slicewise.planning.slurm import srun
from slicewise.report.outputs import JOB_CONFIG, PAGE, study_output
from slicewise.report.terminal import Terminal, plural
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import read_history
from slicewise.runs.resume import Previous
from slicewise.runs.trials import FINISHED
from slicewise.spec import limits
from slicewise.spec.config import Config
from slicewise.spec.config_file import LENGTHS, dump_config, given_keys, without_nulls
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import usable_cores
from slicewise.spec.mesh import mesh_shape
from slicewise.spec.objectives import plugins_in
from slicewise.studies.slurm import JobScript
from slicewise.studies.trials import (
    error_context,
    read_inputs,
    study_folder,
    trial_key,
)

_STEPS = 20  # enough for a median


def scale(
    source: str | None,
    overrides: Sequence[str],
    counts: list[int],
    strong: bool,
    devices: int,
    slurm: bool,
    terminal: Terminal,
) -> dict[str, Any]:
    limits.check(counts[-1], limits.CHIPS if slurm else limits.PROCESSES, f"--hosts {counts[-1]}")
    limits.check(devices, limits.SIMULATED_DEVICES, f"--devices {devices}")
    keys = given_keys(source, overrides)
    if "compute.executable" in keys:
        raise InputError("compute.executable suits one count of hosts only; leave it out")
    if not keys.keys() & {*LENGTHS, "eval.target_loss"}:
        keys["run.steps"] = _STEPS
    request = new_request(keys)
    base = request.config
    top = study_folder(keys.get("run.dir", "runs/scale"))
    page = study_output(top, "report.html", PAGE)
    grown = {}
    for hosts in counts:
        with error_context(plural(hosts, "host")):
            grown[hosts] = {} if strong else _grown_batch(base, counts[0], hosts)
            config = request.with_keys(grown[hosts]).config
            if not slurm:  # where the devices and the slices are the cluster's
                mesh_shape(config, hosts * devices, config.mesh.slices or hosts)
    # Every run gives its hosts equally many cores, or the smaller ones would have the advantage.
    cores = 0 if slurm else len(usable_cores()) // counts[-1]
    problems = []
    if not (cores or slurm):
        problems.append(
            f"{counts[-1]} hosts outnumber the {plural(len(usable_cores()), 'core')} here, so "
            "they take turns, and the scaling says little of a real cluster."
        )
        terminal.paragraph(problems[0])
    inputs = read_inputs(request, terminal.progress)
    # Times compare only within one study, so a change of any setting starts another.
    code = [one.digest for one in plugins_in(base).values()]
    key = trial_key(base, [*inputs.fingerprints, *code, repr((counts[0], devices, slurm, cores))])
    folder = RunFolder(top.path / f"{'strong' if strong else 'weak'}_{key}")
    runs = {hosts: RunFolder(folder.path / f"hosts-{hosts}") for hosts in counts}
    left = {hosts: f"hosts-{hosts}" for hosts, run in runs.items() if not _is_complete(run)}
    files = {name: study_output(folder, f"{name}.yaml", JOB_CONFIG) for name in left.values()}
    scripts = {name: JobScript(folder, name, f"{name}.yaml") for name in files if slurm}
    # A study that has begun keeps its data's version, so that all runs are scored on one text.
    begun = [Previous(run).config.data.version for run in runs.values() if run.has_steps]
    settled = without_nulls(inputs.keys) | {"data.version": min(begun, default=base.data.version)}
    configs, jobs = {}, []
    with folder.locked():
        for hosts, name in left.items():
            own = settled | grown[hosts] | {"run.dir": str(runs[hosts].path)}
            configs[hosts] = request.with_keys(own).config
            files[name].write(dump_config(configs[hosts]))
        for hosts, name in left.items():
            if slurm:
                train = f'{srun("train")} "$folder/{name}.yaml" "run.dir=$folder/{name}"'
                jobs.append(scripts[name].write([f"nodes={hosts}"], train))
            else:
                pinned = f", with {plural(cores, 'core')} each" if cores else ""
                terminal.say(f"{plural(hosts, 'host')}{pinned}", style="bold")
                options = LaunchOptions(hosts, devices, cores or None)
                supervise([f"{runs[hosts].path}.yaml"], configs[hosts], options, terminal)
                terminal.say()

    complete = [run.name for run in runs.values() if _is_complete(run)]
    found = compare_systems(complete) if complete else Analysis({}, [], [])
    found.problems.extend(problems)
    add_predictions(found)
    document = analysis_report(found)
    if complete:
        page.write(document.page())
        again = shlex.join(["slicewise", "analyze", folder.name])
        document.footer = {"Page": f"{top.name}/report.html", "More options": again}
        document.show(terminal)
    if jobs:
        terminal.say("Submit these, with one host's resources, then give this command again:")
        terminal.say("\n".join(f"  {job}" for job in jobs))
    return document.result | {"dir": str(folder.path), "jobs": jobs}


def host_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    counts = sorted(set(map(limits.whole, words)))
    if len(counts) < 2 or not counts[0]:
        raise InputError(f"--hosts {text} should be two or more host counts, such as 1,2,4")
    return counts


def _grown_batch(base: Config, fewest: int, hosts: int) -> dict[str, int]:
    """The config's batch is that of the fewest hosts."""
    grown = {}
    for key in ("batch_size", "start_batch_size"):
        if size := getattr(base.data, key):
            if size % fewest:
                raise InputError(f"data.{key}={size} should be a multiple of {fewest}")
            grown[f"data.{key}"] = size // fewest * hosts
    return grown


def _is_complete(run: RunFolder) -> bool:
    return any(event.get("status") in FINISHED for event in read_history(run).events)
