"""Running a layer over the whole stack: scanned, rematerialized, and in stages if there are any."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from slicewise.model.cache import Cache
from slicewise.model.layer import Hidden, Layer, Logs, Rows, Weights
from slicewise.parallel.pipeline import pipelined, stage_count, stage_order
from slicewise.spec.config import ComputeConfig
from slicewise.spec.kernels import KEPT
from slicewise.spec.model import LayerKind, ModelConfig
from slicewise.spec.parameters import ADAPTERS, parameter_table

_LONGEST_UNIT = 64

Carry = tuple[Hidden, Cache | None]
Logged = list[tuple[Array, Logs]]  # layers' indices, and their logs along the same leading axes


class Stacks(NamedTuple):
    """Some layers, or one. A block's weights are stacked over those of them that have it."""

    index: Any
    weights: dict[str, Weights]  # by block, with those of every layer under ""


def run_layers(
    function: Callable[[Hidden, Layer], Hidden],
    x: Hidden,
    rows: Rows,
    cache: Cache | None,
    weights: Weights,
    model: ModelConfig,
    compute: ComputeConfig,
) -> tuple[Hidden, Cache | None, Logs]:
    """Each logged metric has a first axis of all the layers."""
    stacks = Stacks(np.arange(model.layers, dtype=np.int32), _by_block(weights, model))
    names = tuple(name for own in stacks.weights.values() for name in own)
    remat = partial(_rematerialized, compute.remat, names)

    def step(kind: LayerKind, rows: Rows, carry: Carry, own: Stacks) -> tuple[Carry, Logged]:
        layer = Layer(model, compute, kind, own.index, own.weights, rows, carry[1])
        x = function(checkpoint_name(carry[0], "input"), layer)
        return (x, layer.cache), [(own.index, layer.logs)]

    def run(kinds: Sequence[LayerKind], rows: Rows, carry: Carry, own: Stacks) -> Any:
        steps = {kind: partial(remat(partial(step, kind)), rows) for kind in set(kinds)}
        carry, logged = _scan(steps, kinds, carry, own)
        return *carry, _by_layer(logged, model.layers)

    if (stages := stage_count()) == 1:
        return run(model.kinds, rows, (x, cache), stacks)

    chunks = compute.interleave

    def stage(x: Hidden, rows: Rows, own: Stacks) -> tuple[Hidden, Logs]:
        x, _, logs = run(model.kinds[: model.layers // (stages * chunks)], rows, (x, None), own)
        return x, logs

    stacks = stacks._replace(index=stage_order(stacks.index, stages, chunks))
    # With virtual stages, the chunk that a tick cuts from the weights must not be saved.
    wrap = remat if chunks > 1 else lambda work: work
    x, logs = pipelined(stage, x, rows, stacks, compute.microbatches or 1, chunks, wrap)
    return x, None, logs


def _by_block(weights: Weights, model: ModelConfig) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    for path, one in parameter_table(model).items():
        for ending in ("", *ADAPTERS):
            if one.layers and path + ending in weights:
                found.setdefault(one.block, {})[one.name + ending] = weights[path + ending]
    return found


def _scan(
    steps: dict[LayerKind, Any], kinds: Sequence[LayerKind], carry: Carry, stacks: Stacks
) -> tuple[Carry, Logged]:
    """A run of one kind of layer is one scan, however long. So is a run of a repeating unit, such
    as three layers of one kind and one of another, with the unit's own scans inside it."""
    logged: Logged = []
    start = 0
    while start < len(kinds):
        size, repeats = _longest_run(kinds[start:])
        own = _cut(stacks, kinds, start, start + size * repeats)
        if size == 1:
            carry, more = jax.lax.scan(steps[kinds[start]], carry, own)
        else:
            units = jax.tree.map(lambda x, n=repeats: x.reshape(n, -1, *x.shape[1:]), own)
            unit = partial(_scan, steps, kinds[start : start + size])
            carry, more = jax.lax.scan(unit, carry, units)
        start, logged = start + size * repeats, logged + more
    return carry, logged


def _longest_run(kinds: Sequence[LayerKind]) -> tuple[int, int]:
    """The size of a unit at the start, and how often it repeats."""

    def repeats(size: int) -> int:
        alike = (kinds[n : n + size] == kinds[:size] for n in range(0, len(kinds), size))
        return [*alike, False].index(False)

    sizes = [size for size in range(1, _LONGEST_UNIT + 1) if size == 1 or repeats(size) > 1]
    size = max(sizes, key=lambda size: size * repeats(size))
    return size, repeats(size)


def _cut(stacks: Stacks, kinds: Sequence[LayerKind], start: int, stop: int) -> Stacks:
    weights = {}
    for block, own in stacks.weights.items():
        low, high = (sum(block in ("", *kind) for kind in kinds[:end]) for end in (start, stop))
        if low < high:
            weights[block] = {name: jax.lax.slice_in_dim(x, low, high) for name, x in own.items()}
    return Stacks(stacks.index[start:stop], weights)


def _by_layer(logged: Logged, layers: int) -> Logs:
    total = Logs({}, {})
    for index, (losses, metrics) in logged:
        here = jnp.float32(index[..., None] == jnp.arange(layers))
        axes = tuple(range(index.ndim))
        place = partial(jnp.tensordot, here, axes=(axes, axes), precision="highest")
        total = total.plus(Logs(jax.tree.map(jnp.sum, losses), jax.tree.map(place, metrics)))
    return total


def _rematerialized(remat: str, matrices: tuple[str, ...], function: Any) -> Any:
    if remat == "none":
        return function
    kept = ("input", *KEPT.get(remat.removesuffix("_offloaded"), (*matrices, "attended")))
    policy = jax.checkpoint_policies.save_only_these_names("indices", *kept)
    if remat.endswith("_offloaded"):
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=["indices"],
            names_which_can_be_offloaded=kept,
            offload_src="device",
            offload_dst="pinned_host",
        )
    return jax.checkpoint(function, policy=policy, prevent_cse=False)
