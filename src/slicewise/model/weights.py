"""A parameter table as arrays: described, initialized in place on the mesh, or adapted."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from slicewise.model.layer import Weights
from slicewise.parallel.sharding import described, layout, layout_of
from slicewise.spec.blocks import Table
from slicewise.spec.config import LoraConfig

Described = dict[str, jax.ShapeDtypeStruct]


def describe_weights(table: Table, mesh: Mesh, dtype: Any = jnp.float32) -> Described:
    """Norms, biases, buffers and routers are small, and always in float32."""
    return {
        path: described(
            mesh, one.axes, one.shape, dtype if one.decays and one.role != "router" else jnp.float32
        )
        for path, one in table.items()
    }


def initial_weights(table: Table, seed: jax.Array) -> Weights:
    """Under `jit`, each device makes only its own shards, and they are the same on any mesh."""
    weights = {}
    for path, parameter in table.items():
        shape, out = parameter.shape, layout(parameter.axes, parameter.shape)
        weights[path] = jnp.full(shape, parameter.mean, jnp.float32, out_sharding=out)
        if parameter.std:
            # Keyed by name, so that adding a parameter leaves the others as they were.
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(path.encode()) >> 1)
            weights[path] += parameter.std * jax.random.normal(key, shape, out_sharding=out)
    return weights


def with_frozen(trained: Weights, frozen: Weights, lora: LoraConfig) -> Weights:
    """All that the decoder needs. LoRA's scale is folded into B."""
    if not lora.rank:
        return frozen | trained
    scaled = {path: b * lora.scale for path, b in trained.items() if path.endswith("_lora_b")}
    return frozen | trained | scaled


@jax.jit
def merged(weight: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    change = jnp.einsum("lir,lro->lio", a, b, precision="highest", out_sharding=layout_of(weight))
    return weight + scale * change
