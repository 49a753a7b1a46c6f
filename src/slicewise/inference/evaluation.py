"""The loss over every token of a data set, once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from slicewise.data.batch import Batch
from slicewise.data.datasets import EvalSet
from slicewise.data.prefetch import prefetch
from slicewise.model.decoder import summed_loss
from slicewise.model.layer import Weights
from slicewise.parallel.mesh import batch_reader, describe_batch
from slicewise.parallel.sharding import precision
from slicewise.spec.config import ComputeConfig
from slicewise.spec.model import ModelConfig


def evaluate(
    weights: Weights,
    data: EvalSet,
    rows: int,
    model: ModelConfig,
    compute: ComputeConfig,
    mesh: Mesh,
    advance: Callable[[int, str], None] | None = None,
) -> dict[str, Any]:
    """In batches of `rows`. The last is padded, so every host takes the same number of steps."""
    like, done = describe_batch(mesh, rows, data.seq_len), 0
    sums = np.zeros((len(data.spans), 2))  # of nats and of tokens, for each part
    for part, span in enumerate(data.spans):
        batch_at = batch_reader(partial(data.batch, part=part), like)
        end = done + span.rows(data.seq_len)
        for batch in prefetch(batch_at, range(0, end - done, rows)):
            sums[part] += jax.device_get(_sums(weights, batch, model, compute))
            done = min(done + rows, end)
            if advance:
                advance(done, f"{sums[:, 1].sum():,.0f} tokens")
    nats, tokens = sums.T
    shares = np.where(tokens > 0, data.shares, 1e-12)
    return {
        "loss": float(np.average(nats / np.maximum(tokens, 1), weights=shares)),
        "tokens": int(tokens.sum()),
        "bits_per_byte": float(nats.sum() / math.log(2) / data.text_bytes)
        if data.text_bytes
        else None,
    }


@partial(jax.jit, static_argnames=("model", "compute"))
def _sums(
    weights: Weights, batch: Batch[Array], model: ModelConfig, compute: ComputeConfig
) -> tuple[Array, Array]:
    compute = compute.model_copy(update={"quantize": "none"})  # as the saved model will be used
    with precision(compute.dtype):
        return summed_loss(weights, batch, model, compute)[1].nats, batch.counted.sum()
