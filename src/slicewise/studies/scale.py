"""A scaling study: one config at several host counts, here or as jobs for a cluster."""

import shlex
import sys
from collections.abc import Sequence
from typing import Any

from slicewise.analysis.study import Study, study
from slicewise.families.resolve import resolve_config
from slicewise.launch.supervisor import Job, supervise
from slicewise.planning.measured import add_predictions
from slicewise.report.analysis import as_document
from slicewise.report.terminal import Terminal, counted
from slicewise.runs.folder import RunFolder
from slicewise.runs.history import read_history
from slicewise.runs.trials import FINISHED
from slicewise.spec.config import Config
from slicewise.spec.config_file import dump_config, given_keys
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import usable_cores
from slicewise.spec.mesh import mesh_shape
from slicewise.studies.slurm import srun, write_job
from slicewise.studies.trials import blamed_on, digest, read_inputs, study_folder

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
    keys = given_keys(source, overrides)
    if not keys.keys() & {"run.steps", "run.tokens", "eval.target_loss"}:
        keys["run.steps"] = _STEPS
    base, top = resolve_config(keys), study_folder(keys.get("run.dir", "runs/scale"))
    configs = {}
    for hosts in counts:
        with blamed_on(counted(hosts, "host")):
            grown = {} if strong else _grown_batch(base, counts[0], hosts)
            config = configs[hosts] = resolve_config(keys, grown)
            if not slurm:  # where the devices and the slices are the cluster's
                mesh_shape(config, hosts * devices, config.mesh.slices or hosts)
    # Every run gives its hosts equally many cores, or the smaller ones would have the advantage.
    cores, problems = 0 if slurm else len(usable_cores()) // counts[-1], []
    if not (cores or slurm):
        problems.append(
            f"{counts[-1]} hosts outnumber the {counted(len(usable_cores()), 'core')} here, so "
            "they take turns, and the scaling says little of a real cluster."
        )
        terminal.paragraph(problems[0])
    vocab_size, contents = read_inputs(base, terminal.progress)
    # Times compare only within one study, so a change of any setting starts another.
    name = digest(base, [*contents, repr((counts[0], devices, slurm, cores))])
    folder, jobs = RunFolder(top.path / f"{'strong' if strong else 'weak'}_{name}"), []
    runs = {hosts: RunFolder(folder.path / f"hosts-{hosts}") for hosts in counts}
    with folder.locked():
        for hosts, run in runs.items():
            if _is_complete(run):
                continue
            config = configs[hosts].replace("run", dir=str(run.path))
            config, file = config.replace("model", vocab_size=vocab_size), f"{run.path}.yaml"
            folder.replace(f"{run.path.name}.yaml", dump_config(config).encode())
            if slurm:
                train = srun([sys.executable, "-m", "slicewise", "train", file])
                jobs.append(write_job(folder, run.path.name, [f"nodes={hosts}"], train))
            else:
                pinned = f", with {counted(cores, 'core')} each" if cores else ""
                terminal.say(f"{counted(hosts, 'host')}{pinned}", style="bold")
                supervise([file], config, Job(hosts, devices, cores or None), terminal)
                terminal.say()

    complete = [run.name for run in runs.values() if _is_complete(run)]
    found = study(complete) if complete else Study({}, [], [])
    found.problems.extend(problems)
    add_predictions(found)
    document = as_document(found)
    if complete:
        top.replace("report.html", document.page().encode())
        again = shlex.join(["slicewise", "analyze", folder.name])
        document.footer = {"Page": f"{top.name}/report.html", "More options": again}
        document.show(terminal)
    if jobs:
        terminal.say("Submit these, with one host's resources, then give this command again:")
        terminal.say("\n".join(f"  {job}" for job in jobs))
    return document.result | {"dir": str(folder.path), "jobs": jobs}


def host_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    counts = sorted({int(word) if word.isdecimal() else 0 for word in words})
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
