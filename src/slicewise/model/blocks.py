"""The interchangeable halves of a layer. Their parameters are in `spec.parameters`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from slicewise.model.layer import Hidden, Layer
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
    activation = ACTIVATIONS[layer.model.activation]
    if layer.model.gated_mlp:
        gate, up = layer.linear(x, "gate", "up")
        inner = activation(gate) * up
    else:
        inner = activation(*layer.linear(x, "up"))
    return layer.linear(inner, "down")[0]


_BLOCKS: dict[str, Block] = {"attention": attention, "mlp": mlp}


def block(name: str) -> Block:
    return _BLOCKS.get(name) or find("block", name, _BLOCKS)[1]
