"""A user's own runs beside their predictions, and the correction that they give."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from slicewise.analysis.run_folder import read_run
from slicewise.analysis.study import Study
from slicewise.analysis.system import Unknown
from slicewise.planning.clusters import Cluster, Market, cpu_cluster
from slicewise.planning.job import Job, Placement, Workload
from slicewise.planning.step import predict
from slicewise.runs.folder import RunFolder
from slicewise.spec.config import ComputeConfig
from slicewise.spec.errors import InputError


def job_of(folder: RunFolder, market: Market) -> Job:
    """As it last started."""
    config, info = folder.config(), folder.info()
    try:
        hardware, compute = info["hardware"], ComputeConfig(**info["compute"])
        chips, slices = hardware["chips"] // hardware["slices"], hardware["slices"]
        if hardware["platform"] == "cpu":
            cluster = cpu_cluster(chips, slices, hardware.get("cores"))
        elif chip := market.find(hardware["device_kind"]):
            cluster = Cluster(chip, chips, slices)
        else:
            raise InputError(f"{hardware['device_kind']} is not in the catalogue")
        place = Placement(Workload(config), cluster, hardware["mesh"])
    except (KeyError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        reason = error if isinstance(error, InputError) else f"{folder.name}/run.json is damaged"
        raise InputError(str(reason)) from None
    return Job.of(place, compute, config.optim.accumulate)


def add_predictions(study: Study) -> Study:
    """The steady rate that the planner gives for each run folder's layout."""
    key, market = "predicted_tokens_per_second", Market()
    for system, row in (member for members in study.series.values() for member in members):
        try:
            if system.source != "run":
                raise InputError("only a run folder says its layout")
            job = job_of(RunFolder(system.path), market)
            row[key] = job.placement.work.config.tokens_per_step / sum(predict(job).values())
        except InputError as error:
            row[key], row["unknown"][key] = None, str(error)
    return study


def corrections(paths: Sequence[Any], market: Market) -> dict[str, float]:
    """For each accelerator of these runs, their measured time over the predicted."""
    ratios: dict[str, list[float]] = {}
    for path in (Path(os.path.expanduser(path)) for path in paths):
        try:
            if not RunFolder(path).exists:
                raise InputError("this is not a run folder; give the run.dir of a finished run")
            if isinstance(rate := read_run(path).steady_rate, Unknown):
                raise InputError(rate.reason)
            job = job_of(RunFolder(path), market)
        except InputError as error:
            raise InputError(f"--calibrate {path}: {error}") from None
        seconds = job.placement.work.config.tokens_per_step / rate
        ratio = seconds / sum(predict(job).values())
        ratios.setdefault(job.placement.cluster.chip.short_name, []).append(ratio)
    return {name: geometric_mean(found) for name, found in ratios.items()}
