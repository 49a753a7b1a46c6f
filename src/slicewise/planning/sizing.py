"""The size, the tokens and the batch that a law and the step model favour on each cluster."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

from slicewise.intake.resolve import resolve_config
from slicewise.planning.clusters import Cluster
from slicewise.planning.forecast import Row
from slicewise.planning.plan import NothingFits, PlanOptions, make_plan
from slicewise.planning.sizing_question import Question
from slicewise.spec import limits
from slicewise.spec.config import Config
from slicewise.spec.config_file import given_keys
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import Accelerator, tori
from slicewise.spec.overrides import as_overrides
from slicewise.spec.parameters import active_parameters, flops_per_token, parameter_count
from slicewise.spec.shapes import Keys, usual_batch_tokens

# Muennighoff et al. (arXiv 2305.16264): a token's worth falls by 1/e in 15.4 repeats, and a
# parameter's in 5.3 times the size that suits the text. Four epochs are nearly as good as new text.
_REPEATS, _EXCESS_SIZES, MOST_EPOCHS = 15.4, 5.3, 4
# Bergsma et al. (arXiv 2505.13738): the best batch grows as this power of the tokens, and the
# critical one is 5 to 11 times as large.
_BATCH_POWER, CRITICAL_OVER_BEST = 0.383, 8
SERVING_MFU = 0.3  # assumed
_USUAL_MFU = 0.35  # for the first guess at a size or a cluster
_USUAL_ACCELERATORS, USUAL_HOURS, _MOST_CHIPS = ("h100", "b200", "v6e", "v7x"), 7 * 24, 2**15
_TOKENS_A_DEVICE = (4096, 16_384, 65_536)  # in the larger batches that are tried
_FEWEST_STEPS, _MOST_TOKENS, _MOST_WARMUP = 20, 10**17, 2000
_PATIENCE = 2  # sizes that are no better, before the search turns round


class Speed(NamedTuple):
    """All that the length of a run follows from."""

    batch: int
    tokens_per_second: float  # with failures, saves and evaluations
    start_seconds: float = 0


class Choice(NamedTuple):
    cluster: Cluster
    width: int
    batch: int
    steps: int
    loss: float
    # Lowest first: how many times a limit it takes, and then its loss, or for a target its cost.
    rank: tuple[float, ...]


@dataclass
class Sizing:
    question: Question
    options: PlanOptions
    problems: dict[str, str] = field(default_factory=dict)  # by cluster
    tried: list[Choice] = field(default_factory=list)
    _speeds: dict[tuple[str, int, int], Speed | None] = field(default_factory=dict)

    @cached_property
    def configs(self) -> dict[int, Config]:
        """By width."""
        return self.question.shapes.configs(self.question.typed)

    @cached_property
    def seq_len(self) -> int:
        return next(iter(self.configs.values())).data.seq_len

    @cached_property
    def clusters(self) -> list[Cluster]:
        if not self.options.on:
            return list(self._usual_clusters())
        slices = self.options.slices or [next(iter(self.configs.values())).mesh.slices or 1]
        named = (self.options.catalogue.cluster(*one) for one in product(self.options.on, slices))
        found = list({str(one): one for one in named}.values())
        free = [one.name for one in found if not one.chip.price]
        if free and (self.options.budget or self.question.serve_tokens):
            option = "--budget" if self.options.budget else "--serve-tokens"
            raise InputError(f"{option} needs a price, and {free[0]} has none; give --price")
        return found

    def layouts(self) -> list[Row]:
        """The best sizes of each cluster, the best first."""
        self.options.calibrations  # noqa: B018 (read once, before the options are copied)
        chosen = [one for cluster in self.clusters for one in self._best_on(cluster)]
        if not chosen:
            raise InputError(" ".join([*self.problems.values()][:3]).removesuffix("."))
        rows = [self._layout(one) for one in sorted(chosen, key=_rank)]
        # A run's own length moves its loss a little from what the search saw.
        return rows if self.question.target_loss else sorted(rows, key=_late_and_loss)

    def options_for(self, cluster: Cluster) -> PlanOptions:
        """For the layout alone: the limits and the batch's cost are counted here."""
        options = copy(self.options)
        options.on, options.slices = [cluster.name], [cluster.slices]
        options.deadline = options.budget = options.critical_batch = None
        options.top, options.verify = 1, False
        return options

    def keys(self, width: int, batch: int, steps: int) -> Keys:
        """A whole config, but for its layout."""
        shapes, typed = self.question.shapes, self.question.typed
        keys = shapes.keys | shapes.at(width) | {"data.batch_size": batch}
        if self.question.law.shapes:  # a ladder's warm-up is short, for its shortest runs' sake
            least = min(shapes.keys.get("optim.warmup_steps", 0), steps // 4)
            keys["optim.warmup_steps"] = max(least, min(steps // 100, _MOST_WARMUP))
        length = {} if "run.steps" in typed else {"run.tokens": steps * batch * self.seq_len}
        return keys | length | typed

    def parameters(self, width: int) -> int:
        """As the law counts them. One from a table or a paper is taken to be of dense models."""
        model = self.configs[width].model
        return parameter_count(model) if self.question.law.shapes else active_parameters(model)

    def best_batch(self, tokens: float) -> int:
        """In sequences: the law's own runs', doubled as often as these tokens call for."""
        law = self.question.law
        if not law.shapes:
            return 2 ** max(round(math.log2(usual_batch_tokens(tokens) / self.seq_len)), 0)
        theirs = law.shapes.keys["data.batch_size"] * law.shapes.keys["data.seq_len"]
        doublings = math.floor(_BATCH_POWER * math.log2(law.beyond(1, tokens)["tokens"]))
        return max(round(theirs / self.seq_len), 1) * 2 ** max(doublings, 0)

    def effective_parameters(self, width: int) -> float:
        """Those beyond what the text can teach count for less."""
        own, unique = self.parameters(width), self.question.unique_tokens
        if not unique:
            return own
        return _diminished(own, self.question.law.curve.best_size(unique), _EXCESS_SIZES)

    def effective_tokens(self, tokens: float, batch: int) -> float:
        """The new tokens, in the best batches, that would teach a model as much."""
        best, unique = self.best_batch(tokens), self.question.unique_tokens
        tokens = _diminished(tokens, unique, _REPEATS) if unique else tokens
        critical = self._critical or CRITICAL_OVER_BEST * best
        return tokens * min((critical + best) / (critical + batch), 1)

    def serving_usd(self, cluster: Cluster, width: int) -> float:
        """A forward pass for each token, on the same accelerator at the same price."""
        if not (price := cluster.chip.price):
            return 0
        flops = flops_per_token(self.configs[width].model, self.seq_len) / 3
        rate = SERVING_MFU * cluster.chip.peak_flops["bfloat16"] * 3600
        return self.question.serve_tokens * flops / rate * price.usd

    @cached_property
    def _critical(self) -> float | None:
        return self.options.critical_sequences(self.seq_len)

    def _usual_clusters(self) -> Iterator[Cluster]:
        """For a user who names none: as many chips as the money or the target needs in the time."""
        options, target = self.options, self.question.target_loss
        names = (*_USUAL_ACCELERATORS, *(options.prices or ()))
        found = {chip.name: chip for chip in map(options.catalogue.find, names) if chip}
        flops = self._least_flops(target) if target else 0
        for chip in found.values():
            if chip.price and chip.name != "cpu":
                chip_hours = flops / (_USUAL_MFU * chip.peak_flops["bfloat16"] * 3600)
                chip_hours = chip_hours or (options.budget or 0) / chip.price.usd
                wanted = min(chip_hours / (options.deadline or USUAL_HOURS), _MOST_CHIPS)
                chips = 2 ** math.ceil(math.log2(max(wanted, min(tori(chip), default=1))))
                yield _cluster_of(chip, chips)
                if target and options.deadline:  # in case the guess at its speed is too hopeful
                    yield _cluster_of(chip, 2 * chips)

    def _least_flops(self, loss: float) -> float:
        curve = self.question.law.curve
        return min(
            flops_per_token(config.model, self.seq_len)
            * curve.tokens_for(self.parameters(width), loss)
            for width, config in self.configs.items()
        )

    def _best_on(self, cluster: Cluster) -> list[Choice]:
        """From the size that a steady MFU would favour, down and up while the result improves."""
        widths = list(self.configs)
        guesses = [self._choose(cluster, width, self._guess(cluster, width)) for width in widths]
        start = widths.index(min(filter(None, guesses), key=_rank).width) if any(guesses) else 0
        found: list[Choice] = []
        for way in (widths[start::-1], widths[start + 1 :]):
            misses = 0
            for width in way:
                choice = min(self._choices(cluster, width), key=_rank, default=None)
                if choice and all(choice.rank < other.rank for other in found):
                    misses = 0
                elif found or width > widths[start]:
                    misses += 1
                found += filter(None, [choice])
                if misses == _PATIENCE:
                    break
        self.tried += found
        if found:
            self.problems.pop(str(cluster), None)
        else:
            self.problems.setdefault(str(cluster), self._why_none(cluster))
        return sorted(found, key=_rank)[: self.options.top]

    def _guess(self, cluster: Cluster, width: int) -> Speed:
        flops = _USUAL_MFU * cluster.peak("bfloat16") * cluster.devices * cluster.slices
        each = flops_per_token(self.configs[width].model, self.seq_len)
        return Speed(self._batches(cluster, width, 20 * self.parameters(width))[0], flops / each)

    def _choices(self, cluster: Cluster, width: int) -> Iterator[Choice]:
        """The batch follows from the tokens, and those from the speed at that batch."""
        tokens: float = 20 * self.parameters(width)
        if guess := self._choose(cluster, width, self._guess(cluster, width)):
            tokens = guess.steps * guess.batch * self.seq_len
        first = self._at_batch(cluster, width, self._batches(cluster, width, tokens)[0])
        if first:
            tokens = first.steps * first.batch * self.seq_len
        last = None
        for batch in self._batches(cluster, width, tokens):
            choice = self._at_batch(cluster, width, batch)
            if not choice or (last and last.rank <= choice.rank):
                return
            yield (last := choice)

    def _batches(self, cluster: Cluster, width: int, tokens: float) -> list[int]:
        """The best for the loss that the devices divide, and those that would keep them busier."""
        config, devices = self.configs[width], cluster.devices * cluster.slices
        if "data.batch_size" in self.question.typed:
            return [config.data.batch_size]
        unit, best = devices * config.optim.accumulate, self.best_batch(tokens)
        fuller = [] if cluster.is_cpu else [n * devices / self.seq_len for n in _TOKENS_A_DEVICE]
        sizes = {unit * max(round(size / unit), 1) for size in (best, *fuller) if size >= best}
        return sorted({min(size, limits.SIZE // unit * unit) for size in sizes})

    def _at_batch(self, cluster: Cluster, width: int, batch: int) -> Choice | None:
        if (key := (str(cluster), width, batch)) not in self._speeds:
            self._speeds[key] = None
            try:
                row = self._fastest(cluster, self.keys(width, batch, 100_000))
                rate = row["tokens_per_second"] * row["goodput"]
                self._speeds[key] = Speed(batch, rate, row["start_seconds"])
            except NothingFits as error:
                self.problems[str(cluster)] = f"{error}."
        return (speed := self._speeds[key]) and self._choose(cluster, width, speed)

    def _fastest(self, cluster: Cluster, keys: Keys) -> Row:
        return make_plan(keys, self.options_for(cluster), explain=False).layouts[0]

    def _choose(self, cluster: Cluster, width: int, speed: Speed) -> Choice | None:
        """The most steps within the limits, or the fewest that reach the target."""
        question, options, batch = self.question, self.options, speed.batch
        parameters, each = self.effective_parameters(width), batch * self.seq_len
        price, serving = cluster.chip.price, self.serving_usd(cluster, width)
        usd_a_second = price.usd * cluster.chips * cluster.slices / 3600 if price else math.inf
        unique = question.unique_tokens or _MOST_TOKENS

        def loss(steps: int) -> float:
            return question.law.loss(parameters, self.effective_tokens(steps * each, batch))

        steps = min(MOST_EPOCHS * unique, _MOST_TOKENS) // each
        if question.typed.keys() & {"run.steps", "run.tokens"}:
            steps = self.configs[width].replace("data", batch_size=batch).steps
        elif target := question.target_loss:
            steps = _FEWEST_STEPS + bisect_left(
                range(_FEWEST_STEPS, steps + 1), True, key=lambda steps: loss(steps) <= target
            )
            steps = steps if steps * each <= min(MOST_EPOCHS * unique, _MOST_TOKENS) else 0
        else:
            seconds = (options.deadline or math.inf) * 3600
            if options.budget:
                seconds = min(seconds, (options.budget - serving) / usd_a_second)
            steps = min(
                steps, int((seconds - speed.start_seconds) * speed.tokens_per_second / each)
            )
            steps = steps if steps >= _FEWEST_STEPS else 0
        # No law was measured on models with more parameters than their text has tokens.
        is_too_large = self.parameters(width) > unique
        if not steps or is_too_large or loss(steps) > (question.target_loss or math.inf):
            return None
        seconds = speed.start_seconds + steps * each / speed.tokens_per_second
        usd = seconds * usd_a_second + serving
        overrun = self._overrun(seconds / 3600, usd)
        aim = (usd, seconds) if question.target_loss else (loss(steps), usd, seconds)
        return Choice(cluster, width, batch, steps, loss(steps), (overrun, *aim))

    def _overrun(self, hours: float, usd: float) -> float:
        pairs = (hours, self.options.deadline), (usd, self.options.budget)
        return max([1, *(value / limit for value, limit in pairs if limit)])

    def _why_none(self, cluster: Cluster) -> str:
        if target := self.question.target_loss:
            data = self.question.unique_tokens
            within = f" in {MOST_EPOCHS} epochs of {data:,} tokens" if data else ""
            remedy = "a higher --target-loss" + (", or more --unique-tokens" if data else "")
            return f"No model reaches a loss of {target:g}{within}; give {remedy}."
        served = ", and serves its tokens" if self.question.serve_tokens else ""
        return (
            f"On {cluster}, no model takes {_FEWEST_STEPS} steps within the limits{served}; give "
            "more time, money or data, or a smaller cluster."
        )

    def _layout(self, choice: Choice) -> Row:
        """At its own length, which has its own share of starting, saving and evaluating."""
        cluster, width, batch, steps = choice[:4]
        question, serving = self.question, self.serving_usd(cluster, width)
        is_free = not (question.target_loss or question.typed.keys() & {"run.steps", "run.tokens"})
        while True:
            row = self._fastest(cluster, keys := self.keys(width, batch, steps))
            overrun = self._overrun(row["hours"], (row["cost_usd"] or 0) + serving)
            if overrun == 1 or not is_free or steps <= _FEWEST_STEPS:
                break
            steps = max(int(steps / overrun), _FEWEST_STEPS)
        config, tokens = resolve_config(keys), steps * batch * self.seq_len
        point = self.effective_parameters(width), self.effective_tokens(tokens, batch)
        unique = question.unique_tokens
        return row | {
            "overrides": as_overrides(given_keys(keys, row["overrides"])),
            "parameters": parameter_count(config.model),
            "layers": config.model.layers,
            "width": width,
            "loss": question.law.loss(*point),
            "loss_range": question.law.loss_range(*point),
            "beyond": question.law.beyond(self.parameters(width), tokens),
            "effective_tokens": round(point[1]),
            "epochs": tokens / unique if unique else None,
            "serving_usd": serving if question.serve_tokens else None,
            "within_limits": overrun == 1,
        }


def _diminished(amount: float, full: float, decay: float) -> float:
    """Up to `full`, all of it counts. The rest adds at most `decay` times as much."""
    return full * (1 - decay * math.expm1((1 - amount / full) / decay)) if amount > full else amount


def _cluster_of(chip: Accelerator, chips: int) -> Cluster:
    """A power of two of them, in the largest slices that there are."""
    sizes = tori(chip) or range(1, chip.largest_slice + 1)
    chips = max(chips, 4) if chips == 2 and 2 not in sizes else chips
    each = max(size for size in sizes if chips % size == 0)
    return Cluster(chip, each, chips // each)


def _rank(choice: Choice) -> tuple[float, ...]:
    return choice.rank


def _late_and_loss(row: Row) -> tuple[bool, float]:
    return not row["within_limits"], row["loss"] if row["within_limits"] else row["hours"]
