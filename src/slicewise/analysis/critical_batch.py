"""The trade of steps against examples as the batch grows (arXiv 1812.06162), and its fit."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slicewise.analysis.values import Maybe, Unknown
from slicewise.report.tables import significant

CONFIDENCE = 0.9
_REACH = 30  # the fit looks this many times below the smallest batch, and above the largest


class CriticalBatchFit(NamedTuple):
    """A batch of B reaches the target in `fewest_steps` x (1 + `critical` / B) steps."""

    critical: float  # in the unit that the batches were given in
    low: float
    high: float
    fewest_steps: float

    def steps(self, batch: float) -> float:
        return self.fewest_steps * (1 + self.critical / batch)


def extra_examples(batch: float, critical: float) -> float:
    """The examples that a target takes at this batch, over the fewest that any batch needs."""
    return 1 + batch / critical


def convergence_scaling(batch: float, growth: float, critical: float) -> float:
    """If the chips and the batch both grow `growth` times, and a step takes no longer."""
    return extra_examples(batch, critical) / extra_examples(batch * growth, critical)


def fit_critical_batch(steps: Mapping[int, float]) -> Maybe[CriticalBatchFit]:
    """From the steps to one target at each batch size, by least squares on their logarithms.

    The interval holds every critical batch that an F test does not reject. Unlike a standard
    error, it shows when the points leave one side open.
    """
    if len(steps) < 3:
        return Unknown(f"the fit needs three batch sizes that reach the target, not {len(steps)}")
    from scipy.special import stdtrit

    batches, logs = np.array([*steps]), np.log([*steps.values()])
    tried = np.geomspace(batches.min() / _REACH, batches.max() * _REACH, 10_001)
    fewest = logs - np.log1p(tried[:, None] / batches)
    errors, freedom = fewest.var(axis=1), len(steps) - 2
    best = errors.argmin()
    t = stdtrit(freedom, (1 + CONFIDENCE) / 2)
    low, *_, high = tried[errors <= errors[best] * (1 + t**2 / freedom)][[0, -1]].tolist()
    if low == tried[0] and high == tried[-1]:
        return Unknown("the steps to the target scatter too much; add batch sizes, rates or seeds")
    if high == tried[-1]:
        return Unknown(f"it is above {min(low, batches.max()):,.0f}; add larger batches")
    if low == tried[0]:
        return Unknown(f"it is below {max(high, batches.min()):,.0f}; add smaller batches")
    return CriticalBatchFit(float(tried[best]), low, high, math.exp(fewest[best].mean()))


def crossing(curve: Sequence[tuple[float, float]], target: float) -> Maybe[float]:
    """Where (progress, loss) first falls to the target: between two evaluations, not at the later.

    Loss falls about linearly in the logarithm of progress.
    """
    if curve and curve[0][1] <= target:
        return Unknown("the target was passed by the first evaluation; lower eval.every")
    for (start, above), (end, below) in pairwise(curve):
        if below <= target:
            return start * math.pow(end / start, (above - target) / (above - below))
    return Unknown("no trial reached the target; lengthen the runs")


def on_critical_batch(critical: float, low: float, high: float) -> str:
    return (
        f"The critical batch size is {significant(critical)} sequences, with a {CONFIDENCE:.0%} "
        f"interval of {significant(low)} to {significant(high)}."
    )
