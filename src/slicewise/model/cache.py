"""What decoding keeps of the tokens before: pages of keys and values, and the blocks' states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, reshard
from jaxtyping import Array, Int

from slicewise.ops.paged_attention import PAGE, Pool, paged_attention
from slicewise.parallel.sharding import (
    degrees,
    kernels,
    layout,
    layout_of,
    on_each_device,
    per_device,
)
from slicewise.spec.axes import parts
from slicewise.spec.blocks import State, blocks_of
from slicewise.spec.model import ModelConfig

# The kinds of room in a cache. A page has the same number in all layers of its kind.
FULL, WINDOW, STATES = range(3)
NO_SLOT = 2**30  # for the state of a row that is all padding


@jax.tree_util.register_static
@dataclass(frozen=True)
class Capacity:
    """How much a cache holds for each part of a batch. Such a part's devices have their own."""

    model: ModelConfig
    pages: int  # in each layer that sees all tokens
    window_pages: int  # in each layer with a window, which gives pages back as they leave it
    slots: int  # for states

    @cached_property
    def kinds(self) -> dict[str, list[int]]:
        """For each block that keeps keys and values, the kind of page of each of its layers."""
        blocks, windows = blocks_of(self.model), self.model.windows

        def kind(name: str, layer: int, following: int) -> int:
            borrowers = (n for b in blocks.values() if b.block.borrows == name for n in b.layers)
            readers = [layer, *(n for n in borrowers if layer <= n < following)]
            is_bound = self.window_pages < self.pages and all(windows[n] for n in readers)
            return WINDOW if is_bound else FULL

        return {
            name: [
                kind(name, *pair)
                for pair in zip(one.layers, (*one.layers[1:], len(windows)), strict=True)
            ]
            for name, one in blocks.items()
            if one.cached
        }

    @cached_property
    def has_states(self) -> bool:
        return any(block.state for block in blocks_of(self.model).values())

    def starts(self, block: str) -> np.ndarray:
        """Where each layer's pages begin in the block's pool, and then where the last one's end."""
        sizes = [(self.pages, self.window_pages)[kind] for kind in self.kinds[block]]
        return np.cumsum([0, *sizes], dtype=np.int32)

    def bytes(self, dtype: str) -> int:
        total, number = 0, jnp.dtype(cache_dtype(dtype)).itemsize
        for name, block in blocks_of(self.model).items():
            if block.cached:
                page = PAGE * sum(heads * size for heads, size in block.cached) * number
                total += page * int(self.starts(name)[-1])
            for state in block.state.values():
                size = math.prod(state.shape) * jnp.dtype(state.dtype or dtype).itemsize
                total += size * len(block.layers) * self.slots
        return total


class Stored(NamedTuple):
    """By block."""

    pools: dict[str, tuple[Pool, ...]]  # keys and values, or one latent that is both
    states: dict[str, dict[str, Array]]  # each is [layers, slots, ...]
    capacity: Capacity


class Places(NamedTuple):
    """Where the past of a batch's rows lies. A row is a run of one text's tokens."""

    positions: Int[Array, "rows run"]  # -1 is padding, which only a row with no state may end in
    tables: Int[Array, "rows kinds pages"]
    slots: Int[Array, "rows"]
    last: Int[Array, "rows 1"]  # the token before the run, for a model that embeds pairs
    # The text's length, for a RoPE that follows it. A token past it goes by its own position.
    lengths: Int[Array, "rows 1"]


class Cache(NamedTuple):
    """As the layers of one forward pass see it."""

    stored: Stored
    places: Places

    def attend(
        self,
        block: str,
        place: Array,
        q: Array,
        new: Sequence[Array],
        reach: Int[Array, "rows run"],
        cap: float,
        sinks: Array | None = None,
    ) -> tuple[Array, "Cache"]:
        """Store a run of new keys and values, and attend over what is stored, within `reach`."""
        pools, capacity, places = self.stored.pools[block], self.stored.capacity, self.places
        kinds = capacity.kinds[block]
        table = places.tables[:, jnp.array(kinds)[place] if len({*kinds}) > 1 else kinds[0]]
        offset = jnp.array(capacity.starts(block)[:-1])[place]

        def local(*arguments: Any) -> Any:
            return paged_attention(*arguments[:-1], cap, arguments[-1])  # type: ignore[call-arg]

        arguments = q, new, pools, table, offset, places.positions, reach, sinks
        out, pools = on_each_device(local, (layout_of(q), _layouts(pools)), *arguments)
        stored = self.stored._replace(pools=self.stored.pools | {block: pools})
        return out, self._replace(stored=stored)

    def state(self, block: str, place: Array) -> dict[str, Array]:
        """Zeros at a text's start, whatever an earlier text has left in its slot."""

        def take(stack: Array, place: Array, slots: Array, positions: Array) -> Array:
            has_past = jnp.expand_dims(positions[:, 0] > 0, range(1, stack.ndim - 1))
            return jnp.where(has_past, stack.at[place, slots].get(mode="clip"), 0).astype(
                stack.dtype
            )

        at = place, self.places.slots, self.places.positions
        stacks = self.stored.states[block].items()
        return {name: per_device(take, _by_rows(x))(x, *at) for name, x in stacks}

    def with_state(self, block: str, place: Array, state: dict[str, Array]) -> "Cache":
        def local(stack: Array, new: Array, place: Array, slots: Array) -> Array:
            return stack.at[place, slots].set(new.astype(stack.dtype), mode="drop")

        def put(stack: Array, new: Array) -> Array:
            new = reshard(new, _by_rows(stack))
            return per_device(local, layout_of(stack))(stack, new, place, self.places.slots)

        states = self.stored.states | {block: jax.tree.map(put, self.stored.states[block], state)}
        return self._replace(stored=self.stored._replace(states=states))


def empty_cache(capacity: Capacity, dtype: str) -> Stored:
    stored, shards = Stored({}, {}, capacity), parts("batch", degrees())
    for name, block in blocks_of(capacity.model).items():
        sizes = {"layers": len(block.layers), "batch": shards * capacity.slots}
        stored.states[name] = {key: zeros(one, dtype, **sizes) for key, one in block.state.items()}
        if block.cached:
            pages = shards * int(capacity.starts(name)[-1])
            shapes = (State((heads, PAGE, n), ("heads", None, None)) for heads, n in block.cached)
            stored.pools[name] = tuple(zeros(x, cache_dtype(dtype), batch=pages) for x in shapes)
    return stored


def with_copy(stored: Stored, kind: int, moves: Int[Array, "shards 2"]) -> Stored:
    """In each part of the batch, one page or slot copied onto another, in all of its layers."""
    capacity = stored.capacity

    def local(pools: Any, states: Any, moves: Array) -> Any:
        source, target = moves[0]
        if kind == STATES:
            return pools, jax.tree.map(lambda x: x.at[:, target].set(x[:, source]), states)
        for name, kinds in capacity.kinds.items():
            at = capacity.starts(name)[:-1][np.equal(kinds, kind)]
            pools[name] = tuple(x.at[at + target].set(x[at + source]) for x in pools[name])
        return pools, states

    arrays = stored.pools, stored.states
    pools, states = on_each_device(local, _layouts(arrays), *arrays, moves)
    return Stored(pools, states, capacity)


def cache_dtype(dtype: str) -> str:
    """Of keys and values. A CPU would widen a bf16 cache for every layer."""
    return dtype if kernels().native_bfloat16 else "float32"


def zeros(state: State, dtype: Any, **leading: int) -> Array:
    own = ["features" if axis == "width" else axis for axis in state.axes]  # as in activations
    shape, axes = (*leading.values(), *state.shape), (*leading, *own)
    return jnp.zeros(shape, state.dtype or dtype, out_sharding=layout(axes, shape))


def _layouts(tree: Any) -> Any:
    return jax.tree.map(layout_of, tree)


def _by_rows(stack: Array) -> PartitionSpec:
    return PartitionSpec(*layout_of(stack)[1:])
