"""The interchangeable halves of a layer. Their parameters are in `spec.parameters`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from slicewise.model.layer import Hidden, Layer
from slicewise.model.router import route
from slicewise.ops.experts import Linear, through_experts
from slicewise.parallel.sharding import shard
from slicewise.spec.model import ModelConfig
from slicewise.spec.registry import find

Block = Callable[[Hidden, Layer], Hidden]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def attention(x: Hidden, layer: Layer) -> Hidden:
    model = layer.model
    q, k, v = layer.linear(x, "query", "key", "value")
    if model.qk_norm == "full":
        q, k = layer.norm(q, "query_norm"), layer.norm(k, "key_norm")
    q, k, v = (y.reshape(*y.shape[:2], -1, model.head_dim) for y in (q, k, v))
    if model.qk_norm == "head":
        q, k = layer.norm(q, "query_norm"), layer.norm(k, "key_norm")
    attended = layer.attend(layer.rotate(q), layer.rotate(k), v)
    return layer.linear(attended.reshape(*x.shape[:2], -1), "attention_out")[0]


def mlp(x: Hidden, layer: Layer) -> Hidden:
    return _feed_forward(layer.model, x, layer.linear)


def experts(x: Hidden, layer: Layer) -> Hidden:
    """An MLP for each expert, of which a token uses a few, and one that all tokens share."""
    model, whole = layer.model, shard(x, "batch", None, None)
    chosen, gates, routed = route(
        whole, layer.weights["router"], layer.rows.counted, layer.index, model
    )
    layer.routing = jax.tree.map(jnp.add, layer.routing, routed)
    names = ("gate", "up", "down")[not model.gated_mlp :]
    weights = {name: layer.weights[f"expert_{name}"] for name in names}
    y = through_experts(
        partial(_feed_forward, model), weights, whole, chosen, gates, layer.compute.quantize
    )
    if model.shared_experts:
        y += _feed_forward(model, x, lambda x, *own: layer.linear(x, *(f"shared_{n}" for n in own)))
    return y


def _feed_forward(model: ModelConfig, x: Array, linear: Linear) -> Array:
    activation = ACTIVATIONS[model.activation]
    if model.gated_mlp:
        gate, up = linear(x, "gate", "up")
        inner = activation(gate) * up
    else:
        inner = activation(*linear(x, "up"))
    return linear(inner, "down")[0]


_BLOCKS: dict[str, Block] = {"attention": attention, "mlp": mlp, "experts": experts}


def block(name: str) -> Block:
    return _BLOCKS.get(name) or find("block", name, _BLOCKS)[1]
