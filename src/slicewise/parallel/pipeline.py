"""Pipelines: each stage holds some of the layers, and microbatches pass from stage to stage."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.parallel.sharding import degrees, gather_over, layout_of, shard, summable
from slicewise.spec.axes import RULES

# From activations, their rows' other arrays and some layers, to activations and sums to add up.
Stage = Callable[[Array, Any, Any], tuple[Array, Any]]


def stage_count() -> int:
    return math.prod(degrees().get(axis, 1) for axis in RULES["layers"])


def pipelined(
    stage: Stage, x: Array, rows: Any, layers: Any, microbatches: int, interleave: int, wrap: Any
) -> tuple[Array, Any]:
    """A stage holds `interleave` chunks of layers, its virtual stages, and a microbatch goes round
    the stages once for each: Megatron's interleaved schedule (arXiv 2104.04473).

    `layers` must be in `stage_order`. `wrap` rematerializes a stage's work on one chunk.
    """
    axes, stages = tuple(a for a in RULES["layers"] if degrees().get(a, 1) > 1), stage_count()
    microbatch_at, chunk_at, busy_at = _schedule(stages, microbatches, interleave)

    def run_stage(inputs: Array, rows: Any, layers: Any, *schedule: Array) -> tuple[Array, Any]:
        inputs = inputs.astype(x.dtype)
        chunks = jax.tree.map(lambda y: y.reshape(interleave, -1, *y.shape[1:]), layers)

        def work(x: Array, microbatch: Array, chunk: Array) -> tuple[Array, Any]:
            own = layers if interleave == 1 else jax.tree.map(lambda y: y[chunk], chunks)
            return stage(x, jax.tree.map(lambda y: y[microbatch], rows), own)

        def tick(received: Array, now: tuple[Array, ...]) -> tuple[Array, Any]:
            microbatch, chunk, busy, entering = now
            out, sums = wrap(work)(
                jnp.where(entering, inputs[microbatch], received), microbatch, chunk
            )
            ring = [(n, (n + 1) % stages) for n in range(stages)]
            return jax.lax.ppermute(out, axes, ring), (out, jax.tree.map(lambda y: y * busy, sums))

        _, (outs, sums) = jax.lax.scan(
            tick, jnp.zeros_like(inputs[0]), tuple(y[0] for y in schedule[:4])
        )
        # Each microbatch's result is what the last stage gave on its last chunk.
        ends = np.flatnonzero(busy_at[-1] & (chunk_at[-1] == interleave - 1)).tolist()
        results = jnp.where(schedule[4][0], jnp.stack([outs[end] for end in ends]), 0)
        return results[None], jax.tree.map(lambda y: y.sum(0)[None], sums)

    def split(y: Array) -> Array:
        # Microbatch i takes every n-th row, so that each row stays on its device.
        return gather_over(y, axes).reshape(-1, microbatches, *y.shape[1:]).swapaxes(0, 1)

    place, by_stage = np.arange(stages), PartitionSpec(axes)
    schedule = (
        microbatch_at,
        chunk_at,
        busy_at,
        (chunk_at == 0) & (place == 0)[:, None],
        place == stages - 1,
    )
    layers, *tables = jax.tree.map(
        lambda y: y if isinstance(y, Array) else shard(y, "layers", *[None] * (y.ndim - 1)),
        (layers, *schedule),
    )
    results, sums = jax.shard_map(
        run_stage,
        in_specs=(PartitionSpec(), PartitionSpec(), by_stage, *[by_stage] * len(schedule)),
        out_specs=by_stage,
        axis_names=set(axes),
        check_vma=False,
    )(*jax.tree.map(split, (summable(x), rows)), layers, *tables)
    out = jax.lax.reduce_sum(results, (0,)).swapaxes(0, 1).reshape(x.shape)
    return reshard(out, layout_of(x)), jax.tree.map(lambda y: y.sum(0), sums)


def _schedule(stages: int, microbatches: int, interleave: int) -> tuple[np.ndarray, ...]:
    """For each stage and tick: the microbatch, the chunk, and whether that is real work.

    Microbatches go in groups of `stages`, so the first comes round as the last sets out.
    """
    work = microbatches * interleave
    turn = np.arange(work + stages - 1) - np.arange(stages)[:, None]
    busy, turn = (turn >= 0) & (turn < work), turn.clip(0, work - 1).astype(np.int32)
    return turn // (stages * interleave) * stages + turn % stages, turn // stages % interleave, busy


def stage_order(layers: Any, stages: int, interleave: int) -> Any:
    """From the model's order to the one that puts each stage's chunks side by side.

    With `stages` and `interleave` exchanged, it goes back.
    """
    rest = layers.shape[1:]
    return layers.reshape(interleave, stages, -1, *rest).swapaxes(0, 1).reshape(layers.shape)


@partial(jax.jit, static_argnums=(1, 2, 3))
def reordered(array: Array, stages: int, interleave: int, axis: int) -> Array:
    """`stage_order` for a sharded array, along one of its axes."""
    layers = gather_over(array, RULES["layers"]).swapaxes(0, axis)
    return reshard(stage_order(layers, stages, interleave).swapaxes(0, axis), layout_of(array))
