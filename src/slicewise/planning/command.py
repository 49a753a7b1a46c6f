"""`slicewise plan`, from its arguments to its report and the files that it writes."""

import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slicewise.data.sources import BUILT_IN
from slicewise.planning.jobset import PodOptions, launch_jobset
from slicewise.planning.launch import Launch, as_words, launch_of
from slicewise.planning.pins import freed, freeing, on_pins, pinned_keys
from slicewise.planning.plan import (
    NothingFits,
    Plan,
    PlanOptions,
    make_plan,
)
from slicewise.planning.report import plan_report
from slicewise.planning.search import Keys
from slicewise.planning.sizing import Sizing
from slicewise.planning.sizing_question import LawOptions, asks_for_a_model, read_question
from slicewise.planning.sizing_report import sizing_findings, sizing_report
from slicewise.planning.slurm import launch_script
from slicewise.report.outputs import JOBSET, LAUNCH_SCRIPT, LAYOUT, PAGE, AnyPath, Outputs
from slicewise.report.page import Report
from slicewise.spec.config_file import ConfigSource, Overrides, given_keys
from slicewise.spec.errors import InputError
from slicewise.spec.plugins import plugin_files


@dataclass
class PlanFiles:
    """The files to write, each named by the option of that name."""

    yaml: AnyPath | None = None
    html: AnyPath | None = None
    slurm: AnyPath | None = None
    jobset: AnyPath | None = None
    pods: PodOptions = field(default_factory=PodOptions)

    def __post_init__(self) -> None:
        if self.jobset:
            self.pods.check()
        elif given := [name for name, value in vars(self.pods).items() if value]:
            raise InputError(f"--{given[0].replace('_', '-')} is for a JobSet; add --jobset FILE")


def plan(
    source: ConfigSource,
    overrides: Overrides,
    options: PlanOptions,
    asked: LawOptions,
    files: PlanFiles,
    waiting: Callable[[str], Any] = nullcontext,
) -> Report:
    """Of the config's own model, unless a law or the lack of one asks for the best."""
    if not (asked.given or asks_for_a_model(*_with_config_json(source, overrides), options)):
        return _plan_layout(source, overrides, options, files, waiting)
    inputs = [source, asked.law, options.hardware, *plugin_files()]
    source, overrides = _with_config_json(source, overrides)
    Outputs(  # which refuses, before the work, what the plan below would overwrite
        [*inputs, files.html],
        yaml=(files.yaml, LAYOUT),
        slurm=(files.slurm, LAUNCH_SCRIPT),
        jobset=(files.jobset, JOBSET),
    )
    page = Outputs(inputs, html=(files.html, PAGE))
    sizing = Sizing(read_question(source, overrides, options, asked), options)
    with waiting("Trying sizes"):
        rows = sizing.layouts()
    first = rows[0]
    if not first["within_limits"] and (files.yaml or files.slurm or files.jobset):
        verdict = next(sizing_findings(sizing, rows))
        raise InputError(f"there is no config to write. {verdict.removesuffix('.')}")

    alone = sizing.options_for(options.catalogue.cluster(first["cluster"], first["slices"]))
    alone.verify, alone.precision = options.verify, []
    its = _plan_layout(None, first["overrides"], alone, replace(files, html=None), waiting)
    first["compiled"] = its.result["layouts"][0]["compiled"]
    report = sizing_report(sizing, rows, its)
    if files.yaml and report.result["best"]:
        report.footer = {**report.footer, "Whole config": str(files.yaml)}
    page.write(html=report.page)
    return report


def _plan_layout(
    source: ConfigSource,
    overrides: Overrides,
    options: PlanOptions,
    files: PlanFiles,
    waiting: Callable[[str], Any] = nullcontext,
) -> Report:
    source = source or _saved_config(given_keys(None, overrides))
    inputs = [source, options.hardware, *plugin_files()]
    source, overrides = _with_config_json(source, overrides)
    outputs = Outputs(
        inputs,
        html=(files.html, PAGE),
        yaml=(files.yaml, LAYOUT),
        slurm=(files.slurm, LAUNCH_SCRIPT),
        jobset=(files.jobset, JOBSET),
    )
    fixed, pinned = given_keys(source, overrides), pinned_keys(source, overrides)
    found = _planned(fixed, pinned, options, waiting)
    best = found.best or {}
    report = plan_report(found, on_pins(fixed, pinned, options, best) if pinned and best else None)
    for option in ("yaml", "slurm", "jobset"):
        if getattr(files, option) and not best:
            raise InputError(f"--{option} has no layout to write. {report.findings[0]}")
    if files.slurm or files.jobset:
        cluster = found.catalogue.cluster(best["cluster"], best["slices"])
        launch = launch_of(source, overrides, cluster, best)
        report.footer = {
            "Keys added": shlex.join(best["overrides"]),
            **_how_to_start(launch, files),
        }
    outputs.write(
        html=report.page,
        yaml=lambda: found.as_yaml(best),
        slurm=lambda: launch_script(launch),
        jobset=lambda: launch_jobset(launch, files.pods),
    )
    return report


def _saved_config(typed: Keys) -> str | None:
    """With no model named, `train` takes that of the run in `run.dir`, and so does a plan."""
    if any(key.startswith("model.") for key in typed):
        return None
    if "run.dir" in typed:
        file = os.path.join(os.path.expanduser(typed["run.dir"]), "config.yaml")
        if os.path.isfile(file):
            return file
    if "run.fork" in typed:
        raise InputError(
            "a plan doesn't read the model from run.fork; put that run's config.yaml first, and "
            "give the branch its own run.dir"
        )
    return None


def _with_config_json(source: ConfigSource, overrides: Overrides) -> tuple[ConfigSource, Overrides]:
    """A model's config.json, as the config or as `model.load`, stands for its folder."""

    def folder_of(name: Any) -> str | None:
        path = Path(os.path.expanduser(name)) if isinstance(name, str | os.PathLike) else None
        return str(path.parent) if path and path.name == "config.json" and path.is_file() else None

    folder = folder_of(source)
    if folder and b'"model_type"' in Path(folder, "config.json").read_bytes():
        source = {"model.load": folder}
    if folder := folder_of(given_keys(None, overrides).get("model.load")):
        overrides = [*as_words(overrides), f"model.load={folder}"]
    return source, overrides


def _planned(
    fixed: Keys, pinned: Keys, options: PlanOptions, waiting: Callable[[str], Any]
) -> Plan:
    try:
        return make_plan(fixed, options, waiting)
    except NothingFits as error:
        if not (pinned and freed(fixed, pinned, options)):
            raise
        raise InputError(
            f"{error}. Or free the keys that the config pins, and one fits: add {freeing(pinned)}"
        ) from None


def _how_to_start(launch: Launch, files: PlanFiles) -> dict[str, str]:
    keys, starts = launch.keys, {"sbatch": files.slurm, "kubectl apply -f": files.jobset}
    lines = {"Run folder": str(keys["run.dir"])}
    if (data := keys.get("data.train", "stdlib")) in BUILT_IN:
        lines["Data"] = f"{data}; to train on your own, set data.train and plan again"
    commands = (f"{start} {shlex.quote(os.fspath(file))}" for start, file in starts.items() if file)
    return lines | {"To start it": "\n".join(commands)}
