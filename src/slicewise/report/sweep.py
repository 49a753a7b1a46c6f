"""A sweep in words and in tables of text, and for programs."""

import os
import statistics
from collections.abc import Iterator
from typing import Any

from slicewise.analysis.critical_batch import TradeOff, convergence_scaling
from slicewise.analysis.sweep import BATCH, Result, Setting, Sweep, read_result
from slicewise.analysis.system import Unknown
from slicewise.report.findings import Grid, figure, on_critical_batch
from slicewise.report.terminal import Terminal, amount, counted
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import Trial

_GROWTHS = (2, 4, 8)
_MOST_NAMED = 4


def as_result(sweep: Sweep, folder: RunFolder) -> dict[str, Any]:
    fit = sweep.trade_off if isinstance(sweep.trade_off, TradeOff) else None
    runs = [
        {
            "dir": str(one.trial.folder.path),
            "overrides": one.trial.overrides,
            **one.outcome._asdict(),
            "eval_loss": one.eval_loss,
            "tokens_to_target": one.tokens_to_target,
        }
        for one in sweep.results
    ]
    return {
        "dir": str(folder.path),
        "runs": runs,
        "best": sweep.best and str(sweep.best.trial.folder.path),
        "critical_batch_size": fit and fit.critical,
        "critical_batch_range": fit and [fit.low, fit.high],
        "batches": list(_batches(sweep)),
        "findings": findings(sweep),
    }


def _batches(sweep: Sweep) -> Iterator[dict[str, Any]]:
    fit = sweep.trade_off if isinstance(sweep.trade_off, TradeOff) else None
    for batch, setting in sweep.by_batch.items():
        scales = [one.noise_scale for one in setting.results if one.noise_scale]
        yield {
            "batch_size": batch,
            "dir": str(setting.results[0].trial.folder.path),
            "lr": setting.results[0].trial.config.optim.lr,
            "steps_to_target": sweep.steps(setting),
            "tokens_to_target": setting.score,
            "noise_scale": statistics.fmean(scales) if scales else None,
            "convergence_scaling": fit
            and {str(n): convergence_scaling(batch, n, fit.critical) for n in _GROWTHS},
        }


def show_trials(trials: list[Trial], left: list[Trial], terminal: Terminal) -> None:
    rows = [
        [*one.values.values(), f"{one.config.steps:,}", "to run" if one in left else "done"]
        for one in trials
    ]
    terminal.table([*trials[0].values, "Steps", ""], rows)
    terminal.say()


def show_sweep(sweep: Sweep, folder: RunFolder, terminal: Terminal) -> None:
    for grid in filter(None, (ranking(sweep), batch_grid(sweep))):
        terminal.say()
        terminal.table(*grid)
    terminal.say()
    for line in (*findings(sweep), *failures(sweep)):
        terminal.paragraph(line, "- ")
    if sweep.best:
        best = os.path.join(folder.name, sweep.best.trial.folder.path.name)
        terminal.say()
        terminal.facts({"Best": best, "Page": os.path.join(folder.name, "report.html")})


def ending(trial: Trial) -> str:
    result = read_result(trial)
    if result.tokens_to_target:
        return f"reached the target in {amount(result.tokens_to_target)} tokens"
    if result.eval_loss is not None:
        return f"evaluation loss {result.eval_loss:.4f}"
    return ": ".join(filter(None, result.outcome))


def measure(sweep: Sweep) -> str:
    return f"Tokens to a loss of {sweep.target:g}" if sweep.target else "Evaluation loss"


def score(sweep: Sweep, value: float | None) -> str:
    return "-" if value is None else amount(value) if sweep.target else f"{value:.4f}"


def name(setting: Setting) -> str:
    return " ".join(f"{axis}={value}" for axis, value in setting.values.items())


def remark(sweep: Sweep, setting: Setting) -> str:
    def fate(one: Result) -> str:
        missed = one.eval_loss is not None and sweep.score(one) is None
        return "missed the target" if missed else one.outcome.status

    if fates := [fate(one) for one in setting.results if sweep.score(one) is None]:
        share = f"{fates.count(fates[0])} of {len(setting.results)} " * (len(setting.results) > 1)
        return share + fates[0]
    best = sweep.settings[0]
    return "best" if setting is best else "within the spread" * setting.within_spread_of(best)


def ranking(sweep: Sweep) -> Grid:
    seeded = any(one.spread is not None for one in sweep.settings)
    rows = [
        [*one.values.values(), score(sweep, one.score)]
        + [score(sweep, one.spread)] * seeded
        + [remark(sweep, one)]
        for one in sweep.settings
    ]
    return Grid([*sweep.axes, measure(sweep), *["± over seeds"] * seeded, ""], rows)


def batch_grid(sweep: Sweep) -> Grid | None:
    rows = [
        {
            "Batch": f"{one['batch_size']:,}",
            "Best rate": f"{one['lr']:g}",
            "Steps": f"{one['steps_to_target']:,.0f}",
            "Tokens": amount(one["tokens_to_target"]),
            "Noise scale": one["noise_scale"] and figure(one["noise_scale"]),
            **{f"At {n}x chips": f"{x:.0%}" for n, x in (one["convergence_scaling"] or {}).items()},
        }
        for one in _batches(sweep)
    ]
    if len(rows) < 2:
        return None
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return Grid(header, [[row[title] or "-" for title in header] for row in rows])


def failures(sweep: Sweep) -> list[str]:
    failed = (one for one in sweep.results if one.outcome.reason)
    return [f"{one.trial.label} {one.outcome.status}: {one.outcome.reason}." for one in failed]


def findings(sweep: Sweep) -> list[str]:
    if not sweep.best:
        return ["No trial has finished."]
    best, loss = sweep.settings[0], sweep.best.eval_loss
    lines = [f"The best is {name(best)}, with an evaluation loss of {best.score or loss:.4f}."]
    if sweep.target:
        tokens = amount(best.score or sweep.best.tokens_to_target or 0)
        lines = [f"The best is {name(best)}: a loss of {sweep.target:g} in {tokens} tokens."]
    if close := [name(one) for one in sweep.settings[1:] if one.within_spread_of(best)]:
        whose = "; ".join(close) if len(close) <= _MOST_NAMED else counted(len(close), "setting")
        lines.append(f"Its lead is within the spread of the seeds over {whose}.")
    if len(sweep.by_batch) > 1:  # where a smaller batch always takes fewer tokens
        contenders, skipped = list(sweep.by_batch.values()), [BATCH]
    else:
        contenders, skipped = [best], []
    for axis in sweep.axes:
        if edged := [one for one in contenders if axis in sweep.edges(one, skipped)]:
            values = " and ".join(dict.fromkeys(one.values[axis] for one in edged))
            batches = ", ".join(str(b) for b, one in sweep.by_batch.items() if one in edged)
            where = f" at batch {batches}" * bool(skipped)
            lines.append(
                f"The best {axis}{where} is on the edge of the grid, at {values}; "
                "a better one may lie beyond it."
            )
    return [*lines, *_on_batches(sweep)]


def _on_batches(sweep: Sweep) -> Iterator[str]:
    configs, fit = [one.trial.config for one in sweep.results], sweep.trade_off
    if len({config.data.batch_size for config in configs}) < 2:
        return
    if isinstance(fit, Unknown):
        yield f"No critical batch size: {fit.reason}."
    else:
        yield (
            f"{on_critical_batch(fit.critical, fit.low, fit.high)} With that batch, of "
            f"{amount(fit.critical * configs[0].data.seq_len)} tokens, the target takes twice the "
            "fewest tokens and twice the fewest steps."
        )
        if any(config.optim.schedule != "constant" for config in configs):
            yield (
                "With a decaying rate, the steps to a target depend on the run's length; "
                "optim.schedule=constant gives a sounder fit."
            )
    if early := [str(b) for b, setting in sweep.by_batch.items() if not sweep.is_timed(setting)]:
        yield (
            f"The fit leaves out batch {', '.join(early)}, which passed the target before its "
            "first evaluation; lower eval.every."
        )
