"""MBU: the bytes that decoding reads in a second, over the memory's peak bandwidth."""

import time
from functools import cache

import numpy as np
from jax.sharding import Mesh

from slicewise.model.layer import Weights
from slicewise.spec.hardware import find_device_kind
from slicewise.spec.model import ModelConfig


def bytes_per_step(weights: Weights, model: ModelConfig, lengths: list[int], itemsize: int) -> int:
    """The weights, less the tables that are only looked up, and the cache that each row sees."""
    looked_up = {"positions"} | (set() if model.tie_embeddings else {"embedding"})
    slots = sum(min(window or length, length) for window in model.windows for length in lengths)
    cached = 2 * slots * model.kv_heads * model.head_dim * itemsize
    # Each row may choose other experts.
    share = min(len(lengths) * model.experts_per_token / (model.experts or 1), 1)
    return cached + sum(
        round(array.nbytes * (share if ".expert_" in path else 1))
        for path, array in weights.items()
        if path not in looked_up
    )


def peak_bandwidth(mesh: Mesh) -> float | None:
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return _measured()
    chip = find_device_kind(device.device_kind)
    return chip.memory_bandwidth * mesh.size / chip.devices_per_chip if chip else None


@cache
def _measured() -> float:
    """BLAS, on all cores, reading a matrix that no cache holds."""
    matrix, seconds = np.ones((2**13, 2**13), np.float32), []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix[0]
        seconds.append(time.perf_counter() - started)
    return matrix.nbytes / min(seconds)
