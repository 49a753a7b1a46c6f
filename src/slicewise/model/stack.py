"""Running a layer over the whole stack: scanned, rematerialized, and in stages if there are any."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from slicewise.model.cache import Cache
from slicewise.model.layer import Hidden, Rows, Weights
from slicewise.model.router import Routing, no_routing
from slicewise.parallel.pipeline import pipelined, stage_count, stage_order
from slicewise.spec.config import ComputeConfig
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import parameter_table
from slicewise.spec.remat import KEPT

_LONGEST_UNIT = 8


class Carry(NamedTuple):
    x: Hidden
    cache: Cache | None
    routing: Routing | None


OneLayer = Callable[[Carry, Rows, Array, Weights], Carry]  # with the layer's index and weights


def run_layers(
    layer: OneLayer,
    carry: Carry,
    rows: Rows,
    weights: Weights,
    model: ModelConfig,
    compute: ComputeConfig,
) -> Carry:
    stacked = {p.removeprefix("layers."): w for p, w in weights.items() if p.startswith("layers.")}
    remat = partial(_rematerialized, compute.remat, tuple(stacked))

    @remat
    def step(carry: Carry, rows: Rows, index: Array, own: Weights) -> Carry:
        return layer(carry._replace(x=checkpoint_name(carry.x, "input")), rows, index, own)

    def scan(carry: Carry, rows: Rows, unit: list[tuple[Any, Weights]]) -> Carry:
        def turn(carry: Carry, layers: list[tuple[Array, Weights]]) -> tuple[Carry, None]:
            for index, own in layers:
                carry = step(carry, rows, index, own)
            return carry, None

        return jax.lax.scan(turn, carry, unit)[0]

    if stage_count() == 1:
        for unit in _units(stacked, model):
            carry = scan(carry, rows, unit)
        return carry

    def stage(x: Hidden, rows: Rows, layers: tuple[Array, Weights]) -> tuple[Hidden, Any]:
        x, _, routing = scan(Carry(x, None, no_routing(model)), rows, [layers])
        return x, routing

    laps = compute.interleave
    layers = (stage_order(np.arange(model.layers, dtype=np.int32), stage_count(), laps), stacked)
    # With several laps, the chunk that a tick cuts from the weights must not be saved.
    wrap = remat if laps > 1 else lambda work: work
    x, routing = pipelined(stage, carry.x, rows, layers, compute.microbatches or 1, laps, wrap)
    return Carry(x, None, routing)


def _rematerialized(remat: str, matrices: tuple[str, ...], function: Any) -> Any:
    if remat == "none":
        return function
    kept = ("input", *KEPT.get(remat.removesuffix("_offloaded"), (*matrices, "attended")))
    policy = jax.checkpoint_policies.save_only_these_names("routed", *kept)
    if remat.endswith("_offloaded"):
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=["routed"],
            names_which_can_be_offloaded=kept,
            offload_src="device",
            offload_dst="pinned_host",
        )

    def keeps(primitive: Any, *arguments: Any, **options: Any) -> Any:
        # cuDNN's results can't be given a name.
        flash = "attended" in kept and primitive.name.startswith("dot_product_attention_fwd")
        return flash or policy(primitive, *arguments, **options)

    return jax.checkpoint(function, policy=keeps, prevent_cse=False)


def _units(stacked: Weights, model: ModelConfig) -> list[list[tuple[Any, Weights]]]:
    """Dense and sparse layers have different weights. They are cut into runs of a repeating unit,
    such as one dense layer and one sparse, and each run is one scan, however long."""
    table = parameter_table(model)
    holders = {name: table[f"layers.{name.partition('_lora_')[0]}"].layers for name in stacked}
    kinds, start, units = [n in model.sparse_layers for n in range(model.layers)], 0, []
    while start < model.layers:
        size, repeats = _longest_run(kinds[start:])
        unit = []
        for first in range(start, start + size):
            indices, own = range(first, start + size * repeats, size), {}
            for name, layers in holders.items():
                if first in layers:
                    low, high = layers.index(first), layers.index(indices[-1])
                    stride = max((high - low) // max(repeats - 1, 1), 1)
                    own[name] = jax.lax.slice_in_dim(stacked[name], low, high + 1, stride)
            unit.append((np.array(indices, np.int32), own))
        units.append(unit)
        start += size * repeats
    return units


def _longest_run(kinds: list[bool]) -> tuple[int, int]:
    def repeats(size: int) -> int:
        alike = (kinds[n : n + size] == kinds[:size] for n in range(0, len(kinds), size))
        return [*alike, False].index(False)

    sizes = [size for size in range(1, _LONGEST_UNIT + 1) if size == 1 or repeats(size) > 1]
    size = max(sizes, key=lambda size: size * repeats(size))
    return size, repeats(size)
