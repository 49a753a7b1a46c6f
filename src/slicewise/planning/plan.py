"""A whole plan: the best layouts of every cluster, priced and ranked."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import yaml

from slicewise.analysis.critical_batch import extra_examples
from slicewise.analysis.numbers import positive
from slicewise.analysis.sweep import critical_tokens
from slicewise.data.corpus import with_vocabulary
from slicewise.data.tokenizer import load_tokenizer
from slicewise.families.resolve import resolve_config
from slicewise.planning.clusters import Cluster, Market
from slicewise.planning.cost import CHIP_HOURS_TO_FAILURE, uptime
from slicewise.planning.job import Job, Placement, Workload
from slicewise.planning.measured import corrections
from slicewise.planning.memory import count_memory, host_bytes
from slicewise.planning.search import Keys, Layout, Search, divisors, with_keys
from slicewise.planning.step import fitted, predict
from slicewise.planning.traffic import dcn_bytes
from slicewise.planning.verify import compile_layout
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.cluster import tori
from slicewise.spec.config import Config
from slicewise.spec.config_file import ConfigSource, Overrides, flatten, given_keys, nested
from slicewise.spec.errors import InputError
from slicewise.spec.flops import flops_per_token
from slicewise.spec.hardware import precision_name
from slicewise.spec.mesh import describe_mesh
from slicewise.spec.parameters import parameter_count

DILOCO_ROUND = 100  # steps, for showing what it would save
_TOKENS_A_DEVICE = 8192  # in a batch that is the planner's to choose
_MORE_SLICES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_VERIFIED = 3
_COMPUTE = ("matmuls", "attention")

Row = dict[str, Any]


@dataclass
class Question:
    """What a user asks, besides the config. Each field is the option of that name."""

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

    def __post_init__(self) -> None:
        self.on, self.slices, self.precision = (
            [item.strip() for one in _each(given) for item in str(one).split(",") if item.strip()]
            for given in (self.on, self.slices, self.precision)
        )
        self.calibrate = _each(self.calibrate)
        for name in ("deadline", "budget", "mtbf", "top"):
            if (value := getattr(self, name)) is not None and not positive(value):
                raise InputError(f"--{name} {value} should be a positive number")
        for count in self.slices:
            if not (count.isdecimal() and 0 < int(count) <= 10**6):
                raise InputError(f"--slices {count} should be counts from 1 up, as in 1,2,4")
        if not self.on:
            raise InputError("name a cluster, as in --on v6e-256, or a table with --check RUNS.csv")


def _each(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int | os.PathLike) else list(given or ())


@dataclass
class Plan:
    question: Question
    config: Config
    fixed: Keys
    critical: float | None  # in sequences
    corrections: dict[str, float]
    layouts: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def best(self) -> Row | None:
        return next((row for row in self.layouts if _usable(row)), None)

    def as_yaml(self, row: Row) -> str:
        """The user's keys and the layout's. The rest keep their defaults."""
        config = resolve_config(self.fixed, row["overrides"])
        keys = given_keys(self.fixed, row["overrides"])
        typed = flatten(config.model_dump(mode="json"))
        tree = nested({key: value for key, value in typed.items() if key in keys})
        heading = f"# Planned for {row['slices']} x {row['cluster']}.\n"
        return heading + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)

    def verify(self, waiting: Callable[[str], Any] = nullcontext) -> None:
        for row in [row for row in self.layouts if _usable(row)][:_VERIFIED]:
            with waiting(f"Compiling {row['mesh']} for {row['slices']} x {row['cluster']}"):
                row["compiled"] = compile_layout(self.as_yaml(row), row["cluster"], row["slices"])
        self.layouts.sort(key=lambda row: not _usable(row))


def _usable(row: Row) -> bool:
    return row["within_limits"] and (row["compiled"] is None or row["compiled"]["fits"])


def make_plan(source: ConfigSource, overrides: Overrides, question: Question) -> Plan:
    fixed, market = given_keys(source, overrides), Market(question.hardware, question.prices)
    config = resolve_config(fixed)
    if "vocab_size" not in config.model.model_fields_set:
        config = with_vocabulary(config, load_tokenizer(config.data.tokenizer))
    counts = [int(count) for count in question.slices] or [config.mesh.slices or 1]
    named = (market.cluster(name, count) for name in question.on for count in counts)
    clusters = {str(cluster): cluster for cluster in named}.values()
    if question.budget and (free := [one.name for one in clusters if not one.chip.price]):
        raise InputError(f"--budget needs a price, and {free[0]} has none; give it with --price")
    critical = _critical(question.critical_batch, config)
    plan = Plan(question, config, fixed, critical, corrections(question.calibrate, market))
    if unused := plan.corrections.keys() - {one.chip.short_name for one in clusters}:
        raise InputError(f"--calibrate has a run on {min(unused)}, and --on has none; leave it out")

    for cluster, precision in product(clusters, _precisions(question.precision, fixed)):
        narrow = precision.get("compute.quantize")
        if narrow and cluster.peak(narrow) <= cluster.peak("bfloat16"):
            plan.problems.append(f"{cluster.chip.short_name} is no faster in {narrow}; use bf16.")
            continue
        tried = _searches(plan, cluster, precision)
        rows = [
            _row(plan, one, keys) for search, keys in tried for one in search.best(question.top)
        ]
        plan.layouts += sorted(rows, key=pace)[: question.top]
        if not rows:
            plan.problems.append(_nothing_fits(plan, tried[0][0], precision))
    plan.problems = list(dict.fromkeys(plan.problems))
    if not plan.layouts:
        raise InputError(" ".join(plan.problems[:3]).removesuffix("."))
    _rank(plan)
    return plan


def _searches(plan: Plan, cluster: Cluster, precision: Keys) -> list[tuple[Search, Keys]]:
    """An unset batch stays at its default, unless that leaves chips idle, or the critical batch
    size says what a larger one costs."""
    data, unit = plan.config.data, cluster.devices * cluster.slices * plan.config.optim.accumulate
    usual = unit * max(_TOKENS_A_DEVICE // data.seq_len, 1)
    if cluster.is_cpu:
        usual = data.batch_size + -data.batch_size % unit
    sizes = [usual, *(usual * 4 // n for n in (1, 2, 8, 16, 32, 64, 128, 256) if plan.critical)]
    options = [{"data.batch_size": size} | precision for size in dict.fromkeys(sizes) if size]
    if "data.batch_size" in plan.fixed or (data.batch_size % unit == 0 and not plan.critical):
        options = [precision]
    return [(Search(Workload(with_keys(plan.config, k)), cluster, plan.fixed), k) for k in options]


def _nothing_fits(plan: Plan, search: Search, precision: Keys) -> str:
    cluster, chip = search.cluster, search.cluster.chip
    problem = f"Nothing fits {cluster}: {search.why_none()}."
    if not search.lacks_memory or cluster.is_cpu:
        return problem
    sizes = sorted(tori(chip) or divisors(chip.largest_slice))
    larger = [Cluster(chip, size, cluster.slices) for size in sizes if size > cluster.chips]
    larger += [Cluster(chip, sizes[-1], n) for n in _MORE_SLICES if n > cluster.slices]
    weights = 2 * parameter_count(plan.config.model)
    for one in (one for one in larger if one.chips * one.slices * chip.memory > weights):
        if _searches(plan, one, precision)[0][0].best(1):
            return f"{problem} The smallest that fits is {one}."
    return f"{problem} Nor does a larger one: set fewer keys, or try another accelerator."


def _critical(given: Any, config: Config) -> float | None:
    if given is None or positive(given):
        return positive(given)
    if not os.path.isdir(os.path.expanduser(str(given))):
        raise InputError(
            f"--critical-batch {given} should be a number of sequences, or a sweep's folder"
        )
    return critical_tokens(os.path.expanduser(given)) / config.data.seq_len


def _precisions(names: Sequence[str], fixed: Keys) -> list[Keys]:
    found: list[Keys] = []
    for name in dict.fromkeys(map(precision_name, names)):
        if name not in ("bfloat16", "int8", "fp8"):
            raise InputError(f"--precision {name} should be any of bf16, int8 and fp8")
        if "compute.quantize" in fixed:
            raise InputError("--precision chooses compute.quantize, which is set; leave one out")
        found.append({} if name == "bfloat16" else {"compute.quantize": name})
        resolve_config(fixed, found[-1])  # which refuses what doesn't work in 8 bits
    return found or [{}]


def _row(plan: Plan, layout: Layout, keys: Keys) -> Row:
    job, place = layout.job, layout.job.placement
    config, cluster = place.work.config, place.cluster
    slower, chips = plan.corrections.get(cluster.chip.short_name, 1), cluster.chips * cluster.slices
    parts = {name: seconds * slower for name, seconds in predict(job).items()}
    seconds, memory = sum(parts.values()), count_memory(job)
    up = uptime(job, seconds, plan.question.mtbf or CHIP_HOURS_TO_FAILURE, plan.fixed)
    extra = extra_examples(config.data.batch_size, plan.critical) if plan.critical else 1
    steps = config.tokens_by(config.steps) * extra / config.tokens_per_step
    hours, rent = steps * seconds / up.goodput / 3600, cluster.chip.price
    cost, spread = hours * chips * rent.usd if rent else None, fitted()["range"]
    causal = config.run.flops_convention == "causal"
    flops = flops_per_token(config.model, config.data.seq_len, causal, config.lora)
    rate = flops * config.tokens_per_step / seconds / (cluster.devices * cluster.slices)
    limits = {"compute": sum(parts[name] for name in _COMPUTE)}
    limits |= {name: part for name, part in parts.items() if name not in _COMPUTE}
    keys = keys | layout.keys | up.keys
    chosen = {k: v for k, v in keys.items() if k not in plan.fixed or k == "mesh.slices"}
    return {
        "cluster": cluster.name,
        "slices": cluster.slices,
        "accelerator": cluster.chip.short_name,
        "chips": chips,
        "overrides": [f"{key}={str(value).lower()}" for key, value in chosen.items()],
        "mesh": describe_mesh({axis: place.mesh[axis] for axis in MESH_AXES}),
        "remat": keys["compute.remat"],
        "accumulate": job.accumulate,
        "precision": job.precision,
        "global_batch": config.data.batch_size,
        "step_seconds": seconds,
        "step_seconds_range": [seconds * end for end in spread],
        "step_parts": parts,
        "bound": max(limits, key=lambda name: limits[name]),
        "tokens_per_second": config.tokens_per_step / seconds,
        "mfu": None if cluster.is_cpu else rate / cluster.peak(job.precision),
        "emfu": None if cluster.is_cpu else rate / cluster.peak("bfloat16"),
        "hbm_gib": sum(memory.values()) / 2**30,
        "hbm_parts": {name: size / 2**30 for name, size in memory.items()},
        "capacity_gib": cluster.chip.memory / cluster.chip.devices_per_chip / 2**30,
        "host_gib": host_bytes(job) / 2**30,
        "dcn_bytes": round(dcn_bytes(job)),
        "diloco_step_seconds": _with_diloco(job, slower),
        "tokens": round(steps * config.tokens_per_step),
        "extra_tokens": extra - 1 if plan.critical else None,
        "goodput": up.goodput,
        "checkpoint_seconds": up.interval,
        "hours": hours,
        "hours_range": [hours * end for end in spread],
        "cost_usd": cost,
        "cost_usd_range": [cost * end for end in spread] if cost else None,
        "price_basis": str(rent) if rent else None,
        "compiled": None,
    }


def _with_diloco(job: Job, slower: float) -> float | None:
    """The same layout's step, where its slices are replicas that could train alone."""
    place = job.placement
    config, slices = place.work.config, place.cluster.slices
    if slices == 1 or place.mesh["dcn_data"] != slices or config.diloco.sync_every:
        return None
    work = Workload(config.replace("diloco", sync_every=DILOCO_ROUND))
    alone = job._replace(placement=Placement(work, place.cluster, place.mesh))
    return sum(predict(alone).values()) * slower


def pace(row: Row) -> float:
    """Hours for a token's worth of progress: `run.steps` is more tokens at a larger batch."""
    return row["hours"] / row["tokens"] * (1 + (row["extra_tokens"] or 0))


def price(row: Row) -> float:
    return row["cost_usd"] / row["hours"] * pace(row) if row["cost_usd"] else math.inf


def _rank(plan: Plan) -> None:
    """The fastest first, or with a deadline the cheapest. Those past a limit come last."""
    deadline, budget, rows = plan.question.deadline, plan.question.budget, plan.layouts
    for row in rows:
        in_time = not deadline or row["hours"] <= deadline
        row["within_limits"] = in_time and (not budget or row["cost_usd"] <= budget)
        row["on_frontier"] = not any(price(o) <= price(row) and pace(o) < pace(row) for o in rows)
        alike = [o for o in rows if all(o[k] == row[k] for k in ("accelerator", "precision"))]
        base = min(alike, key=lambda other: (other["chips"], pace(other)))
        known = plan.critical or base["global_batch"] == row["global_batch"]
        scaling = pace(base) * base["chips"] / (pace(row) * row["chips"])
        row["convergence_scaling"] = scaling if known else None
    rows.sort(key=pace)
    rows.sort(key=lambda r: (0, price(r) if deadline else 0) if r["within_limits"] else (1, 0))
