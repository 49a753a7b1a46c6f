"""MLPerf Training results, laid out as ROUND/SUBMITTER/results/SYSTEM/BENCHMARK/result_*.txt."""

import gzip
import json
import math
import re
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from slicewise.analysis.system import LossPoint, System
from slicewise.analysis.values import Maybe, Unknown, positive
from slicewise.runs.mllog import MARK
from slicewise.spec.hardware import precision_name, recognize
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import flops_per_token

# What MLPerf Training's rules fix for each benchmark, and its logs don't say.
# The runs of an official result, from `benchmark_meta.py` in mlperf-logging 4.1.68.
RUNS = {
    benchmark: runs
    for runs, benchmarks in {
        3: "gpt3 llama31_405b deepseekv3_671b qwen35_397b_grpo",
        5: "dlrm maskrcnn resnet retinanet ssd",
        10: "bert dlrm_dcnv2 dlrmv4 flux1 gnmt gnn gpt_oss_20b llama2_70b_lora llama31_8b minigo "
        "ncf rgat rnnt stable_diffusion transformer",
        40: "unet3d",
    }.items()
    for benchmark in benchmarks.split()
}
DROPPED = {"unet3d": 4}  # at each end; all others drop one

# These log a greatest length, which their samples don't fill. Their tokens can't be counted.
PADDED = ("bert", "dlrmv4", "gnmt", "llama2_70b_lora", "qwen35_397b_grpo", "rnnt", "transformer")

# The preset, the sequence length and the target loss.
_MODELS = {
    "gpt3": ("gpt3-175b", 2048, 2.69),
    "llama31_8b": ("llama3-8b", 8192, 3.3),
    "llama31_405b": ("llama3-405b", 8192, 5.6),
}

_LONGEST_LINE = 2**22
_COUNTERS = ("tokens_count", "samples_count", "epoch_num")  # the first that is there is used
_FACTS = {
    *("submission_benchmark", "submission_org", "submission_division", "global_batch_size"),
    *("max_sequence_length", "sequence_length", "lowest_numerical_precision_in_linear"),
    *("number_of_nodes", "accelerators_per_node"),
    # What Slicewise adds to its own logs.
    *("accelerator_model_name", "slices", "flops_per_token", "target_loss", "median_step_seconds"),
}
_DECODER = json.JSONDecoder(strict=False)

_OFFICIAL = re.compile(r"result_.*\.txt(\.gz)?")
# The runs of one system have these in common.
_SHARED = (
    *("submission_benchmark", "global_batch_size", "number_of_nodes", "accelerators_per_node"),
    *("accelerator_model_name", "flops_per_token", "target_loss"),
)


@cache
def benchmark_flops(benchmark: str) -> Maybe[float]:
    if benchmark.casefold() not in _MODELS:
        return Unknown(f"the FLOPs of {benchmark} are not known; a CSV can give flops_per_token")
    preset, length, _ = _MODELS[benchmark.casefold()]
    return flops_per_token(ModelConfig(preset=preset), length)


def benchmark_target(benchmark: str) -> Maybe[float]:
    model = _MODELS.get(benchmark.casefold())
    return model[2] if model else Unknown("the input does not say")


class Evaluation(NamedTuple):
    progress: float
    seconds: float  # from `run_start`
    value: float | None


@dataclass
class Log:
    start: float | None = None
    stop: float | None = None
    status: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    # By counter and then by count: the time and the value. Ranks repeat them, in any order.
    by_counter: dict[str, dict[float, tuple[float, Any]]] = field(default_factory=dict)
    events: int = 0
    corrupt: int = 0

    @property
    def seconds(self) -> float | None:
        """None for a failed run."""
        if self.start is None or self.stop is None or self.stop <= self.start:
            return None
        return self.stop - self.start if self.status == "success" else None

    def evaluations(self, benchmark: str) -> tuple[str, list[Evaluation]]:
        """The unit of progress, which is tokens wherever they can be counted, and the curve."""
        counter = next((name for name in _COUNTERS if name in self.by_counter), None)
        if counter is None or self.start is None:
            return "tokens", []
        points = self.by_counter[counter]
        length = positive(self.facts.get("max_sequence_length", self.facts.get("sequence_length")))
        batch = positive(self.facts.get("global_batch_size"))
        unit = "samples" if counter == "samples_count" else "epochs"
        scale = 1.0
        if counter == "tokens_count" or (benchmark, counter) == ("gpt3", "epoch_num"):
            unit = "tokens"
        elif length and benchmark not in PADDED:
            # Whatever the counter's name, some submitters count tokens, in whole steps of them.
            in_tokens = batch and all(count % (batch * length) == 0 for count in points)
            unit, scale = "tokens", 1.0 if in_tokens else length
        return unit, [
            Evaluation(count * scale, time - self.start, positive(value))
            for count, (time, value) in sorted(points.items())
            if time >= self.start
        ]

    def _add(self, event: dict[str, Any]) -> None:
        key, time, about = event["key"], event["time_ms"], event.get("metadata") or {}
        if time != 0 and not positive(time):
            raise ValueError(time)
        time = float(time) / 1000
        # As mlperf-logging does: the first stop, and the last start before it.
        if key == "run_start" and None in (self.start, self.stop):
            if self.start is not None and any(self.by_counter.values()):
                self.by_counter.clear()  # those were of an attempt that was given up
            self.start = time
        elif key == "run_stop" and self.stop is None:
            self.stop, self.status = time, str(about.get("status", "success")).lower()
        elif key == "eval_accuracy":
            for counter in _COUNTERS:
                if count := positive(about.get(counter)):
                    points = self.by_counter.setdefault(counter, {})
                    if count not in points or time < points[count][0]:
                        points[count] = (time, event.get("value"))
        elif key in _FACTS and isinstance(event.get("value"), str | int | float):
            self.facts.setdefault(key, event["value"])


def read_log(path: Path) -> Log:
    """As a stream, since a log may be gigabytes."""
    log = Log()
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", errors="replace") as file:
        for line in iter(partial(file.readline, _LONGEST_LINE), ""):
            if MARK not in line:
                continue
            # Ranks write into each other's lines, so an event may have text on either side.
            for text in line.split(MARK)[1:]:
                try:
                    log._add(_DECODER.raw_decode(text.lstrip())[0])
                    log.events += 1
                except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    log.corrupt += 1
    return log


def steady_rate(evaluations: list[Evaluation]) -> Maybe[float]:
    """The median rate between evaluations, which leaves out the slow first interval."""
    rates = [
        (after.progress - before.progress) / (after.seconds - before.seconds)
        for before, after in pairwise(evaluations)
        if after.seconds > before.seconds
    ]
    return statistics.median(rates) if rates else Unknown("a steady rate needs two evaluations")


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
        curve = [LossPoint(at.progress, at.seconds / 60, at.value) for at in middle if at.value]
        system.curves["evaluation"] = curve


def _logged_rate(log: Log) -> float | None:
    keys = ("global_batch_size", "max_sequence_length", "median_step_seconds")
    batch, length, seconds = (positive(log.facts.get(key)) for key in keys)
    return batch * length / seconds if batch and length and seconds else None
