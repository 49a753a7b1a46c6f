"""What a block has to work with: its layer's weights, and the operations that use them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from slicewise.model.cache import Cache, zeros
from slicewise.model.rope import Rotation, rotate, rotations
from slicewise.ops.attention import Scoring, attention
from slicewise.ops.matmul import matmul
from slicewise.ops.matvec import cast
from slicewise.parallel.context import stripe_count
from slicewise.parallel.sharding import layout_of, per_device, shard
from slicewise.spec.blocks import blocks_of, options_key
from slicewise.spec.config import ComputeConfig
from slicewise.spec.errors import InputError
from slicewise.spec.model import LayerKind, ModelConfig
from slicewise.spec.objectives import Mean
from slicewise.spec.plugins import resolve

Weights = dict[str, Array]
Hidden = Float[Array, "batch seq width"]
Heads = Float[Array, "batch seq heads head_dim"]
Ids = Int[Array, "batch seq"]


class Rows(NamedTuple):
    """What goes with each token through all layers."""

    positions: Ids
    segments: Ids
    loss_mask: Bool[Array, "batch seq"]
    keys: UInt32[Array, "batch seq 2"] | None = None  # random ones, while training
    rotations: tuple[Rotation, ...] = ()  # none, one, or those of global and of local layers


class Logs(NamedTuple):
    """What blocks have reported, by name, summed over the trained tokens."""

    losses: dict[str, Array]  # weighted
    metrics: dict[str, Mean]

    def plus(self, other: "Logs") -> "Logs":
        def added(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
            both = ours.keys() & theirs.keys()
            return ours | theirs | {k: jax.tree.map(jnp.add, ours[k], theirs[k]) for k in both}

        return Logs(added(self.losses, other.losses), added(self.metrics, other.metrics))


class Layer:
    """docs/porting.md says what of this is public. Layers of one kind are scanned, so `index` and
    all else that differs between them is an array."""

    def __init__(
        self,
        model: ModelConfig,
        compute: ComputeConfig,
        kind: LayerKind,
        index: Int[Array, ""],
        weights: dict[str, Weights],  # by block, with the norms around the blocks under ""
        rows: Rows,
        cache: Cache | None,
    ) -> None:
        self.model, self.compute, self.kind, self.index = model, compute, kind, index
        self.positions, self.segments, self.loss_mask = rows[:3]
        self.training = rows.keys is not None
        self.cache, self.logs = cache, Logs({}, {})
        self._rows, self._blocks, self._draws = rows, blocks_of(model), 0
        self._own = jax.tree.map(_widened, weights)
        self._unused_caches = [name for name in kind if self._blocks[name].heads]
        self._block = ""  # the one that is running
        self.state: dict[str, Array] = {}

    def run(self, name: str, x: Hidden) -> Hidden:
        """One of the layer's blocks, with its state in `self.state`."""
        block, self._block = self._blocks[name], name
        if self.cache is None:
            self.state = {k: zeros(one, x.dtype, batch=len(x)) for k, one in block.state.items()}
        else:
            self.state = self.cache.state(name, self._place(name))
        shapes = jax.tree.map(jnp.shape, self.state)
        with jax.named_scope(name):
            y = resolve(block.block.apply)(x, self)
        if getattr(y, "shape", None) != x.shape:
            raise InputError(f"the block {name} must return one array of its input's shape")
        if jax.tree.map(jnp.shape, self.state) != shapes:
            raise InputError(f"the block {name} must leave layer.state as it declares it: {shapes}")
        if self.cache is not None:
            self.cache = self.cache.with_state(name, self._place(name), self.state)
        self._block = ""
        return jax.sharding.reshard(y.astype(x.dtype), layout_of(x))

    @property
    def weights(self) -> Weights:
        """The whole layer's, by name. Of two with one name, the running block's."""
        owners = (*self.kind, "", self._block)
        return {name: w for owner in owners for name, w in self._own.get(owner, {}).items()}

    @property
    def options(self) -> Any:
        return getattr(self.model.options, options_key(self._block))

    def linear(self, x: Array, *names: str) -> list[Array]:
        """Project `x` by each named matrix, with its adapter and its bias if it has them."""
        outputs = matmul(x, [self.weights[name] for name in names], self.compute.quantize)
        for index, name in enumerate(names):
            weights = self._beside(name)
            if (a := weights.get(f"{name}_lora_a")) is not None:
                outputs[index] += matmul(matmul(x, [a])[0], [weights[f"{name}_lora_b"]])[0]
            if (bias := weights.get(f"{name}_bias")) is not None:
                # Added in float32, so that its gradient is summed over tokens in float32.
                outputs[index] = (outputs[index] + shard(bias, "features")).astype(x.dtype)
        return [checkpoint_name(output, name) for output, name in zip(outputs, names, strict=True)]

    def norm(self, x: Array, name: str) -> Array:
        return norm(x, self.weights, name, self.model)

    def rotate(self, x: Heads) -> Heads:
        found = self._rows.rotations
        if x.shape[-1] != self.model.head_dim:
            found = rotations(self.positions, x.shape[-1], self.model)
        if len(found) < 2:
            return rotate(x, found[0]) if found else x
        usual, local = found
        return rotate(x, jax.tree.map(partial(jnp.where, self._window > 0), local, usual))

    def attend(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """A token sees those before it in its segment, or in the cache, as far as the window."""
        model, cap = self.model, self.model.attention_softcap
        if model.attention_scale:
            q = (q.astype(jnp.float32) * model.attention_scale * q.shape[-1] ** 0.5).astype(q.dtype)
        if model.scale_attention_by_depth:
            q = (q.astype(jnp.float32) / (self.index + 1)).astype(q.dtype)
        block = self._take_cache(k)
        if self.cache is not None:
            place = self._place(block)
            out, self.cache = self.cache.attend(block, place, q, k, v, self._window, cap)
            return out
        # However deep the model, it has at most two windows, and each is compiled once.
        attend = partial(attention, q, k, v, self.segments, self.compute.attention)
        length = q.shape[1] * stripe_count()
        windows = sorted({window if window < length else 0 for window in model.windows})
        if len(windows) == 1:
            return attend(Scoring(windows[0], cap))
        whole, local = (partial(attend, Scoring(window, cap)) for window in windows)
        return jax.lax.cond(self._window > 0, local, whole)

    def random(self, draw: Callable[..., Array], shape: tuple[int, ...] = ()) -> Array:
        """`draw(key, shape)` for each token. Its key follows from the seed, the step, the layer and
        the token's place in the whole batch, so no mesh changes it. Each call has another."""
        self._draws += 1
        salt, keys = self.index * 1024 + self._draws, self._rows.keys
        if keys is None:
            keys = jnp.stack([self.positions.astype(jnp.uint32)] * 2, axis=-1)

        def one(key: Array, salt: Array) -> Array:
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
            return draw(jax.random.fold_in(key, salt), shape)

        each = jax.vmap(jax.vmap(one, (0, None)), (0, None))
        return per_device(each, PartitionSpec(layout_of(keys)[0]))(keys, salt)

    def log(self, name: str, values: Float[Array, "batch seq ..."]) -> None:
        """Log the mean of `values` over the trained tokens."""
        mean = jax.lax.stop_gradient(self._over_tokens(name, values))
        self.logs = self.logs.plus(Logs({}, {name: mean}))

    def add_loss(self, name: str, values: Float[Array, "batch seq"], weight: float = 1.0) -> None:
        """Add that mean, over this block's layers too and times `weight`, to what is minimized."""
        self.log(name, values)
        share = weight / len(self._blocks[self._block].layers)
        loss = share * self._over_tokens(name, values).sum.sum()
        self.logs = self.logs.plus(Logs({name: loss}, {}))

    def _over_tokens(self, name: str, values: Array) -> Mean:
        mask, values = self.loss_mask, jnp.asarray(values, jnp.float32)
        if values.ndim and values.shape[:2] != mask.shape:
            raise InputError(f"{name} must be one number, or start with the axes [batch, seq]")
        kept = jnp.where(jnp.expand_dims(mask, range(2, values.ndim)), values, 0).sum((0, 1))
        return Mean(shard(kept, *[None] * kept.ndim), mask.sum(dtype=jnp.float32))

    def _beside(self, name: str) -> Weights:
        """The weights of the block that has this one."""
        owners = (self._own.get(owner, {}) for owner in (self._block, *self.kind, ""))
        return next(weights for weights in owners if name in weights)

    def _take_cache(self, k: Heads) -> str:
        """The block whose KV cache this call uses: the running one's, or else the layer's."""
        for name in sorted(self._unused_caches, key=lambda name: name != self._block):
            if (heads := self._blocks[name].heads) and k.shape[2:] == heads[1:]:
                self._unused_caches.remove(name)
                return name
        if self.cache is None:
            return self._block
        raise InputError(
            f"the block {self._block} has no KV cache for its call of layer.attend; register it "
            f"with attends=lambda model: (heads, {k.shape[2]}, {k.shape[3]}), and attend only once"
        )

    def _place(self, block: str) -> Array:
        """This layer's, among those that have the block."""
        layers = self._blocks[block].layers
        if len(layers) == self.model.layers:
            return self.index
        return (jnp.array(layers) < self.index).sum()

    @property
    def _window(self) -> Array:
        return jnp.array(self.model.windows)[self.index]


def _widened(weight: Array) -> Array:
    """A block never sees the bits of bf16 that `ops.matvec.cast` describes."""
    return cast(weight, jnp.float32) if weight.dtype == jnp.uint16 else weight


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
