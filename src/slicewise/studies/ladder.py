"""A ladder: one config at several sizes and lengths, from its budget to its scaling law."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from slicewise.analysis.law_report import ladder_report
from slicewise.intake.request import new_request
from slicewise.planning.clusters import Catalogue, Cluster, cpu_cluster
from slicewise.planning.job import job_for
from slicewise.planning.slurm import srun
from slicewise.planning.step import step_seconds
from slicewise.report.outputs import PAGE, study_output
from slicewise.report.tables import Table, dollars, duration
from slicewise.report.terminal import Terminal, amount, plural
from slicewise.runs import plugins
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import Previous
from slicewise.runs.trials import FINISHED, Ladder, Trial, read_ladder, read_trials, write_trials
from slicewise.spec import limits
from slicewise.spec.config import Config
from slicewise.spec.config_file import LENGTHS, given_keys
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import usable_cores
from slicewise.spec.overrides import as_overrides
from slicewise.spec.parameters import active_parameters, parameter_count
from slicewise.spec.shapes import OF_ONE_RUN, OF_THE_LARGE_RUN, Keys, Shapes
from slicewise.studies.grid import Grid, read_grid
from slicewise.studies.pool import (
    WORKER_COMMAND,
    LocalDevices,
    Worker,
    find_local_devices,
    run_trials,
    split_devices,
)
from slicewise.studies.rungs import (
    TOKENS_A_PARAMETER,
    Budget,
    Design,
    Designer,
    Rung,
    branch_step,
    own_steps,
)
from slicewise.studies.slurm import JobScript
from slicewise.studies.sweep import is_left
from slicewise.studies.trials import make_trials, read_inputs, study_folder, trial_flops, trial_key

_BASE_WIDTH = 128  # the widest with the highest default rate, which its embeddings keep under muP
_PLANNED_SHARE = 0.85  # of a budget in time, since a step's time is a prediction
_COMPILE_SECONDS, _RUNG_SECONDS = 8, 2  # assumed: for each size, and to restore, evaluate and save
_CHOSEN = (
    *(*LENGTHS, "phases", "eval.target_loss", "data.start_batch_size", "compute.executable"),
    *("optim.schedule_steps", "optim.decay_steps", "checkpoint.keep_every"),
)


def ladder(
    source: str | None,
    overrides: Sequence[str],
    terminal: Terminal,
    *,
    budget: str,
    devices: int | None,
    parallel: int | None,
    slurm: bool,
    dry_run: bool,
) -> tuple[dict[str, Any], int | None]:
    """The result so far, and the signal that stopped the ladder if one did."""
    began, limit = time.monotonic(), Budget.parse(budget)
    limits.check(devices, limits.SIMULATED_DEVICES, f"--devices {devices}")
    limits.check(parallel, limits.PROCESSES, f"--parallel {parallel}")
    if slurm and limit.unit != "flops":
        raise InputError("with --slurm the trials' devices are unknown; give --ladder in FLOPs")
    grid = read_grid(source, overrides, needs_axes=False)
    keys = _ladder_keys(grid)
    folder = study_folder(keys.setdefault("run.dir", "runs/ladder"))
    earlier, page = read_ladder(folder), study_output(folder, "report.html", PAGE)
    local = None if slurm else find_local_devices(devices, parallel)
    machine = _Machine(local, parallel or 1)
    seconds = machine.seconds_of(limit)

    record, designer = _describe(keys, grid.file.get("derive"), machine, terminal)
    done = []
    if earlier and earlier.identity == record.identity:
        done = [_rung(one) for one in read_trials(folder) if one.folder.has_steps]
        designer.batch = earlier.shapes.keys["data.batch_size"]
        designer.warmup = earlier.shapes.keys.get("optim.warmup_steps", 0)
    if earlier and done and earlier.budget == list(limit):  # whatever the machine is now
        rungs = [_rung(one) for one in read_trials(folder)]
        design = Design(designer.batch or 1, designer.warmup or 0, rungs)
    else:
        design = _within(designer, limit, seconds, machine, budget)
        design = design._replace(rungs=sorted({*design.rungs, *done}))
    chosen = {"data.batch_size": design.batch, "optim.warmup_steps": design.warmup}
    record = record._replace(shapes=record.shapes.with_keys(chosen), budget=list(limit))
    trials = _trials(record.shapes, keys, design, folder, terminal)
    plugins.check_edits((Previous(trial.folder), trial.config) for trial in trials)
    left = [trial for trial in trials if is_left(trial, [*FINISHED, "diverged"])]
    script = JobScript(folder, "sweep", "sweep.json") if left and slurm else None
    groups = split_devices(local, trials, machine.groups) if local else []

    terminal.table(*_sizes_table(trials, left))
    terminal.say()
    terminal.facts(_facts(folder, trials, left, machine, design, designer))
    if dry_run:
        return ladder_report(folder, record, trials).result, None

    with folder.locked():
        write_trials(folder, trials, record)
        options = ["--devices", str(groups[0].devices)] if local and local.platform == "cpu" else []
        workers = [Worker([str(folder.path), *options], group) for group in groups]
        until = seconds and began + seconds
        signal = run_trials(left, workers, terminal, until) if left and workers else None
        report = ladder_report(folder, record, trials)
        if report.result["law"] or not slurm:
            page.write(report.page())
            terminal.say()
            report.show(terminal)
        if until and time.monotonic() > until and not signal:
            terminal.say(f"\nThe {budget} ran out. The same command goes on, for as much again.")
        if script:
            terminal.say("\nSubmit this, with one trial's resources, then give the ladder again:")
            terminal.say(f"  {_write_array(script, left, parallel)}")
    return report.result, signal


def _ladder_keys(grid: Grid) -> Keys:
    """A file may be that of the large run, whose length, batch and layout suit no rung."""
    if grid.axes:
        raise InputError(
            f"a ladder has axes of its own, and {next(iter(grid.axes))} has several values; give "
            "each value a ladder, and compare them with slicewise fit A --against B"
        )
    typed = given_keys(None, grid.fixed)
    if clash := [key for key in _CHOSEN if key in typed]:
        raise InputError(f"a ladder chooses each run's length and schedule; leave {clash[0]} out")
    if str(typed.get("optim.schedule", "wsd")).lower() != "wsd":
        raise InputError(
            "a ladder's runs share steps, which takes optim.schedule=wsd; leave it out"
        )
    keys = given_keys(grid.file, grid.fixed)
    if loaded := [key for key in ("model.load", "run.fork") if key in keys]:
        raise InputError(
            f"a ladder trains new models; leave {loaded[0]} out, and give the architecture by "
            "model.preset or the other model keys"
        )
    own = {k: v for k, v in keys.items() if k in typed or not OF_THE_LARGE_RUN.fullmatch(k)}
    return own | {"optim.schedule": "wsd"}


class _Machine:
    """The devices at hand, and how long the planner expects a ladder to take on them."""

    def __init__(self, local: LocalDevices | None, groups: int) -> None:
        self.local, self.groups = local, groups
        self.devices = max(local.devices // groups, 1) if local else 1
        self.cluster: Cluster | None = None  # of one rung
        if local and local.platform == "cpu":
            self.cluster = cpu_cluster(self.devices, 1, max(len(usable_cores()) // groups, 1))
        elif local and (chip := Catalogue().find(local.kind)):
            self.cluster = Cluster(chip, max(self.devices // chip.devices_per_chip, 1))
        self._step_seconds = cache(self._predict)

    @property
    def usd_per_second(self) -> float | None:
        price = self.cluster and self.cluster.chip.price
        return (
            price.usd * self.cluster.chips * self.groups / 3600 if self.cluster and price else None
        )

    def seconds_of(self, budget: Budget) -> float | None:
        if budget.unit == "flops":
            return None
        kind = self.local and self.local.kind
        if not self.cluster:
            raise InputError(f"the speed of {kind} is not known; give --ladder in FLOPs, as 1e19")
        if budget.unit == "seconds":
            return budget.amount
        if not self.usd_per_second:
            raise InputError(f"{kind} has no list price; give --ladder a time, as in 20min")
        return budget.amount / self.usd_per_second

    def seconds(self, design: Design, designer: Designer, rungs: Sequence[Rung] = ()) -> float:
        """For these rungs, or for all. Those of one size follow one another."""
        each = Counter[int]()
        for rung, steps in own_steps(design, designer.config).items():
            if rung in (rungs or design.rungs):
                step = self._step_seconds(designer.configs[rung.width], design.batch)
                start = _RUNG_SECONDS + (rung.width not in each) * _COMPILE_SECONDS
                each[rung.width] += round(steps * step + start)
        return max(each.total() / self.groups, *each.values())

    def _predict(self, config: Config, batch: int) -> float:
        assert self.cluster, "only known devices are timed"
        return step_seconds(job_for(self.cluster, config.replace("data", batch_size=batch)))


def _describe(
    keys: Keys, rules: Any, machine: _Machine, terminal: Terminal
) -> tuple[Ladder, Designer]:
    """The data is read here, once for all rungs."""
    config = new_request(keys).config
    if config.optim.name == "sgd":
        raise InputError("a ladder carries rates over by muP, which sgd lacks; use adamw or muon")
    if not keys.keys() & {"model.mup_base_width", "optim.lr", "model.init_std"}:
        keys = keys | {"model.mup_base_width": min(config.model.width, _BASE_WIDTH)}
    request = new_request(keys)
    inputs = read_inputs(request, terminal.progress)
    config = request.with_keys(inputs.keys).saved_config()
    shapes, read = Shapes.of(config, rules), inputs.data.config
    unique = read.tokens_by(read.steps) / max(inputs.data.epochs().values())
    batch = config.data.batch_size if "data.batch_size" in keys else None
    warmup = config.optim.warmup_steps if "optim.warmup_steps" in keys else None
    identity = trial_key(config, [*inputs.fingerprints, repr((batch, warmup, shapes.powers))])
    devices = machine.devices * config.optim.accumulate
    designer = Designer(shapes.configs(), unique, devices, batch, warmup)
    return Ladder(shapes, round(unique), identity, []), designer


def _within(
    designer: Designer, limit: Budget, seconds: float | None, machine: _Machine, typed: str
) -> Design:
    cost: Callable[[Design], float] = designer.flops
    if seconds:

        def cost(design: Design) -> float:
            return machine.seconds(design, designer) / _PLANNED_SHARE

    least = cost(designer.smallest())
    if design := designer.largest(lambda one: cost(one) <= (seconds or limit.amount)):
        return design
    needed = duration(least / 60) if seconds else f"{least:.2g} FLOPs"
    raise InputError(
        f"--ladder {typed} is too little: the smallest ladder of this config takes {needed}; give "
        "more, or a smaller vocabulary, data.batch_size or data.seq_len"
    )


def _rung(trial: Trial) -> Rung:
    return Rung(trial.config.model.width, trial.config.steps)


def _trials(
    shapes: Shapes, keys: Keys, design: Design, folder: RunFolder, terminal: Terminal
) -> list[Trial]:
    """Each keeps its last checkpoint at the peak rate, and the next longer one branches there."""
    config = new_request(shapes.keys).config
    layout = {key: value for key, value in keys.items() if OF_ONE_RUN.fullmatch(key)}
    layout.pop("model.preset", None)
    usual = {"eval.every": 0, "checkpoint.every": 0, "checkpoint.keep": 1}
    axis = {
        f"{width}x{steps}": as_overrides(
            shapes.at(width)
            | {"run.steps": steps, "checkpoint.keep_every": branch_step(config, steps)}
        )
        for width, steps in design.rungs
    }
    grid = Grid(usual | shapes.keys | layout, [], {"rung": axis})
    trials: list[Trial] = []
    for trial in make_trials(grid, folder, terminal.progress):
        values = dict(zip(("model.width", "run.steps"), map(str, _rung(trial)), strict=True))
        trial = trial._replace(values=values, overrides=as_overrides(values))
        shorter = [one for one in trials if _rung(one).width == _rung(trial).width]
        trials.append(trial.branching(_fork_of(trial, shorter)))
    return trials


def _fork_of(trial: Trial, shorter: list[Trial]) -> tuple[str, int] | None:
    """The rung and the step. One that has begun keeps its own."""
    if trial.folder.has_steps:
        fork = trial.folder.info().get("fork")
        return (fork["dir"].rpartition("/")[2], fork["step"]) if fork else None
    for one in reversed(shorter):
        step = one.config.checkpoint.keep_every
        has_ended = one.outcome().status in (*FINISHED, "diverged")
        is_kept = not has_ended or step in one.folder.saved.steps()
        if is_kept and step >= max(one.config.optim.warmup_steps, 1):
            return one.folder.path.name, step
    return None


def _write_array(script: JobScript, trials: list[Trial], most: int | None) -> str:
    """A task for each size, which trains its rungs in turn."""
    sizes: dict[int, list[str]] = {}
    for trial in trials:
        sizes.setdefault(_rung(trial).width, []).append(trial.folder.path.name)
    array = f"array=0-{len(sizes) - 1}" + (f"%{most}" if most else "")
    return script.write(
        [array],
        *("sizes=(", *(f"  {shlex.quote(' '.join(one))}" for one in sizes.values()), ")"),
        "for trial in ${sizes[$SLURM_ARRAY_TASK_ID]}; do",
        f'  {srun(WORKER_COMMAND)} "$folder" --trial "$trial" || exit',
        "done",
    )


def _sizes_table(trials: list[Trial], left: list[Trial]) -> Table:
    sizes: dict[int, list[Trial]] = {}
    for trial in trials:
        sizes.setdefault(_rung(trial).width, []).append(trial)
    rows = [
        [
            amount(parameter_count(model := own[0].config.model)),
            *map(str, (model.layers, model.width, f"{model.heads} x {model.head_dim}")),
            ", ".join(amount(one.config.tokens_by(one.config.steps)) for one in own),
            f"{count} to run" if (count := sum(one in left for one in own)) else "done",
        ]
        for own in sizes.values()
    ]
    return Table(["Parameters", "Layers", "Width", "Heads", "Tokens", ""], rows)


def _facts(
    folder: RunFolder,
    trials: list[Trial],
    left: list[Trial],
    machine: _Machine,
    design: Design,
    designer: Designer,
) -> Mapping[str, str]:
    top = trials[-1].config
    apart = sum(
        trial_flops(one._replace(config=one.config.replace("run", fork=None))) for one in left
    )
    flops = sum(map(trial_flops, left))
    work = f"{plural(len(left), 'run')} and {flops:.2g} FLOPs; with no branches, {apart:.2g}"
    facts = {
        "Ladder": folder.name,
        "Batch": f"{design.batch:,} x {top.data.seq_len:,} tokens",
        "Rate": f"{top.optim.lr:g} at width {top.model.mup_base_width}, carried over by muP",
        "Schedule": f"{plural(design.warmup, 'step')} of warm-up, and a cooldown over the last "
        f"{top.optim.decay_fraction:.0%}",
        "To run": work if left else "nothing",
    }
    with suppress(InputError):  # a layout that the planner can't time
        if left and machine.cluster and machine.local:
            seconds = machine.seconds(design, designer, [*map(_rung, left)])
            price = machine.usd_per_second
            cost = f" and {dollars(seconds * price)}" if price else ""
            each = plural(machine.devices, f"{machine.local.kind} device")
            facts["Time"] = f"about {duration(seconds / 60)}{cost}, with {each} for a run"
    if (ratio := top.tokens_by(top.steps) / active_parameters(top.model)) < TOKENS_A_PARAMETER / 2:
        has_more = top.tokens_by(2 * top.steps) <= designer.unique_tokens
        facts["Note"] = (
            f"the largest run has {ratio:.2g} tokens a parameter, where a good model has about "
            f"{TOKENS_A_PARAMETER};\ngive {'a larger budget' if has_more else 'more text'}"
        )
    ours = {trial.folder.path for trial in trials}
    if others := sum(file.parent not in ours for file in folder.path.glob("*/run.json")):
        facts["Left out"] = f"{plural(others, 'earlier run')} here, with other settings or data"
    return facts
