"""The parameter table as arrays: described, or initialized in place on the mesh."""

import zlib

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from slicewise.model.blocks import Weights
from slicewise.parallel.sharding import described, layout
from slicewise.spec.config import ModelConfig
from slicewise.spec.parameters import parameter_table


def describe_weights(model: ModelConfig, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        path: described(mesh, parameter.axes, parameter.shape, jnp.float32)
        for path, parameter in parameter_table(model).items()
    }


def initial_weights(model: ModelConfig, seed: jax.Array) -> Weights:
    """Under `jit`, each device makes only its own shards, and they are the same on any mesh."""
    weights = {}
    for path, parameter in parameter_table(model).items():
        shape, out = parameter.shape, layout(parameter.axes, parameter.shape)
        weights[path] = jnp.full(shape, parameter.mean, jnp.float32, out_sharding=out)
        if parameter.std:
            # Keyed by name, so that adding a parameter leaves the others as they were.
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(path.encode()) >> 1)
            weights[path] += parameter.std * jax.random.normal(key, shape, out_sharding=out)
    return weights
