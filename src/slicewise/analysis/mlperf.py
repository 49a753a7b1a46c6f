"""MLPerf Training results, laid out as ROUND/SUBMITTER/results/SYSTEM/BENCHMARK/result_*.txt."""

import json
import math
import re
import statistics
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slicewise.analysis.benchmarks import DROPPED, RUNS, benchmark_flops, benchmark_target
from slicewise.analysis.mllog import Evaluation, Log, read_log, steady_rate
from slicewise.analysis.numbers import positive
from slicewise.analysis.system import Point, System
from slicewise.analysis.unknown import Maybe, Unknown
from slicewise.spec.hardware import precision_name, recognize

_OFFICIAL = re.compile(r"result_.*\.txt(\.gz)?")
# The runs of one system have these in common.
_SHARED = (
    *("submission_benchmark", "global_batch_size", "number_of_nodes", "accelerators_per_node"),
    *("accelerator_model_name", "flops_per_token", "target_loss"),
)


def result_files(folder: Path, names: Sequence[str]) -> list[Path]:
    """A folder's logs. Beside results lie the checkers' own logs, which quote their lines."""
    logs = [name for name in names if re.fullmatch(r"[^.].*\.(txt|log|out)(\.gz)?", name, re.I)]
    logs = [name for name in logs if not (name.endswith(".gz") and name[:-3] in logs)]
    official = [name for name in logs if _OFFICIAL.fullmatch(name)]
    like_it = [name for name in logs if re.match(r"result|mllog", name, re.I)]
    others = [name for name in logs if _in_layout(folder) and not is_checkers(name)]
    return [folder / name for name in sorted(official or like_it or others)]


def is_checkers(name: str) -> bool:
    return bool(re.search("check(?!point)", name, re.I))


def read_result(folder: Path, files: Sequence[Path]) -> System | None:
    """The runs of one benchmark on one system. None if the files are not logs at all."""
    logs, notes = [], []
    for file in files:
        try:
            log = read_log(file)
            # An empty result is a run that failed. An empty README or scaling.json is no run.
            if log.events or log.corrupt or _OFFICIAL.fullmatch(file.name):
                logs.append(log)
        except (OSError, EOFError, zlib.error) as error:
            logs.append(Log())
            notes.append(f"the log {file.name} can't be read ({error}), and counts as a failed run")
    if not any(log.events or log.corrupt or _in_layout(folder) for log in logs):
        return None
    facts = {key: value for log in reversed(logs) for key, value in log.facts.items()}
    for log in logs:
        log.facts = facts | log.facts  # a corrupt line must not change one run's unit
    benchmark = str(facts.get("submission_benchmark") or folder.name)
    home = folder.parent if _in_layout(folder) or folder.name == benchmark else folder
    if difference := _difference(logs):
        if not _in_layout(folder):
            reason = f"the logs in {folder} differ in {difference}; give each system a folder"
            return System.unreadable(home.name, str(folder), "mlperf", reason)
        notes.append(f"the runs differ in {difference}, and are scored together as MLPerf does")
    system = System(home.name, str(folder), "mlperf", benchmark, notes=notes, runs=len(logs))
    system.skipped_lines = sum(log.corrupt for log in logs)
    _describe(system, home, facts)
    _score(system, benchmark, logs, _scaling_factor(folder))
    _throughput(system, benchmark, logs)
    return system


def _in_layout(folder: Path) -> bool:
    """A user's own run folders may lie under a `results` too."""
    return folder.parent.parent.name.lower() == "results" and not (folder / "run.json").exists()


def _difference(logs: list[Log]) -> str | None:
    for key in _SHARED:
        if len(values := {str(log.facts.get(key)) for log in logs}) > 1:
            return f"{key} ({', '.join(sorted(values))})"
    return None


def _describe(system: System, home: Path, facts: dict[str, Any]) -> None:
    """From `systems/NAME.json`, and never from names: v5p-4096 has 2,048 chips."""
    submitter = home.parent.parent
    file = submitter / "systems" / f"{home.name}.json"
    remedy = "it should give number_of_nodes, accelerators_per_node and accelerator_model_name"
    try:
        about, problem = {**json.loads(file.read_bytes(), strict=False)}, "is incomplete"
    except OSError:
        about, problem = {}, "is missing"
    except (ValueError, TypeError):
        about, problem = {}, "is not a JSON object"
    lacking, about = Unknown(f"{file} {problem}; {remedy}"), facts | about

    system.submitter = str(about.get("submitter") or about.get("submission_org") or "")
    if home.parent.name.lower() == "results":
        system.submitter = system.submitter or submitter.name
        version = re.search(r"v\d+\.\d+", submitter.parent.name)
        system.round = version[0] if version else submitter.parent.name
    division = str(about.get("division") or about.get("submission_division", "")).strip().lower()
    flops = positive(facts.get("flops_per_token"))  # tells apart our own models of one name
    system.variant = (division, flops)
    system.accelerator = str(about.get("accelerator_model_name") or "").strip() or lacking
    counts = [positive(about.get(key)) for key in ("number_of_nodes", "accelerators_per_node")]
    system.chips = max(round(counts[0] * counts[1]), 1) if counts[0] and counts[1] else lacking
    if str(about.get("accelerators_per_node")) == "0":
        system.chips = system.accelerator = Unknown("the system has no accelerators, only CPUs")
    system.slices = _slices(system.chips, about)
    batch = positive(facts.get("global_batch_size"))
    system.global_batch = math.ceil(batch) if batch else Unknown("the logs give no batch size")
    if precision := facts.get("lowest_numerical_precision_in_linear"):
        system.precision = precision_name(str(precision))
    benchmark = str(system.benchmark)
    system.flops_per_token = flops or benchmark_flops(benchmark)
    target = positive(facts.get("target_loss")) or benchmark_target(benchmark)
    system.target_loss, system.goal = target, target or None
    if division == "open":  # which may change the model
        system.goal = (system.goal, system.variant)


def _slices(chips: Maybe[int], about: dict[str, Any]) -> Maybe[int]:
    if isinstance(chips, Unknown):
        return chips
    if stated := positive(about.get("slices")):
        return round(stated)
    chip = recognize(str(about.get("accelerator_model_name")))
    shape = str(about.get("accelerator_interconnect_topology"))
    if chip and chip.torus_axes and re.fullmatch(r"[1-9]\d*(x[1-9]\d*)+", shape):
        slices, left = divmod(chips, math.prod(map(int, shape.split("x"))))
        if not left:
            return slices
    return Unknown("the system file gives no torus")


def _scaling_factor(folder: Path) -> Maybe[float]:
    """The review's penalty for runs that converged sooner than the reference does."""
    file = folder / "scaling.json"
    try:
        factor = positive(json.loads(file.read_bytes())["scaling_factor"])
    except FileNotFoundError:
        return 1.0
    except (OSError, ValueError, KeyError, TypeError):
        factor = None
    return factor or Unknown(f'{file} should hold {{"scaling_factor": NUMBER}}; correct it')


def _score(system: System, benchmark: str, logs: list[Log], factor: Maybe[float]) -> None:
    """Drop the fastest and the slowest run, and average the rest. A failed run is the slowest."""
    times = sorted(log.seconds / 60 for log in logs if log.seconds)
    dropped = DROPPED.get(benchmark, 1)
    system.failed_runs = failed = len(logs) - len(times)
    if failed > dropped or not times:
        reason = f"{failed} of {len(logs)} runs failed or did not end, which voids the result"
        if not any(log.events for log in logs):
            reason = "the logs have no :::MLLOG event, which MLPerf has written since v0.7"
        system.minutes_to_train = system.minutes_range = Unknown(reason)
        return
    kept = times[dropped : len(logs) - dropped] if len(logs) > 2 * dropped else times
    if isinstance(factor, Unknown):
        system.minutes_to_train = system.minutes_range = factor
        return
    system.minutes_to_train = statistics.fmean(kept) * factor
    if len(times) > 1:
        system.minutes_range = [times[0] * factor, times[-1] * factor]
    if failed:
        system.notes.append("a run that failed counts as the slowest")
    if factor != 1:
        system.notes.append(f"the time includes scaling.json's factor of {factor:.4f}")
    if len(logs) < RUNS.get(benchmark, 0):
        system.notes.append(f"not an official score, which takes {RUNS[benchmark]} runs")


def _throughput(system: System, benchmark: str, logs: list[Log]) -> None:
    """Medians over the runs that succeeded or, if none did, over how far they all got."""
    succeeded = [log for log in logs if log.seconds]
    runs: list[tuple[float, list[Evaluation], Log]] = []
    lacking = Unknown("the logs have no evaluation with a count of tokens or samples")
    for log in succeeded or logs:
        unit, evaluations = log.evaluations(benchmark)
        seconds = log.seconds or (evaluations[-1].seconds if evaluations else 0)
        if evaluations and evaluations[-1].seconds > 1.01 * seconds:
            lacking = Unknown("the evaluations were made after the run, so they don't time it")
        elif evaluations and seconds:
            system.unit = unit
            runs.append((seconds, evaluations, log))
    if not runs:
        system.progress_to_train = system.rate = system.steady_rate = lacking
        system.steady_range = lacking
        return
    system.rate = statistics.median(points[-1].progress / time for time, points, _ in runs)
    progress = statistics.median(points[-1].progress for _, points, _ in runs)
    system.progress_to_train = progress if succeeded else system.minutes_to_train
    rates = [_logged_rate(log) or steady_rate(points) for _, points, log in runs]
    steady = [rate for rate in rates if rate]
    system.steady_rate = statistics.median(steady) if steady else rates[0]
    if len(steady) > 1:
        system.steady_range = [min(steady), max(steady)]
    if system.unit == "tokens":  # and so the evaluations hold a loss
        _, middle, _ = sorted(runs, key=lambda run: run[0])[len(runs) // 2]
        curve = [Point(at.progress, at.seconds / 60, at.value) for at in middle if at.value]
        system.curves["evaluation"] = curve


def _logged_rate(log: Log) -> float | None:
    keys = ("global_batch_size", "max_sequence_length", "median_step_seconds")
    batch, length, seconds = (positive(log.facts.get(key)) for key in keys)
    return batch * length / seconds if batch and length and seconds else None
