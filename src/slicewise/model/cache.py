"""What decoding keeps of the tokens before: keys and values, and the blocks' own states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from slicewise.ops.attention import masked_attention
from slicewise.parallel.sharding import kernels, layout, layout_of, per_device, shard
from slicewise.spec.blocks import State, blocks_of
from slicewise.spec.model import ModelConfig

Stored = Float[Array, "layers batch kv_heads slots head_dim"]


class Cache(NamedTuple):
    """By block, each stacked over the layers that have it. Prompts are padded on the left, so that
    every row's next token goes in the same slot."""

    keys_and_values: dict[str, tuple[Stored, Stored]]
    states: dict[str, dict[str, Array]]
    first: Int[Array, "batch"]  # the slot of each row's position 0
    filled: Int[Array, ""]
    last: Int[Array, "batch 1"]  # the newest token, for a model that embeds pairs

    def attend(
        self, block: str, place: Array, q: Array, k: Array, v: Array, window: Array, cap: float
    ) -> tuple[Array, "Cache"]:
        """Store a run of new keys and values, and attend over what is stored, within `window`."""

        def local(*arrays: Array) -> tuple[Array, Array, Array]:
            keys, values, first, filled, place, q, k, v, window = arrays
            keys, values = (
                jax.lax.dynamic_update_slice(
                    stored, new.swapaxes(1, 2)[None].astype(stored.dtype), (place, 0, 0, filled, 0)
                )
                for stored, new in ((keys, k), (values, v))
            )
            slots = jnp.arange(keys.shape[3])
            distance = filled + jnp.arange(q.shape[1])[:, None] - slots
            near = (distance >= 0) & ((distance < window) | (window == 0))
            visible = near & (slots >= first[:, None, None])
            return masked_attention(q, keys[place], values[place], visible, cap), keys, values

        stored = self.keys_and_values[block]
        attend = per_device(local, (layout_of(q), *map(layout_of, stored)))
        out, keys, values = attend(*stored, self.first, self.filled, place, q, k, v, window)
        return out, self._replace(keys_and_values=self.keys_and_values | {block: (keys, values)})

    def state(self, block: str, place: Array) -> dict[str, Array]:
        stacks = self.states[block].items()
        return {name: jax.lax.dynamic_index_in_dim(x, place, keepdims=False) for name, x in stacks}

    def with_state(self, block: str, place: Array, state: dict[str, Array]) -> "Cache":
        def put(stack: Array, new: Array) -> Array:
            new = jax.sharding.reshard(new, PartitionSpec(*layout_of(stack)[1:]))[None].astype(
                stack.dtype
            )
            return jax.lax.dynamic_update_slice_in_dim(stack, new, place, 0)

        stacks = jax.tree.map(put, self.states[block], state)
        return self._replace(states=self.states | {block: stacks})


def empty_cache(model: ModelConfig, first: Int[Array, "batch"], slots: int, dtype: Any) -> Cache:
    first = shard(first, "batch")
    cache = Cache({}, {}, first, jnp.zeros((), jnp.int32), jnp.zeros_like(first)[:, None])
    for name, block in blocks_of(model).items():
        sizes = {"layers": len(block.layers), "batch": len(first)}
        cache.states[name] = {key: zeros(one, dtype, **sizes) for key, one in block.state.items()}
        if block.heads:
            shape = (block.heads.kv_heads, slots, block.heads.head_dim)
            keys = State(shape, ("heads", None, None), cache_dtype(dtype))
            cache.keys_and_values[name] = zeros(keys, dtype, **sizes), zeros(keys, dtype, **sizes)
    return cache


def cache_dtype(dtype: str) -> str:
    """Of keys and values. A CPU would widen a bf16 cache for every layer."""
    return dtype if kernels().native_bfloat16 else "float32"


def zeros(state: State, dtype: Any, **leading: int) -> Array:
    own = ["features" if axis == "width" else axis for axis in state.axes]  # as in activations
    shape, axes = (*leading.values(), *state.shape), (*leading, *own)
    return jnp.zeros(shape, state.dtype or dtype, out_sharding=layout(axes, shape))
