"""A sweep as a document."""

import os
import statistics
from collections.abc import Iterator
from typing import Any

from slicewise.analysis.critical_batch import convergence_scaling
from slicewise.analysis.findings import on_critical_batch
from slicewise.analysis.sweep import BATCH, Setting, Sweep
from slicewise.analysis.sweep_charts import (
    batch_charts,
    metric_charts,
    result_charts,
    score_name,
    score_text,
)
from slicewise.analysis.unknown import Unknown
from slicewise.report.document import Document, Section
from slicewise.report.figures import Columns, Table, figure, tabulate, whole
from slicewise.report.terminal import amount, counted
from slicewise.runs.folder import RunFolder

_GROWTHS = (2, 4, 8)
_MOST_NAMED = 4
_EQUAL_TOKENS = 1.1  # a length in tokens is rounded to whole steps
_BATCHES: Columns = {
    "batch_size": ("Batch", whole),
    "lr": ("Best rate", "{:g}".format),
    "steps_to_target": ("Steps", "{:,.0f}".format),
    "tokens_to_target": ("Tokens", amount),
    "noise_scale": ("Noise scale", figure),
    **{str(growth): (f"At {growth}x chips", "{:.0%}".format) for growth in _GROWTHS},
}
_GLOSSARY = (
    "With several seeds, a figure is their mean and ± is their standard deviation. Two settings "
    "are within the spread where their ranges of ± overlap.",
    "Tokens and steps to a target are interpolated between the evaluations on either side of it.",
    "At 2x chips is the convergence scaling to expect if the chips and the batch both double and a "
    "step takes no longer: the speed-up to the target, over 2. The noise scale is in sequences.",
)


def as_document(sweep: Sweep, folder: RunFolder) -> Document:
    fit, batches, findings = sweep.trade_off or None, list(_batches(sweep)), _findings(sweep)
    runs = [
        {
            "dir": str(one.trial.folder.path),
            "overrides": one.trial.overrides,
            **one.outcome._asdict(),
            "eval_loss": one.eval_loss,
            "eval_bits_per_byte": one.last_evaluation.get("eval_bits_per_byte"),
            "tokens_to_target": one.tokens_to_target,
            "score": sweep.score(one),
        }
        for one in sweep.results
    ]
    result = {
        "dir": str(folder.path),
        "runs": runs,
        "best": sweep.best and str(sweep.best.trial.folder.path),
        "ranked_by": score_name(sweep).lower() if sweep.yardstick else None,
        "critical_batch_size": fit and fit.critical,
        "critical_batch_range": fit and [fit.low, fit.high],
        "batches": batches,
        "findings": findings,
    }
    sections = [Section("Ranking", [_ranking(sweep)], charts=lambda: result_charts(sweep))]
    if len(batches) > 1:
        table = tabulate([one | (one["convergence_scaling"] or {}) for one in batches], _BATCHES)
        sections.append(Section("Batch size", [table], charts=lambda: batch_charts(sweep)))
    sections.append(Section("Metrics", charts=lambda: metric_charts(sweep)))
    failed = (one for one in sweep.results if one.outcome.reason)
    failures = [f"{one.trial.label} {one.outcome.status}: {one.outcome.reason}." for one in failed]
    sections.append(Section("Unfinished trials", lines=failures))
    document = Document(folder.path.name, result, sections, findings, _GLOSSARY)
    if sweep.best:
        best = os.path.join(folder.name, sweep.best.trial.folder.path.name)
        document.footer = {"Best": best, "Page": os.path.join(folder.name, "report.html")}
    return document


def _batches(sweep: Sweep) -> Iterator[dict[str, Any]]:
    fit = sweep.trade_off or None
    for batch, setting in sweep.by_batch.items():
        scales = [one.noise_scale for one in setting.results if one.noise_scale]
        yield {
            "batch_size": batch,
            "dir": str(setting.results[0].trial.folder.path),
            "lr": setting.config.optim.lr,
            "steps_to_target": setting.steps,
            "tokens_to_target": setting.score,
            "noise_scale": statistics.fmean(scales) if scales else None,
            "convergence_scaling": fit
            and {str(n): convergence_scaling(batch, n, fit.critical) for n in _GROWTHS},
        }


def _ranking(sweep: Sweep) -> Table:
    def remark(setting: Setting) -> str:
        best = sweep.settings[0]
        if setting is best or setting.score is None:
            return sweep.fate(setting) or "best"
        return "within the spread" if setting.within_spread_of(best) else ""

    seeded = any(setting.spread is not None for setting in sweep.settings)
    table = Table([*sweep.axes, score_name(sweep), *(["± over seeds"] if seeded else []), ""], [])
    for one in sweep.settings:
        scores = [
            score_text(sweep, x) for x in ([one.score, one.spread] if seeded else [one.score])
        ]
        table.rows.append([*one.values.values(), *scores, remark(one)])
    return table


def _findings(sweep: Sweep) -> list[str]:
    if isinstance(yardstick := sweep.yardstick, Unknown):
        return [f"The trials can't be ranked: {yardstick.reason}."]
    if not sweep.best:
        return ["No trial has finished."]
    best = sweep.settings[0]
    score = f"{best.score or sweep.measure(sweep.best):.4f}"
    score = f"{score} bits per byte" if yardstick.per_byte else f"an evaluation loss of {score}"
    weights = " when the sources are weighted equally" * yardstick.equal_weights
    lines = [f"The best is {best.name}, with {score}{weights}."]
    if sweep.target:
        tokens = amount(best.score or sweep.best.tokens_to_target or 0)
        lines = [f"The best is {best.name}: a loss of {sweep.target:g} in {tokens} tokens."]
    elif best.score and not {"run.steps", "run.tokens"} & {*best.results[0].trial.values}:
        least = min((one for one in sweep.settings if one.score), key=_trained_tokens)
        if (times := _trained_tokens(best) / _trained_tokens(least)) > _EQUAL_TOKENS:
            lines[0] = (
                f"{lines[0][:-1]}, after {times:.3g} times the tokens of {least.name}. "
                "run.tokens in place of run.steps gives all the same."
            )
    if close := [one.name for one in sweep.settings[1:] if one.within_spread_of(best)]:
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
            where = f" at batch {batches}" if skipped else ""
            lines.append(
                f"The best {axis}{where} is on the edge of the grid, at {values}; "
                "a better one may lie beyond it."
            )
    return [*lines, *_on_batches(sweep)]


def _trained_tokens(setting: Setting) -> int:
    return setting.config.tokens_by(setting.config.steps)


def _on_batches(sweep: Sweep) -> Iterator[str]:
    configs, fit = [one.trial.config for one in sweep.results], sweep.trade_off
    if len({config.data.batch_size for config in configs}) < 2:
        return
    if not fit:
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
    if early := [str(b) for b, setting in sweep.by_batch.items() if not setting.is_timed]:
        yield (
            f"The fit leaves out batch {', '.join(early)}, which passed the target before its "
            "first evaluation; lower eval.every."
        )
