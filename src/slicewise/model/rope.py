"""Rotary positions (arXiv 2104.09864), and the ways to stretch them over a longer context."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from slicewise.ops.rows import Rotation
from slicewise.spec.model import ModelConfig, RopeScaling


def rotations(
    positions: Int[Array, "batch seq"], head_dim: int, model: ModelConfig
) -> tuple[Rotation, ...]:
    """Cosines and sines: none, one pair, or those of the global and of the local layers."""

    def rotation(theta: float, scaling: RopeScaling) -> Rotation:
        angles = positions[:, :, None, None] * frequencies(head_dim, theta, scaling)
        factor = scaling.attention_factor
        return jnp.cos(angles) * factor, jnp.sin(angles) * factor

    if model.positions != "rope":
        return ()
    return tuple(rotation(*rope) for rope in dict.fromkeys(map(model.rope, (False, True))))


def frequencies(head_dim: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    pairs = np.arange(head_dim // 2)
    plain = theta ** (-2 * pairs / head_dim)
    circles = scaling.original_positions / (2 * math.pi)
    fast, slow = scaling.fast_turns, scaling.slow_turns
    stretched = np.full(len(pairs), float(scaling.type == "linear"))
    if scaling.type == "llama3":  # a ramp over the turns in the original context
        stretched = (fast - plain * circles) / max(fast - slow, 1e-9)
    elif scaling.type == "yarn":  # a ramp over the pairs between the same ends (arXiv 2309.00071)
        low, high = (head_dim / 2 * math.log(circles / turns, theta) for turns in (fast, slow))
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        stretched = (pairs - low) / (high - low or 1e-3)
    return (plain * (1 + stretched.clip(0, 1) * (1 / scaling.factor - 1))).astype(np.float32)
