"""A whole plan: the best layouts of every cluster, priced and ranked."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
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
from slicewise.planning.search import Keys, Layout, Search, with_keys
from slicewise.planning.step import fitted, predict
from slicewise.planning.traffic import dcn_bytes
from slicewise.planning.verify import compile_layout
from slicewise.spec.cluster import tori
from slicewise.spec.config import Config
from slicewise.spec.config_file import ConfigSource, Overrides, flatten, given_keys
from slicewise.spec.errors import InputError
from slicewise.spec.flops import flops_per_token
from slicewise.spec.hardware import precision_name
from slicewise.spec.mesh import describe_mesh

DILOCO_ROUND = 100  # steps, for showing what it would save
_TOKENS_A_DEVICE = 8192  # in a batch that is the planner's to choose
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
        tree: dict[str, Any] = {}
        for key, value in flatten(config.model_dump(mode="json")).items():
            *sections, name = key.split(".")
            node = tree
            for section in sections if key in keys else ():
                node = node.setdefault(section, {})
            node.update({name: value} if key in keys else {})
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
    clusters = {
        str(one): one for name in question.on for n in counts for one in [market.cluster(name, n)]
    }
    if question.budget and (free := [c.name for c in clusters.values() if not c.chip.price]):
        raise InputError(f"--budget needs a price, and {free[0]} has none; give it with --price")
    critical = _critical(question.critical_batch, config)
    plan = Plan(question, config, fixed, critical, corrections(question.calibrate, market))
    if unused := plan.corrections.keys() - {
        cluster.chip.short_name for cluster in clusters.values()
    }:
        raise InputError(
            f"--calibrate has a run on {min(unused)}, which --on doesn't name; leave it out"
        )
    precisions = _precisions(question.precision, fixed)

    @cache
    def workload(*keys: tuple[str, Any]) -> Workload:
        return Workload(with_keys(config, dict(keys)))

    def searches(cluster: Cluster, precision: Keys) -> Iterator[tuple[Search, Keys]]:
        for keys in (batch | precision for batch in _batches(plan, cluster)):
            yield Search(workload(*keys.items()), cluster, fixed | keys), keys

    for cluster, precision in ((c, p) for c in clusters.values() for p in precisions):
        narrow = precision.get("compute.quantize")
        if narrow and cluster.peak(narrow) <= cluster.peak("bfloat16"):
            plan.problems.append(f"{cluster.chip.short_name} is no faster in {narrow}; use bf16.")
            continue
        tried = list(searches(cluster, precision))
        rows = [
            _row(plan, one, keys) for search, keys in tried for one in search.best(question.top)
        ]
        plan.layouts += sorted(rows, key=lambda row: row["hours"])[: question.top]
        if not rows:
            problem = f"Nothing fits {cluster}: {tried[0][0].why_none()}"
            if tried[0][0].lacks_memory:
                larger = (c for c in _larger(cluster) if next(searches(c, precision))[0].best(1))
                smallest = next(larger, None)
                problem += (
                    f". The smallest that fits is {smallest}"
                    if smallest
                    else ". Nor does a larger one: set fewer keys, or try another accelerator"
                )
            plan.problems.append(problem + ".")
    plan.problems = list(dict.fromkeys(plan.problems))
    if not plan.layouts:
        raise InputError(" ".join(plan.problems[:3]).removesuffix("."))
    _rank(plan)
    return plan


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


def _batches(plan: Plan, cluster: Cluster) -> list[Keys]:
    """An unset batch stays at its default, unless that leaves chips idle or the critical batch size
    says what a larger one costs."""
    data, devices = plan.config.data, cluster.devices * cluster.slices
    if "data.batch_size" in plan.fixed or (data.batch_size % devices == 0 and not plan.critical):
        return [{}]
    usual = devices * max(_TOKENS_A_DEVICE // data.seq_len, 1)
    if cluster.is_cpu:
        usual = data.batch_size + -data.batch_size % devices
    sizes = [usual, *(usual * 4 // n for n in (1, 2, 8, 16, 32, 64) if plan.critical)]
    return [{"data.batch_size": size} for size in dict.fromkeys(sizes) if size]


def _larger(cluster: Cluster) -> Iterator[Cluster]:
    chip = cluster.chip
    sizes = sorted(tori(chip)) or [n for n in (1, 2, 4) if n < chip.largest_slice] + [
        chip.largest_slice
    ]
    options = [(size, cluster.slices) for size in sizes if size > cluster.chips]
    options += [
        (sizes[-1], n) for n in (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128) if n > cluster.slices
    ]
    return (Cluster(chip, *option) for option in options if not cluster.is_cpu)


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
        "mesh": describe_mesh(dict(reversed(list(place.mesh.items())))),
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
