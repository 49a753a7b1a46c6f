"""A whole plan: the best layouts of every cluster, ranked."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import yaml

from slicewise.data.corpus import with_vocabulary
from slicewise.data.tokenizer import load_tokenizer
from slicewise.families.resolve import resolve_config
from slicewise.planning.clusters import Cluster
from slicewise.planning.forecast import CHIP_HOURS_TO_FAILURE, Assumptions, Row, forecast
from slicewise.planning.job import Workload
from slicewise.planning.market import Market
from slicewise.planning.measured import corrections
from slicewise.planning.question import Question
from slicewise.planning.search import Keys, Search, with_keys
from slicewise.planning.verify import compile_layout
from slicewise.spec import limits
from slicewise.spec.cluster import tori
from slicewise.spec.config import Config
from slicewise.spec.config_file import flatten, given_keys, nested
from slicewise.spec.errors import InputError
from slicewise.spec.mesh import divisors
from slicewise.spec.parameters import parameter_count

_TOKENS_A_DEVICE = 8192  # in a batch that is the planner's to choose
_OTHER_BATCHES = (4, 2, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)  # times that
_MORE_SLICES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_VERIFIED = 3


@dataclass
class Plan:
    question: Question
    config: Config
    given: Assumptions
    layouts: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def best(self) -> Row | None:
        return next(filter(_usable, self.layouts), None)

    def as_yaml(self, row: Row) -> str:
        """The user's keys and the layout's. The rest keep their defaults."""
        keys = given_keys(self.given.fixed, row["overrides"])
        keys.pop("compute.executable", None)  # which no config file may name
        typed = flatten(resolve_config(keys).model_dump(mode="json"))
        tree = nested({key: value for key, value in typed.items() if key in keys})
        heading = f"# Planned for {row['slices']} x {row['cluster']}.\n"
        return heading + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def make_plan(fixed: Keys, question: Question, waiting: Callable[[str], Any]) -> Plan:
    """`fixed` has the user's keys. `waiting` gives a context for each compilation."""
    market, config = Market(question.hardware, question.prices), resolve_config(fixed)
    if "vocab_size" not in config.model.model_fields_set:
        config = with_vocabulary(config, load_tokenizer(config.data.tokenizer))
    named = product(question.on, question.slices or [config.mesh.slices or 1])
    clusters = {str(one): one for one in (market.cluster(*pair) for pair in named)}.values()
    if question.budget and (free := [one.name for one in clusters if not one.chip.price]):
        raise InputError(f"--budget needs a price, and {free[0]} has none; give it with --price")
    measured = corrections(question.calibrate, market)
    if unused := measured.keys() - {one.chip.short_name for one in clusters}:
        raise InputError(f"--calibrate has a run on {min(unused)}, and --on has none; leave it out")
    critical = question.critical_sequences(config.data.seq_len)
    given = Assumptions(fixed, question.mtbf or CHIP_HOURS_TO_FAILURE, critical, measured)

    plan = Plan(question, config, given)
    for cluster, precision in product(clusters, _precisions(question, fixed)):
        _add_layouts(plan, cluster, precision)
    plan.problems = list(dict.fromkeys(plan.problems))
    if not plan.layouts:
        raise InputError(" ".join(plan.problems[:3]).removesuffix("."))
    _rank(plan)
    for row in list(filter(_usable, plan.layouts))[:_VERIFIED] if question.verify else ():
        with waiting(f"Compiling {row['mesh']} for {row['slices']} x {row['cluster']}"):
            row["compiled"] = compile_layout(plan.as_yaml(row), row["cluster"], row["slices"])
    plan.layouts.sort(key=lambda row: not _usable(row))
    return plan


def _precisions(question: Question, fixed: Keys) -> list[Keys]:
    if question.precision and "compute.quantize" in fixed:
        raise InputError("--precision chooses compute.quantize, which is set; leave one out")
    options = [{} if one == "bfloat16" else {"compute.quantize": one} for one in question.precision]
    for keys in options:
        resolve_config(fixed, keys)  # which refuses what doesn't work in 8 bits
    return options or [{}]


def _add_layouts(plan: Plan, cluster: Cluster, precision: Keys) -> None:
    narrow, top = precision.get("compute.quantize"), plan.question.top
    if narrow and cluster.peak(narrow) <= cluster.peak("bfloat16"):
        plan.problems.append(f"{cluster.chip.short_name} is no faster in {narrow}; use bf16.")
        return
    searches = _searches(plan, cluster, precision)
    rows = [
        forecast(layout.job, keys | layout.keys, plan.given)
        for search, keys in searches
        for layout in search.best(top)
    ]
    plan.layouts += sorted(rows, key=pace)[:top]
    if not rows:
        plan.problems.append(_nothing_fits(plan, searches[0][0], precision))


def _searches(plan: Plan, cluster: Cluster, precision: Keys) -> list[tuple[Search, Keys]]:
    """One for each batch size to try. An unset batch stays at its default, unless that leaves
    chips idle, or the critical batch size says what a larger one costs."""
    data, fixed, critical = plan.config.data, plan.given.fixed, plan.given.critical
    unit = cluster.devices * cluster.slices * plan.config.optim.accumulate
    usual = unit * max(min(_TOKENS_A_DEVICE // data.seq_len, limits.SIZE // unit), 1)
    if cluster.is_cpu:
        usual = data.batch_size + -data.batch_size % unit
    sizes = [usual, *(int(usual * times) for times in _OTHER_BATCHES if critical)]
    sizes = [size for size in dict.fromkeys(sizes) if 0 < size <= limits.SIZE]
    options = [{"data.batch_size": size} | precision for size in sizes]
    if "data.batch_size" in fixed or not sizes or (data.batch_size % unit == 0 and not critical):
        options = [precision]
    return [(Search(Workload(with_keys(plan.config, k)), cluster, fixed), k) for k in options]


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


def pace(row: Row) -> float:
    """Hours for a token's worth of progress: `run.steps` is more tokens at a larger batch."""
    return row["hours"] / row["tokens"] * (1 + (row["extra_tokens"] or 0))


def price(row: Row) -> float:
    """Dollars for the same."""
    return row["cost_usd"] / row["hours"] * pace(row) if row["cost_usd"] else math.inf


def _usable(row: Row) -> bool:
    return row["within_limits"] and (row["compiled"] is None or row["compiled"]["fits"])


def _rank(plan: Plan) -> None:
    """The fastest first, or with a deadline the cheapest that meets it."""
    deadline, budget, rows = plan.question.deadline, plan.question.budget, plan.layouts
    bases: dict[tuple[str, str], Row] = {}
    for row in sorted(rows, key=lambda row: (row["chips"], pace(row))):
        bases.setdefault((row["accelerator"], row["precision"]), row)
    fastest = math.inf  # of those that are as cheap
    for row in sorted(rows, key=lambda row: (price(row), pace(row))):
        row["on_frontier"], fastest = pace(row) <= fastest, min(fastest, pace(row))
    for row in rows:
        in_time = not deadline or row["hours"] <= deadline
        row["within_limits"] = in_time and (not budget or row["cost_usd"] <= budget)
        base = bases[row["accelerator"], row["precision"]]
        known = plan.given.critical or base["global_batch"] == row["global_batch"]
        scaling = pace(base) * base["chips"] / (pace(row) * row["chips"])
        row["convergence_scaling"] = scaling if known else None
    rows.sort(key=lambda row: (price(row) if deadline and row["within_limits"] else 0, pace(row)))
