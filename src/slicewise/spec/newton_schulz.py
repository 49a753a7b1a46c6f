"""The iterations with which Muon orthogonalizes a matrix: their polynomials, order and cost."""

from functools import cache

import numpy as np

Quintic = tuple[float, float, float]  # takes a singular value s to a s + b s³ + c s⁵

_ORIGINAL = ((3.4445, -4.7750, 2.0315),) * 5
_CUSHION = 0.024  # keeps a polynomial's dip far enough above 0 for bf16
_MARGIN = 1.01  # for a singular value that rounding has put above its bound


@cache
def quintics(polar_steps: int) -> tuple[Quintic, ...]:
    """Muon's original five for 0. Otherwise those of Polar Express (arXiv 2505.16932): each is the
    closest to 1 on the interval that the one before has left."""
    if not polar_steps:
        return _ORIGINAL
    # A step lifts small values about fourfold, so these end above 0.6.
    low, high, found = max(0.75 / 4**polar_steps, 1e-3), 1.0, []
    for _ in range(polar_steps):
        best = _closest_to_one(max(low, _CUSHION * high), high)
        ends = _powers([low, high]) @ best
        a, b, c = (best / ends.mean() / _powers([_MARGIN])[0]).tolist()
        found.append((a, b, c))
        low, high = ends / ends.mean()
    return tuple(found)


def _closest_to_one(low: float, high: float) -> np.ndarray:
    """Remez's algorithm: the error alternates between the ends and the two turning points."""
    points = np.linspace(low, high, 4)
    for _ in range(20):
        a, b, c, _error = np.linalg.solve(np.c_[_powers(points), [1, -1, 1, -1]], np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c])


def _powers(values: list[float] | np.ndarray) -> np.ndarray:
    return np.power.outer(values, [1, 3, 5])


def groups(polar_steps: int, rows: int, columns: int, dtype: str) -> list[tuple[Quintic, ...]]:
    """The iterations that share one Gram matrix, for rows <= columns. Staying on it trades two
    products with the matrix for three small ones, but multiplies rounding errors by 10 or more."""
    longest = 3 if dtype == "float32" else 2
    steps, size = quintics(polar_steps), longest if 2 * columns > 3 * rows else 1
    # The short group is first, where the smallest singular values are.
    return [steps[max(end - size, 0) : end] for end in range(len(steps), 0, -size)][::-1]


def flops(polar_steps: int, rows: int, columns: int, dtype: str) -> int:
    rows, columns = sorted((rows, columns))
    sizes = map(len, groups(polar_steps, rows, columns, dtype))
    return sum(2 * rows**2 * (2 * columns + (4 * size - 3) * rows) for size in sizes)
