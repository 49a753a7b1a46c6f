"""The loss over every token of a data set, once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh

from slicewise.data.batch import Batch
from slicewise.data.datasets import EvalSet
from slicewise.data.prefetch import prefetch
from slicewise.model.blocks import Weights
from slicewise.model.decoder import summed_loss
from slicewise.parallel.mesh import batch_reader, describe_batch
from slicewise.parallel.sharding import precision
from slicewise.spec.config import ComputeConfig, ModelConfig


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
    batch_at = batch_reader(data.batch, describe_batch(mesh, rows, data.seq_len))
    nats, tokens = 0.0, 0
    for index, batch in enumerate(prefetch(batch_at, range(0, data.rows, rows)), 1):
        batch_nats, batch_tokens = jax.device_get(_sums(weights, batch, model, compute))
        nats, tokens = nats + float(batch_nats), tokens + int(batch_tokens)
        if advance:
            advance(min(index * rows, data.rows), f"loss {nats / max(tokens, 1):.4f}")
    return {
        "loss": nats / max(tokens, 1),
        "tokens": tokens,
        "bits_per_byte": nats / math.log(2) / data.text_bytes if data.text_bytes else None,
    }


@partial(jax.jit, static_argnames=("model", "compute"))
def _sums(
    weights: Weights, batch: Batch[Array], model: ModelConfig, compute: ComputeConfig
) -> tuple[Array, Array]:
    with precision(compute.dtype):
        return summed_loss(weights, batch, model, compute)[1], batch.counted.sum()
