"""A whole plan: from the user's options to the best layouts of every cluster, ranked."""

import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from slicewise.analysis.sweep import critical_tokens
from slicewise.analysis.values import positive
from slicewise.data.corpus import with_vocabulary
from slicewise.data.tokenizer import load_tokenizer
from slicewise.intake.resolve import resolve_config
from slicewise.planning.calibration import Calibration, calibrations
from slicewise.planning.clusters import Catalogue, Cluster
from slicewise.planning.forecast import CHIP_HOURS_TO_FAILURE, Assumptions, Row, forecast
from slicewise.planning.job import Workload
from slicewise.planning.search import Keys, Search, with_keys
from slicewise.processes import command_line
from slicewise.spec import limits
from slicewise.spec.config import Config
from slicewise.spec.config_file import flatten, given_keys, nested
from slicewise.spec.errors import InputError, RunError
from slicewise.spec.hardware import precision_name, tori
from slicewise.spec.mesh import divisors
from slicewise.spec.parameters import parameter_count
from slicewise.spec.presets import TRAINED_LENGTHS

_TOKENS_A_DEVICE = 8192  # in a batch that is the planner's to choose
_OTHER_BATCHES = (4, 2, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)  # times that
_MORE_SLICES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_VERIFIED = 3
_LARGE_MODEL, _USUAL_LENGTH = 100e6, 4096  # parameters, and the tokens in a row of such a model


class NothingFits(InputError):
    """No cluster has a layout."""


@dataclass
class PlanOptions:
    """Each field is the option of that name."""

    on: Any  # this and the next two: one value, several, or text with commas
    slices: Any = ()
    precision: Any = ()
    deadline: float | None = None
    budget: float | None = None
    critical_batch: Any = None
    mtbf: float | None = None
    prices: Mapping[str, Any] | None = None
    hardware: Any = None
    calibrate: Any = ()
    top: int = 3
    verify: bool = False

    def __post_init__(self) -> None:
        self.on, self.calibrate = _words(self.on), _each(self.calibrate)
        for count in _words(self.slices):
            if not limits.whole(count):
                raise InputError(f"--slices {count} should be counts from 1 up, as in 1,2,4")
            limits.check(limits.whole(count), limits.CHIPS, f"--slices {count}")
        self.slices = [limits.whole(count) for count in _words(self.slices)]
        self.precision = list(dict.fromkeys(map(precision_name, _words(self.precision))))
        if others := set(self.precision) - {"bfloat16", "int8", "fp8"}:
            raise InputError(f"--precision {min(others)} should be any of bf16, int8 and fp8")
        limits.check(self.top, limits.PLANNED_LAYOUTS, f"--top {self.top}")
        for name in ("deadline", "budget", "mtbf", "top"):
            if (value := getattr(self, name)) is not None and not positive(value):
                raise InputError(f"--{name} {value} should be a positive number below 1e18")
        clusters = len(self.on) * max(len(self.slices), 1)
        limits.check(clusters, limits.PLANNED_CLUSTERS, f"--on x --slices, {clusters:,} clusters,")

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.hardware, self.prices)

    @cached_property
    def calibrations(self) -> dict[str, Calibration]:
        """Read once, however many plans these options and their copies make."""
        found = calibrations(self.calibrate, self.catalogue)
        named = {self.catalogue.cluster(name, 1).chip.short_name for name in self.on}
        if unused := found.keys() - named:
            raise InputError(
                f"--calibrate has a run on {min(unused)}, and --on has none; leave it out"
            )
        return found

    def critical_sequences(self, seq_len: int) -> float | None:
        """A sweep's critical batch carries over in tokens."""
        given = self.critical_batch
        if given is None or positive(given):
            return positive(given)
        if not os.path.isdir(os.path.expanduser(str(given))):
            raise InputError(
                f"--critical-batch {given} should be a number of sequences, or a sweep's folder"
            )
        return critical_tokens(given) / seq_len


def _each(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int | os.PathLike) else list(given or ())


def _words(given: Any) -> list[str]:
    return [word for one in _each(given) for word in str(one).replace(",", " ").split()]


@dataclass
class Plan:
    options: PlanOptions
    config: Config
    assumptions: Assumptions
    catalogue: Catalogue
    chosen: Keys  # the keys that the planner has set for all layouts
    explains: bool
    layouts: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def best(self) -> Row | None:
        return next(filter(_usable, self.layouts), None)

    def as_yaml(self, row: Row) -> str:
        """The user's keys and the layout's. The rest keep their defaults."""
        keys = given_keys(self.assumptions.fixed, row["overrides"])
        keys.pop("compute.executable", None)  # which no config file may name
        typed = flatten(_resolved(keys).model_dump(mode="json"))
        tree = nested({key: value for key, value in typed.items() if key in keys})
        heading = f"# Planned for {row['slices']} x {row['cluster']}.\n"
        return heading + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def make_plan(
    fixed: Keys,
    options: PlanOptions,
    waiting: Callable[[str], Any] = nullcontext,
    explain: bool = True,
) -> Plan:
    """`fixed` has the user's keys. `waiting` gives a context for each compilation. Where nothing
    fits, `explain` looks for the smallest cluster that does."""
    if not options.on:
        raise InputError("name a cluster, as in --on v6e-256, or a table with --check RUNS.csv")
    catalogue, config = options.catalogue, _resolved(fixed)
    if chosen := _usual_length(config, fixed):
        config = _resolved(fixed | chosen)
    if "vocab_size" not in config.model.model_fields_set:
        config = with_vocabulary(config, load_tokenizer(config.data.tokenizer))
    named = product(options.on, options.slices or [config.mesh.slices or 1])
    clusters = {str(one): one for one in (catalogue.cluster(*pair) for pair in named)}.values()
    if options.budget and (free := [one.name for one in clusters if not one.chip.price]):
        raise InputError(f"--budget needs a price, and {free[0]} has none; give it with --price")
    critical, mtbf = options.critical_sequences(config.data.seq_len), options.mtbf
    assumptions = Assumptions(fixed, mtbf or CHIP_HOURS_TO_FAILURE, critical, options.calibrations)

    plan = Plan(options, config, assumptions, catalogue, chosen, explain)
    for cluster, precision in product(clusters, _precisions(options, fixed)):
        _add_layouts(plan, cluster, precision)
    plan.problems = list(dict.fromkeys(plan.problems))
    if not plan.layouts:
        raise NothingFits(" ".join(plan.problems[:3]).removesuffix("."))
    _rank(plan)
    if options.verify:
        for row in list(filter(_usable, plan.layouts))[:_VERIFIED]:
            with waiting(f"Compiling {row['mesh']} for {row['slices']} x {row['cluster']}"):
                row["compiled"] = compile_layout(plan.as_yaml(row), row["cluster"], row["slices"])
    plan.layouts.sort(key=lambda row: not _usable(row))
    return plan


def _resolved(keys: Keys) -> Config:
    """A plan reads no data, so of a model it needs only the config.json, and no tokenizer."""
    if "model.load" in keys and "data.tokenizer" not in keys:
        keys = keys | {"data.tokenizer": "bytes"}
    return resolve_config(keys)


def _usual_length(config: Config, fixed: Keys) -> Keys:
    """The default length suits the default model, and would flatter a real one's attention and
    memory. A fine-tune, with its data or its objective, keeps the default that `train` gives it."""
    model = config.model
    is_bare = model.load and not fixed.keys() & {"data.seq_len", "data.train", "objective.name"}
    if "seq_len" in config.data.model_fields_set and not is_bare:
        return {}
    if model.preset is None and parameter_count(model) < _LARGE_MODEL:
        return {}
    length = TRAINED_LENGTHS.get(model.preset or "", _USUAL_LENGTH)
    if model.positions == "learned" or model.load:
        length = min(length, model.max_positions)
    return {"data.seq_len": length}


def _precisions(options: PlanOptions, fixed: Keys) -> list[Keys]:
    if options.precision and "compute.quantize" in fixed:
        raise InputError("--precision chooses compute.quantize, which is set; leave one out")
    choices = [{} if one == "bfloat16" else {"compute.quantize": one} for one in options.precision]
    for keys in choices:
        _resolved(fixed | keys)  # which refuses what doesn't work in 8 bits
    return choices or [{}]


def _add_layouts(plan: Plan, cluster: Cluster, precision: Keys) -> None:
    narrow, top = precision.get("compute.quantize"), plan.options.top
    if narrow and cluster.peak(narrow) <= cluster.peak("bfloat16"):
        plan.problems.append(f"{cluster.chip.short_name} is no faster in {narrow}; use bf16.")
        return
    searches = _searches(plan, cluster, precision)
    rows = [
        forecast(layout.job, plan.chosen | keys | layout.keys, plan.assumptions)
        for search, keys in searches
        for layout in search.best(top)
    ]
    plan.layouts += sorted(rows, key=hours_per_token)[:top]
    if not rows:
        plan.problems.append(_nothing_fits(plan, searches[0][0], precision))


def _searches(plan: Plan, cluster: Cluster, precision: Keys) -> list[tuple[Search, Keys]]:
    """One for each batch size to try. An unset batch stays at its default, unless that leaves
    chips idle, or the critical batch size says what a larger one costs."""
    data, fixed, critical = plan.config.data, plan.assumptions.fixed, plan.assumptions.critical
    unit = cluster.devices * cluster.slices * plan.config.optim.accumulate
    usual = unit * max(min(_TOKENS_A_DEVICE // data.seq_len, limits.SIZE // unit), 1)
    if cluster.is_cpu:
        usual = math.ceil(data.batch_size / unit) * unit
    sizes = [usual]
    if critical:
        sizes += [int(usual * times) for times in _OTHER_BATCHES]
    sizes = [size for size in dict.fromkeys(sizes) if 0 < size <= limits.SIZE]
    choices = [{"data.batch_size": size} | precision for size in sizes]
    if "data.batch_size" in fixed or not sizes or (data.batch_size % unit == 0 and not critical):
        choices = [precision]
    return [(Search(Workload(with_keys(plan.config, k)), cluster, fixed), k) for k in choices]


def _nothing_fits(plan: Plan, search: Search, precision: Keys) -> str:
    cluster, chip = search.cluster, search.cluster.chip
    problem = f"Nothing fits {cluster}: {search.why_none()}."
    if not (search.lacks_memory and plan.explains) or cluster.is_cpu:
        return problem
    sizes = sorted(tori(chip) or divisors(chip.largest_slice))
    larger = [Cluster(chip, size, cluster.slices) for size in sizes if size > cluster.chips]
    larger += [Cluster(chip, sizes[-1], n) for n in _MORE_SLICES if n > cluster.slices]
    weights = 2 * parameter_count(plan.config.model)
    for one in (one for one in larger if one.chips * one.slices * chip.memory > weights):
        if _searches(plan, one, precision)[0][0].best(1):
            return f"{problem} The smallest that fits is {one}."
    return f"{problem} Nor does a larger one: set fewer keys, or try another accelerator."


def hours_per_token(row: Row) -> float:
    """Hours for a token's worth of progress: `run.steps` is more tokens at a larger batch."""
    return row["hours"] / row["tokens"] * (1 + (row["extra_tokens"] or 0))


def usd_per_token(row: Row) -> float:
    """Dollars for the same."""
    return row["cost_usd"] / row["hours"] * hours_per_token(row) if row["cost_usd"] else math.inf


def _usable(row: Row) -> bool:
    return row["within_limits"] and (row["compiled"] is None or row["compiled"]["fits"])


def _rank(plan: Plan) -> None:
    """The fastest first, or with a deadline the cheapest that meets it."""
    deadline, budget, rows = plan.options.deadline, plan.options.budget, plan.layouts
    bases: dict[tuple[str, str], Row] = {}
    for row in sorted(rows, key=lambda row: (row["chips"], hours_per_token(row))):
        bases.setdefault((row["accelerator"], row["precision"]), row)
    fastest = math.inf  # of those that are as cheap
    for row in sorted(rows, key=lambda row: (usd_per_token(row), hours_per_token(row))):
        row["on_frontier"] = hours_per_token(row) <= fastest
        fastest = min(fastest, hours_per_token(row))
    for row in rows:
        in_time = not deadline or row["hours"] <= deadline
        row["within_limits"] = in_time and (not budget or row["cost_usd"] <= budget)
        base = bases[row["accelerator"], row["precision"]]
        known = plan.assumptions.critical or base["global_batch"] == row["global_batch"]
        scaling = hours_per_token(base) * base["chips"] / (hours_per_token(row) * row["chips"])
        row["convergence_scaling"] = scaling if known else None
    rows.sort(
        key=lambda row: (
            usd_per_token(row) if deadline and row["within_limits"] else 0,
            hours_per_token(row),
        )
    )


def compile_layout(config: str, cluster: str, slices: int) -> dict[str, Any]:
    """In a process of its own: the compiler's settings must be in place before JAX is imported."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "plan.yaml")).write_text(config, "utf-8")
        command = command_line("compile", str(file), "--on", cluster)
        done = subprocess.run(
            [*command, "--slices", str(slices), "--json"], capture_output=True, text=True
        )
    if done.returncode:
        failure = InputError if done.returncode == 2 else RunError
        raise failure(f"--verify: {done.stderr.rpartition('Error: ')[2].strip()[-2000:]}")
    result = json.loads(done.stdout)
    dcn = [one for one in result["collectives"] or () if one["network"] == "dcn"]
    sent = sum(one["bytes"] * one["times_per_step"] for one in dcn)
    known = result["collectives"] is not None
    return {
        "fits": result["fits"],
        "hbm_gib": result["hbm_gib"],
        "dcn_bytes": sent if known else None,
    }
