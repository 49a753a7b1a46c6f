"""What a block has to work with: its layer's weights, and the operations that use them."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from slicewise.model.cache import Cache
from slicewise.model.rope import Rotation, rotate
from slicewise.model.router import Routing
from slicewise.ops.attention import Scoring, attention
from slicewise.ops.matmul import matmul
from slicewise.parallel.context import stripe_count
from slicewise.parallel.sharding import shard
from slicewise.spec.config import ComputeConfig
from slicewise.spec.model import ModelConfig

Weights = dict[str, Array]
Hidden = Float[Array, "batch seq width"]
Heads = Float[Array, "batch seq heads head_dim"]
Ids = Int[Array, "batch seq"]


class Rows(NamedTuple):
    """What goes with each token through all layers."""

    positions: Ids
    segments: Ids
    counted: Ids
    rotations: list[Rotation]  # none, one, or those of global and of local layers


@dataclass
class Layer:
    """Layers are scanned, so `index` and all that differs between them is an array."""

    model: ModelConfig
    compute: ComputeConfig
    weights: Weights  # by their names in the table
    index: Int[Array, ""]
    rows: Rows
    cache: Cache | None
    routing: Routing | None

    @property
    def positions(self) -> Ids:
        return self.rows.positions

    def linear(self, x: Array, *names: str) -> list[Array]:
        """Project `x` by each named matrix, with its adapter and its bias if it has them."""
        outputs = matmul(x, [self.weights[name] for name in names], self.compute.quantize)
        for index, name in enumerate(names):
            if (a := self.weights.get(f"{name}_lora_a")) is not None:
                outputs[index] += matmul(matmul(x, [a])[0], [self.weights[f"{name}_lora_b"]])[0]
            if (bias := self.weights.get(f"{name}_bias")) is not None:
                # Added in float32, so that its gradient is summed over tokens in float32.
                outputs[index] = (outputs[index] + shard(bias, "features")).astype(x.dtype)
        return [checkpoint_name(output, name) for output, name in zip(outputs, names, strict=True)]

    def norm(self, x: Array, name: str) -> Array:
        return norm(x, self.weights, name, self.model)

    def rotate(self, x: Heads) -> Heads:
        if len(rotations := self.rows.rotations) < 2:
            return rotate(x, rotations[0]) if rotations else x
        return rotate(x, jax.tree.map(partial(jnp.where, self._local), *rotations[::-1]))

    def attend(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """A token sees those before it in its segment, or in the cache, as far as the window."""
        model = self.model
        if model.attention_scale:
            q = (q.astype(jnp.float32) * model.attention_scale * model.head_dim**0.5).astype(
                q.dtype
            )
        if model.scale_attention_by_depth:
            q = (q.astype(jnp.float32) / (self.index + 1)).astype(q.dtype)
        if self.cache is not None:
            out, self.cache = self.cache.attend(
                self.index, q, k, v, self._window, model.attention_softcap
            )
            return out
        # However deep the model, it has two kinds of layer, and each is compiled once.
        attend = partial(attention, q, k, v, self.rows.segments, self.compute.attention)
        length = q.shape[1] * stripe_count()
        windows = sorted({window * (window < length) for window in model.windows})
        kinds = [partial(attend, Scoring(window, model.attention_softcap)) for window in windows]
        return jax.lax.cond(self._local, *kinds[::-1]) if kinds[1:] else kinds[0]()

    @property
    def _window(self) -> Array:
        return jnp.array(self.model.windows)[self.index]

    @property
    def _local(self) -> Array:
        return self._window > 0


def norm(x: Array, weights: Weights, name: str, model: ModelConfig) -> Array:
    """RMSNorm, or LayerNorm, which also centres and shifts. Always in float32."""
    y = x.astype(jnp.float32)
    if model.norm == "layernorm":
        y = y - y.mean(-1, keepdims=True)
    scale = weights[name] + 1 if model.norm == "rmsnorm1p" else weights[name]
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + model.norm_eps) * scale
    if model.norm == "layernorm":
        y = y + weights[f"{name}_bias"]
    return y.astype(x.dtype)
