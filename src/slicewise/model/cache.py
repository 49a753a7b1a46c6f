"""The keys and values that decoding keeps from the tokens before."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from slicewise.ops.attention import masked_attention
from slicewise.parallel.sharding import layout, layout_of, on_cpu, per_device, shard
from slicewise.spec.model import ModelConfig


class Cache(NamedTuple):
    """Prompts are padded on the left, so that every row's next token goes in the same slot."""

    keys: Float[Array, "layers batch kv_heads slots head_dim"]
    values: Float[Array, "layers batch kv_heads slots head_dim"]
    first: Int[Array, "batch"]  # the slot of each row's position 0
    filled: Int[Array, ""]

    def attend(
        self, layer: Array, q: Array, k: Array, v: Array, window: Array, cap: float
    ) -> tuple[Array, "Cache"]:
        """Store a run of new keys and values, and attend over what is stored, within `window`."""

        def local(*arrays: Array) -> tuple[Array, Array, Array]:
            keys, values, first, filled, layer, q, k, v, window = arrays
            keys, values = (
                jax.lax.dynamic_update_slice(
                    stored, new.swapaxes(1, 2)[None].astype(stored.dtype), (layer, 0, 0, filled, 0)
                )
                for stored, new in ((keys, k), (values, v))
            )
            slots = jnp.arange(keys.shape[3])
            distance = filled + jnp.arange(q.shape[1])[:, None] - slots
            near = (distance >= 0) & ((distance < window) | (window == 0))
            visible = near & (slots >= first[:, None, None])
            return masked_attention(q, keys[layer], values[layer], visible, cap), keys, values

        layouts = (layout_of(q), layout_of(self.keys), layout_of(self.values))
        attended, keys, values = per_device(local, layouts)(*self, layer, q, k, v, window)
        return attended, self._replace(keys=keys, values=values)


def empty_cache(model: ModelConfig, first: Int[Array, "batch"], slots: int, dtype: Any) -> Cache:
    shape = (model.layers, len(first), model.kv_heads, slots, model.head_dim)
    laid_out = layout(("layers", "batch", "heads", None, None), shape)
    dtype = jnp.float32 if on_cpu() else dtype  # a CPU would widen a bf16 cache for every layer
    keys, values = (jnp.zeros(shape, dtype, out_sharding=laid_out) for _ in range(2))
    return Cache(keys, values, shard(first, "batch"), jnp.zeros((), jnp.int32))
