"""A scaling study: one config at several host counts, here or as jobs for a cluster."""

import shlex
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from slicewise.analysis.study import study
from slicewise.families.resolve import resolve_config
from slicewise.launch.supervisor import Job, supervise
from slicewise.report.analysis import as_result, show_study
from slicewise.report.page import as_page
from slicewise.report.terminal import Terminal, counted
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import read_history
from slicewise.runs.trials import FINISHED
from slicewise.spec.config import Config
from slicewise.spec.config_file import dump_config, given_keys
from slicewise.spec.errors import InputError
from slicewise.spec.mesh import mesh_shape
from slicewise.studies.devices import usable_cores
from slicewise.studies.slurm import srun, write_job
from slicewise.studies.trials import blamed_on, digest, read_inputs, study_folder

_STEPS = 20  # enough for a median


class Options(NamedTuple):
    hosts: list[int]
    strong: bool = False
    devices: int = 1
    slurm: bool = False


def scale(
    source: str | None, overrides: Sequence[str], options: Options, terminal: Terminal
) -> dict[str, Any]:
    keys = given_keys(source, overrides)
    if not keys.keys() & {"run.steps", "run.tokens", "eval.target_loss"}:
        keys["run.steps"] = _STEPS
    base, top = resolve_config(keys), study_folder(keys.get("run.dir", "runs/scale"))
    configs = {hosts: _at(keys, base, hosts, options) for hosts in options.hosts}
    # Every run gives its hosts equally many cores, or the smaller ones would have the advantage.
    cores = 0 if options.slurm else len(usable_cores()) // options.hosts[-1]
    notes = [
        f"{options.hosts[-1]} hosts outnumber the {counted(len(usable_cores()), 'core')} here, so "
        "they take turns, and the scaling says little of a real cluster."
    ] * (not cores and not options.slurm)
    vocab_size, contents = read_inputs(base, terminal.progress)
    # Times compare only within one study, so a change of any setting starts another.
    same = [*contents, repr((options.hosts[0], options.devices, options.slurm, cores))]
    name = f"{'strong' if options.strong else 'weak'}_{digest(base, same)}"
    folder, jobs = RunFolder(top.path / name), []
    runs = {hosts: RunFolder(folder.path / f"hosts-{hosts}") for hosts in configs}
    for note in notes:
        terminal.paragraph(note)
    with folder.locked():
        for hosts, run in runs.items():
            if _is_complete(run):
                continue
            config = configs[hosts].replace("run", dir=str(run.path))
            config = config.replace("model", vocab_size=vocab_size)
            folder.replace(f"{run.path.name}.yaml", dump_config(config).encode())
            if options.slurm:
                train = srun([sys.executable, "-m", "slicewise", "train", f"{run.path}.yaml"])
                jobs.append(write_job(folder, run.path.name, [f"nodes={hosts}"], train))
            else:
                pinned = f", with {counted(cores, 'core')} each" * bool(cores)
                terminal.say(f"\n{counted(hosts, 'host')}{pinned}", style="bold")
                job = Job(hosts=hosts, devices=options.devices, cores=cores or None)
                supervise([f"{run.path}.yaml"], config, job, terminal)
    result: dict[str, Any] = {"systems": [], "comparisons": [], "findings": [], "problems": []}
    if complete := [run.name for run in runs.values() if _is_complete(run)]:
        found = study(complete)
        found.problems.extend(notes)
        top.replace("report.html", as_page(found).encode())
        terminal.say()
        show_study(found, terminal)
        terminal.say()
        again = shlex.join(["slicewise", "analyze", folder.name])
        terminal.facts({"Page": f"{top.name}/report.html", "More options": again})
        result = as_result(found)
    if jobs:
        terminal.say("Submit these, with one host's resources, then give this command again:")
        terminal.say("\n".join(f"  {job}" for job in jobs))
    return result | {"dir": str(folder.path), "jobs": jobs}


def host_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    counts = sorted({int(word) if word.isdecimal() else 0 for word in words})
    if len(counts) < 2 or not counts[0]:
        raise InputError(f"--hosts {text} should be two or more host counts, such as 1,2,4")
    return counts


def _at(keys: dict[str, Any], base: Config, hosts: int, options: Options) -> Config:
    """In weak scaling, the config's batch is that of the fewest hosts."""
    grown, fewest = {}, options.hosts[0]
    with blamed_on(counted(hosts, "host")):
        for key in () if options.strong else ("batch_size", "start_batch_size"):
            if size := getattr(base.data, key):
                if size % fewest:
                    raise InputError(f"data.{key}={size} should be a multiple of {fewest}")
                grown[f"data.{key}"] = size // fewest * hosts
        config = resolve_config(keys, grown)
        if not options.slurm:  # where the devices and the slices are the cluster's
            mesh_shape(config, hosts * options.devices, config.mesh.slices or hosts)
    return config


def _is_complete(run: RunFolder) -> bool:
    return any(event.get("status") in FINISHED for event in read_history(run).events)
