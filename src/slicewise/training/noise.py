"""The gradient noise scale (arXiv 1812.06162), from the parts that a step's gradient is summed of.

A part with n tokens and the summed gradient S has E|S|²/n = n|G|² + tr(Σ). Added over k parts,
that exceeds the same figure for the whole batch by (k - 1) tr(Σ).
"""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from slicewise.model.layer import Weights

Spread = Float[Array, "2"]  # |S|²/n and 1, to be added up over the parts
_MEMORY = 0.98  # of the running means: about 50 steps


def spread_of(summed: Weights, counted: Bool[Array, "rows seq"]) -> Spread:
    tokens = counted.sum()
    return jnp.stack([optax.tree.norm(summed, squared=True) / jnp.maximum(tokens, 1), tokens > 0])


def noise_figures(
    per_token: Spread, grad_norm: Array, counted: Bool[Array, "batch seq"]
) -> dict[str, Array]:
    """Unbiased estimates of tr(Σ), for one sequence, and of |G|²."""
    tokens = jnp.maximum(counted.sum(), 1).astype(jnp.float32)
    (squares, parts), whole = per_token * tokens, tokens * grad_norm**2
    variance = (squares - whole) / jnp.maximum(parts - 1, 1)
    return {
        "grad_variance": variance * len(counted) / tokens,
        "grad_signal": (whole - variance) / tokens,
    }


class NoiseScale:
    """In sequences. Each estimate is smoothed before one is divided by the other."""

    def __init__(self) -> None:
        self._variance = self._signal = 0.0

    def add(self, variance: float, signal: float) -> float | None:
        if abs(variance + signal) < float("inf"):
            self._variance = _MEMORY * self._variance + variance
            self._signal = _MEMORY * self._signal + signal
        return self._variance / self._signal if min(self._variance, self._signal) > 0 else None
