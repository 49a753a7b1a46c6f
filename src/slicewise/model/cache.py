"""The keys and values that decoding keeps from the tokens before."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from slicewise.model.blocks import Heads
from slicewise.ops.attention import masked_attention
from slicewise.parallel.sharding import layout, layout_of, per_device
from slicewise.spec.config import ModelConfig


class Cache(NamedTuple):
    """A token's slot is its position, so slots past the current position are never read."""

    keys: Float[Array, "layers batch slots kv_heads head_dim"]
    values: Float[Array, "layers batch slots kv_heads head_dim"]

    def attend(
        self, layer: Array, q: Heads, k: Heads, v: Heads, positions: Int[Array, "batch seq"]
    ) -> tuple[Heads, "Cache"]:
        """Store a run of new keys and values, and attend over all that is stored."""

        def local(keys: Array, values: Array, layer: Array, *new: Array) -> tuple[Array, ...]:
            q, k, v, positions = new
            corner = (layer, 0, positions[0, 0], 0, 0)
            keys = jax.lax.dynamic_update_slice(keys, k[None], corner)
            values = jax.lax.dynamic_update_slice(values, v[None], corner)
            visible = positions[:, :, None] >= jnp.arange(keys.shape[2])
            return masked_attention(q, keys[layer], values[layer], visible), keys, values

        layouts = (layout_of(q), layout_of(self.keys), layout_of(self.values))
        attended, keys, values = per_device(local, layouts)(*self, layer, q, k, v, positions)
        return attended, Cache(keys, values)


def empty_cache(model: ModelConfig, batch: int, slots: int, dtype: Any) -> Cache:
    shape = (model.layers, batch, slots, model.kv_heads, model.head_dim)
    laid_out = layout(("layers", "batch", None, "heads", None), shape)
    return Cache(*(jnp.zeros(shape, dtype, out_sharding=laid_out) for _ in Cache._fields))
