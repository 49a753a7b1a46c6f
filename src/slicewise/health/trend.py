"""The level of the training loss, by which a blow-up is told from noise and from a spike."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from slicewise.runs.checkpoints import CheckpointInfo
from slicewise.spec.errors import Diverged

_WINDOW = 32  # steps that a level is the median of
_PATIENCE = 300  # steps out of line; a spike that a run recovers from is over sooner
_PATIENCE_AT_END = 8
_LEARNT = 0.1  # nats below chance


class Trend:
    """A loss is ordinary if it is at most `margin` above the lowest level so far. A step's loss
    is that of the weights before it, so an ordinary one shows that those were good."""

    def __init__(
        self, margin: float, chance: float, marks: CheckpointInfo, recent: Iterable[float]
    ) -> None:
        """`chance` is the loss of a uniform guess, or infinite where no model can do better."""
        self.good, self._lowest = marks.good, marks.lowest
        self._margin, self._losses = margin or math.inf, deque(recent, _WINDOW)
        self._chance = chance if margin else math.inf

    def see(self, step: int, loss: float) -> None:
        """Each step whose loss and gradient are finite."""
        # A model that has collapsed guesses uniformly, which early in a run is below the ceiling.
        collapsed = step - 2 > self.good and loss > self._chance - _LEARNT
        if loss <= self._ceiling and not collapsed:
            self.good = max(self.good, step - 1)
        self._losses.append(loss)
        # The median of the first few batches may be far below the true level.
        level = statistics.median(self._losses) + max(3 / len(self._losses) ** 0.5 - 1, 0)
        self._lowest = level if self._lowest is None else min(self._lowest, level)
        if step - 1 - self.good >= _PATIENCE:
            raise self._blown_up(f"it is still {loss:.3g} at step {step}")

    def verdict(self, step: int, eval_loss: float) -> Diverged | None:
        """At the run's end. A high evaluation loss alone may be overfitting, unless it is far
        worse than chance."""
        streak = step - 1 - self.good
        if streak >= _PATIENCE_AT_END:
            limit = min(self._ceiling, self._chance - _LEARNT)
        else:
            limit = max(self._ceiling, self._chance + 1 if streak > 0 else 5 * self._chance)
        if eval_loss <= limit:
            self.good = step
        elif step >= _PATIENCE_AT_END:  # a step or two at a huge rate is how gradients are compared
            return self._blown_up(f"the run ends with an evaluation loss of {eval_loss:.3g}")
        return None

    def marks(self) -> CheckpointInfo:
        level = statistics.median(self._losses) if self._losses else None
        return CheckpointInfo(self.good, level=level, lowest=self._lowest)

    @property
    def _ceiling(self) -> float:
        return math.inf if self._lowest is None else self._lowest + self._margin

    def _blown_up(self, how: str) -> Diverged:
        return Diverged(f"the loss left its level at step {self.good + 2} (faults.blow_up): {how}")
