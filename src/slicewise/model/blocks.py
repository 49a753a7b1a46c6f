"""The interchangeable parts of a layer. Each takes its weights by their names in the table."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from slicewise.ops.matmul import matmul
from slicewise.parallel.sharding import shard
from slicewise.spec.config import ModelConfig

Weights = dict[str, Array]
Hidden = Float[Array, "batch seq width"]
Heads = Float[Array, "batch seq heads head_dim"]
Rotation = tuple[Float[Array, "batch seq 1 half"], Float[Array, "batch seq 1 half"]]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def norm(x: Hidden, weights: Weights, name: str, model: ModelConfig) -> Hidden:
    """RMSNorm, or LayerNorm, which also centres and shifts. Always in float32."""
    y = x.astype(jnp.float32)
    if model.norm == "layernorm":
        y = y - y.mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + model.norm_eps) * weights[name]
    if model.norm == "layernorm":
        y = y + weights[f"{name}_bias"]
    return y.astype(x.dtype)


def linear(x: Array, weights: Weights, *names: str) -> list[Array]:
    """Project `x` by each named matrix, and add its bias if it has one."""
    outputs = matmul(x, [weights[name] for name in names])
    for index, name in enumerate(names):
        if (bias := weights.get(f"{name}_bias")) is not None:
            # Added in float32, so that its gradient is summed over tokens in float32.
            outputs[index] = (outputs[index] + shard(bias, "features")).astype(x.dtype)
    return [checkpoint_name(output, name) for output, name in zip(outputs, names, strict=True)]


def rotation(positions: Int[Array, "batch seq"], model: ModelConfig) -> Rotation:
    """The cosines and sines of RoPE (arXiv 2104.09864)."""
    frequencies = model.rope_theta ** -(jnp.arange(0, model.head_dim, 2) / model.head_dim)
    angles = positions[:, :, None, None] * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Heads, by: Rotation) -> Heads:
    """Pairs feature i with i + head_dim/2, as Hugging Face weights do."""
    (cos, sin), (a, b) = by, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def queries_keys_values(
    x: Hidden, weights: Weights, rope: Rotation | None, model: ModelConfig
) -> tuple[Heads, Heads, Heads]:
    projected = linear(x, weights, "query", "key", "value")
    q, k, v = (y.reshape(*y.shape[:2], -1, model.head_dim) for y in projected)
    return (rotate(q, rope), rotate(k, rope), v) if rope else (q, k, v)


def mlp(x: Hidden, weights: Weights, model: ModelConfig) -> Hidden:
    activation = ACTIVATIONS[model.activation]
    if model.gated_mlp:
        gate, up = linear(x, weights, "gate", "up")
        inner = activation(gate) * up
    else:
        inner = activation(*linear(x, weights, "up"))
    return linear(inner, weights, "down")[0]
