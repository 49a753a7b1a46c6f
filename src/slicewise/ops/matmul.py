"""The one function that every weight matmul of a layer goes through, with all that it exchanges.

FSDP gathers the weight for each product, and reduce-scatters its gradient. Under tensor
parallelism, with T devices:

    a matrix split by columns    [batch, seq/T, in]  -> gather -> product ->  [batch, seq, out/T]
    a matrix split by rows       [batch, seq, in/T]  -> product -> scatter -> [batch, seq/T, out]

Each is the other's backward pass.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from slicewise.ops import int16
from slicewise.ops.matvec import cast
from slicewise.ops.quantize import Scaled, quantized, scaled_dot
from slicewise.parallel import exchange
from slicewise.parallel.exchange import Axes
from slicewise.parallel.sharding import (
    between_blocks,
    kernels,
    layout,
    layout_of,
    names,
    per_device,
    shard,
)

# A layer's three products, by the axis of each operand that is summed over.
FORWARD, TO_INPUT, TO_WEIGHT = (1, 0), (1, 1), (0, 0)  # x and w; dy and w; x and dy
Over = tuple[int, int]
Activations = Float[Array, "batch seq _features"]

_MOST_PIECES = 4  # of the tokens. One is exchanged while another is multiplied
_FEWEST_TOKENS = 2048  # in a piece, for a product that keeps the device busy


def reference_matmul(
    x: Float[Array, "batch seq in"], weights: Sequence[Float[Array, "in _out"]]
) -> list[Float[Array, "batch seq _out"]]:
    return [x @ weight.astype(x.dtype) for weight in weights]


def matmul(
    x: Float[Array, "batch seq in"],
    weights: Sequence[Float[Array, "in _out"]],
    quantize: str = "none",
    shapes: Sequence[Sequence[int]] = (),
) -> list[Float[Array, "batch seq _out"]]:
    """`x @ weight` for each weight, fused into one product in the precision of `x`.

    The weights stay separate parameters, as optimizers and other tools expect. Joining them
    costs nothing, since a layer's weights are copied anyway, to be cast or cut from their stack.
    `shapes` are theirs without padding. A weight may have a first axis of copies: see `Replicas`.
    """
    shapes, spec = shapes or [weight.shape for weight in weights], layout_of(weights[0])
    fsdp, copies = tuple(exchange.fsdp_axes(spec)[-2:]), tuple(map(names, spec[:-2]))
    alike = (
        layout_of(w) == spec and w.shape[-1] == s[1] for w, s in zip(weights, shapes, strict=True)
    )
    if len(weights) > 1 and (fsdp[1] or not all(alike)):  # shards or padding would lie between them
        return [matmul(x, [w], quantize, [s])[0] for w, s in zip(weights, shapes, strict=True)]
    by_rows, by_columns = ("tensor" in names(entry) for entry in spec[-2:])
    x = shard(x, "batch", None, "features") if by_rows else between_blocks(x)
    rows, tokens = map(names, layout(("batch", "tokens"), x.shape[:2]))
    shape = shapes[0][0], sum(shape[1] for shape in shapes)
    split = _Split(quantize, shape, fsdp, copies, rows, tokens, by_rows, by_columns)
    return _product(split, x, list(weights))


def einsum32(formula: str, a: Array, b: Array) -> Array:
    """Summed and returned in float32, whatever the operands' precision."""
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def gradient_dtype(compute: Any) -> Any:
    """In which devices add up a matrix's gradient. On accelerators, bf16 halves that traffic."""
    return compute if kernels().native_bfloat16 else jnp.float32


class _Split(NamedTuple):
    """A product as one device sees it."""

    quantize: str
    shape: tuple[int, int]  # of the joined weights, whole and without padding
    fsdp: tuple[Axes, ...]  # for each of their dimensions
    copies: tuple[Axes, ...]  # for that of their copies, if they have one
    rows: Axes
    tokens: Axes  # `tensor`, if it splits the sequence between blocks
    by_rows: bool  # whether it splits the weights so
    by_columns: bool

    def weight(self, shards: Sequence[Array], dtype: Any, over: Over) -> Any:
        """Cast or quantized before it is gathered, so that fewer bytes travel."""
        joined = cast(jnp.concatenate(shards, axis=-1), dtype)
        joined = joined.reshape(joined.shape[-2:])
        if self.quantize in ("none", "int16"):
            return exchange.whole(joined, self.fsdp, self.shape)
        values, scales = quantized(joined, over[1], self.quantize, split=self.fsdp)
        if self.quantize == "int8":  # which has a scale for each row or column
            kept = [() if n == over[1] else axes for n, axes in enumerate(self.fsdp)]
            scales = exchange.whole(scales, kept, self.shape)
        return Scaled(exchange.whole(values, self.fsdp, self.shape), scales)

    def dot(self, over: Over, weight: Any, x: Activations) -> Activations:
        y = _dot(over, self.quantize, x.reshape(-1, x.shape[2]), weight, x.dtype)
        return y.reshape(*x.shape[:2], -1)

    def gathered(self, x: Activations) -> list[Activations]:
        """[batch, seq/T, ...] -> pieces that each have some of every device's tokens."""
        pieces = jnp.split(x, self._piece_count(*x.shape[:2]), axis=1)
        return _in_turn(exchange.gather, pieces, self.tokens)

    def in_order(self, pieces: list[Activations]) -> Activations:
        """Such pieces -> [batch, seq, ...]."""
        batch, _, features = pieces[0].shape
        by_device = (batch, exchange.size_of(self.tokens), -1, features)
        whole = jnp.concatenate([piece.reshape(by_device) for piece in pieces], axis=2)
        return whole.reshape(batch, -1, features)

    def scattered(self, product: Callable[[Array], Array], x: Activations) -> Activations:
        """[batch, seq, in/T] -> [batch, seq/T, out], the sum of the devices' products."""
        if not self.tokens:
            return exchange.add_up(product(x), ["tensor"])
        by_device = x.reshape(len(x), exchange.size_of(self.tokens), -1, x.shape[2])
        pieces = jnp.split(by_device, self._piece_count(len(x), by_device.shape[2]), axis=2)
        terms = (product(jax.lax.collapse(piece, 1, 3)) for piece in pieces)
        return jnp.concatenate(_in_turn(exchange.scatter, terms, self.tokens), axis=1)

    def _piece_count(self, batch: int, own: int) -> int:
        if not (self.tokens and kernels().overlaps_collectives):
            return 1
        most = batch * own * exchange.size_of(self.tokens) // _FEWEST_TOKENS
        return math.gcd(own, _MOST_PIECES, 2 ** max(most.bit_length() - 1, 0))


# Autodiff would save each gathered weight and input for the backward pass, and would choose its
# products' types. This rule saves only the shards that exist anyway.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(split: _Split, x: Activations, weights: list[Array]) -> list[Activations]:
    def on_device(x: Array, *shards: Array) -> list[Array]:
        product = partial(split.dot, FORWARD, split.weight(shards, x.dtype, FORWARD))
        if split.by_columns:
            y = split.in_order([*map(product, split.gathered(x))])
        else:
            y = split.scattered(product, x) if split.by_rows else product(x)
        return _apart(y, shards)

    out = (None, "tensor") if split.by_columns else (split.tokens or None, None)
    return per_device(on_device, PartitionSpec(split.rows or None, *out), scatters=True)(
        x, *weights
    )


def _product_backward(
    split: _Split, saved: tuple[Activations, list[Array]], d_outputs: list[Activations]
) -> tuple[Activations, list[Array]]:
    x, weights = saved

    def on_device(x: Array, *arrays: Array) -> tuple[Array, list[Array]]:
        shards, dy = arrays[: len(weights)], jnp.concatenate(arrays[len(weights) :], axis=2)
        product = partial(split.dot, TO_INPUT, split.weight(shards, x.dtype, TO_INPUT))
        others = split.rows  # the devices whose tokens are not in this one's sum
        if split.by_columns:
            dx, x = split.scattered(product, dy), split.in_order(split.gathered(x))
        elif split.by_rows:
            pieces = split.gathered(dy)
            dx, dy = split.in_order([*map(product, pieces)]), split.in_order(pieces)
        else:
            dx, others = product(dy), (*others, *split.tokens)
        x, dy = (jax.lax.collapse(y, 0, 2) for y in (x, dy))
        dw = _dot(TO_WEIGHT, split.quantize, x, dy, gradient_dtype(x.dtype))
        joined = *shards[0].shape[:-1], sum(one.shape[-1] for one in shards)
        dw = exchange.own_share(dw, split.fsdp, joined[-2:], others, *split.copies).reshape(joined)
        return dx, _apart(dw.astype(shards[0].dtype), shards)

    out = layout_of(x), [layout_of(weight) for weight in weights]
    return per_device(on_device, out, scatters=True)(x, *weights, *d_outputs)


_product.defvjp(lambda *given: (_product(*given), given[1:]), _product_backward)


def _in_turn(send: Callable[..., Array], pieces: Iterable[Array], axes: Axes) -> list[Array]:
    """Each waits for the one before, or the compiler would join them into one exchange again."""
    done: list[Array] = []
    for piece in pieces:
        ready = jax.lax.optimization_barrier((piece, done[-1]))[0] if done else piece
        done.append(send(ready, 1, axes))
    return done


def _apart(joined: Array, shards: Sequence[Array]) -> list[Array]:
    return jnp.split(joined, [*accumulate(one.shape[-1] for one in shards[:-1])], axis=-1)


def _dot(over: Over, quantize: str, a: Array, b: Any, dtype: Any) -> Array:
    if quantize != "none":
        return local_dot(over, quantize, a, b, dtype)
    rows, columns, summed = a.shape[1 - over[0]], b.shape[1 - over[1]], a.shape[over[0]]
    if kernels().wide_side_right and a.dtype == jnp.float32 and rows > columns and summed > 1024:
        # Over a long sum, the CPU's float32 kernel is a fifth faster with the wide side on the
        # right. The barrier keeps the compiler from folding the transpose back in.
        return jax.lax.optimization_barrier(_dot((over[1], over[0]), quantize, b, a, dtype)).T
    # The CPU's fast bf16 kernel writes float32. Accelerators sum in float32 whatever they write.
    written = dtype if kernels().native_bfloat16 else jnp.float32
    return local_dot(over, quantize, a, b, written).astype(dtype)


def local_dot(over: Over, quantize: str, a: Array, b: Any, dtype: Any = jnp.float32) -> Array:
    """One of the three products, on one device. `b` may be in 8 bits already."""
    if quantize == "none":
        return jnp.tensordot(a, b, ([over[0]], [over[1]]), preferred_element_type=dtype)
    if quantize == "int16":
        return int16.multiply((int16.left(a, over[0]), int16.right(b, over[1]))).astype(dtype)
    if not isinstance(b, Scaled):
        b = quantized(b, over[1], quantize, gradient=over == TO_WEIGHT)
    return scaled_dot(quantized(a, over[0], quantize, gradient=over == TO_INPUT), b, over, dtype)
