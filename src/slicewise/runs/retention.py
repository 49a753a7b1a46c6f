"""Which of a run's checkpoints stay."""

from collections.abc import Mapping
from typing import NamedTuple

from slicewise.spec.config import CheckpointConfig

_CLEARLY_WORSE = 0.25  # nats of training loss


class Marks(NamedTuple):
    """What a checkpoint says of itself, whatever a later start's config says."""

    good: int  # the newest step whose weights were known to be good, up to this one
    milestone: bool = False
    end: bool = False  # the run finished here, and may have been extended since
    only_best: bool = False  # no save was due, but its evaluation loss was the lowest so far
    eval_loss: float | None = None
    level: float | None = None  # the median of the last steps' training losses
    lowest: float | None = None  # the lowest such level so far


def best_step(marks: Mapping[int, Marks]) -> int | None:
    """That of the lowest evaluation loss."""
    losses = [(one.eval_loss, -step) for step, one in marks.items() if one.eval_loss is not None]
    return -min(losses)[1] if losses else None


def kept_steps(marks: Mapping[int, Marks], config: CheckpointConfig, good: int) -> set[int]:
    """`good` is the newest step whose weights have gone on to an ordinary loss."""
    steps = sorted(marks, reverse=True)
    newest = steps[0]
    kept = {newest, *[step for step in steps if not marks[step].only_best][: config.keep]}
    kept |= {step for step in steps if marks[step].milestone or marks[step].end}
    # While the loss is out of line, new steps don't push the good ones out.
    kept |= {*[step for step in steps if step <= good][: 1 if good >= newest - 1 else config.keep]}
    if config.best and (best := best_step(marks)):
        kept.add(best)
    levels = {step: one.level for step, one in marks.items() if one.level is not None}
    if newest in levels and levels[newest] > min(levels.values()) + _CLEARLY_WORSE:
        kept.add(min(levels, key=levels.__getitem__))
    return kept
