"""The output head and what is computed from its logits, which never exist all at once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, reshard
from jaxtyping import Array, Bool, Float, Int, Shaped

from slicewise.ops.attention import softcap
from slicewise.ops.matmul import einsum32, gradient_dtype
from slicewise.ops.matvec import cast, head_matvec, is_matvec
from slicewise.parallel.sharding import degrees, kernels, layout_of, names, per_device, shard
from slicewise.spec.errors import InputError

Hidden = Float[Array, "batch seq width"]
Head = Float[Array, "vocab width"]
Targets = Int[Array, "batch seq"]
Mask = Bool[Array, "batch seq"]

FEWEST_TOKENS = 512  # in a smaller chunk, reading the head takes longer than multiplying by it


def logits(hidden: Hidden, head: Head, cap: float) -> Float[Array, "batch seq vocab"]:
    if is_matvec(hidden):
        return softcap(head_matvec(hidden, head), cap)
    hidden = shard(hidden, "batch", None, None)
    head = shard(cast(head, hidden.dtype), "vocab", None)
    scores = einsum32("bsw,vw->bsv", hidden, head)
    return softcap(shard(scores, "batch", None, None), cap)


class Logits(NamedTuple):
    """Logits that are yet to be computed."""

    hidden: Hidden
    head: Head
    cap: float


def reference_map_logits(function: Callable[..., Any], *arguments: Any) -> Any:
    def flat(x: Any) -> Array:
        x = logits(x.hidden, x.head, x.cap) if isinstance(x, Logits) else x
        return x.reshape(-1, *x.shape[2:])

    shape = arguments[0].hidden.shape[:2]
    return jax.tree.map(lambda y: y.reshape(*shape, *y.shape[1:]), function(*map(flat, arguments)))


@jax.named_scope("loss")
def map_logits(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, a chunk of tokens at a time, and again so in the backward pass.

    An argument is `Logits`, which arrive as [tokens, vocab] in float32, or a [batch, seq, ...]
    array. The results are arrays of that kind too. Any function needs a token's whole row, so
    tensor parallelism shares out the tokens here, and not the vocabulary.
    """
    heads = {n: x for n, x in enumerate(arguments) if isinstance(x, Logits)}
    arrays = [x.hidden if isinstance(x, Logits) else x for x in arguments]
    arrays = [shard(x, "batch", "tokens", *[None] * (x.ndim - 2)) for x in arrays]

    def on_device(*local: Array) -> Any:
        own, tables = local[: len(arrays)], dict(zip(heads, local[len(arrays) :], strict=True))
        rows, seq = own[0].shape[:2]

        @partial(jax.checkpoint, prevent_cse=False)
        def chunk(inputs: list[Array]) -> Any:
            for n, table in tables.items():
                scores = einsum32("tw,vw->tv", inputs[n], cast(table, inputs[n].dtype))
                inputs[n] = softcap(scores, heads[n].cap)
            results = function(*inputs)
            if any(jnp.shape(y)[:1] != inputs[0].shape[:1] for y in jax.tree.leaves(results)):
                raise InputError("map_logits needs a function that gives a value for each token")
            return results

        def whole(y: Array) -> Array:
            return y.reshape(-1, *y.shape[2:])[: rows * seq].reshape(rows, seq, *y.shape[2:])

        chunks = _chunk_count(rows * seq, sum(map(len, tables.values())))
        # The last token is repeated: at zeros, the function may have no finite gradient.
        return jax.tree.map(whole, jax.lax.map(chunk, [_in_chunks(x, chunks, "edge") for x in own]))

    by_token = PartitionSpec(*layout_of(arrays[0])[:2])
    tables = (shard(x.head, None, None) for x in heads.values())
    results = per_device(on_device, by_token)(*arrays, *tables)
    return jax.tree.map(lambda y: shard(y, "batch", *[None] * (y.ndim - 1)), results)


def reference_cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, loss_mask: Mask, z_loss: float, cap: float
) -> tuple[Array, Array]:
    scores = logits(hidden, head, cap)
    log_z = jax.nn.logsumexp(scores, axis=-1)
    nats = log_z - jnp.take_along_axis(scores, targets[..., None], axis=-1)[..., 0]
    return jnp.sum(loss_mask * (nats + z_loss * log_z**2)), jnp.sum(loss_mask * nats)


@jax.named_scope("loss")
def cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, loss_mask: Mask, z_loss: float, cap: float
) -> tuple[Array, Array]:
    """Two sums over the trained tokens: with the z-loss, to minimize, and without, to report."""
    objective, nats = _fused(hidden, head, targets, loss_mask, z_loss, cap)
    return objective, jax.lax.stop_gradient(nats)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _fused(
    hidden: Hidden, head: Head, targets: Targets, loss_mask: Mask, z_loss: float, cap: float
) -> tuple[Array, Array]:
    # Here the gradients are unused, and the compiler removes the work on them.
    return _fused_forward(hidden, head, targets, loss_mask, z_loss, cap)[0]


def _fused_forward(
    hidden: Hidden, head: Head, targets: Targets, loss_mask: Mask, z_loss: float, cap: float
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The loss is the last thing computed, so a chunk's gradients are taken while its logits
    are at hand. The backward pass only scales them, and nothing is computed twice."""
    vocab = head.shape[0]
    padding = -vocab % degrees().get("tensor", 1)
    used = cast(head, hidden.dtype)
    if padding:  # split before it is gathered, or the compiler makes it whole on each device
        used = shard(jnp.pad(used, ((0, padding), (0, 0))), "vocab", "width")
    used = shard(used, "vocab", None)
    over_rows, over_vocab = layout_of(targets)[0], layout_of(used)[0]
    kernel = partial(_on_device, vocab=vocab, over_vocab=names(over_vocab), z_loss=z_loss, cap=cap)
    # Each result has a leading axis with a device's share of a sum.
    sums, d_hidden, d_head = per_device(
        kernel,
        (
            PartitionSpec(over_rows),
            PartitionSpec(over_vocab, over_rows),
            PartitionSpec(over_rows, over_vocab),
        ),
    )(shard(hidden, "batch", None, None), used, targets, loss_mask)
    d_hidden = reshard(d_hidden.sum(0), layout_of(hidden)).astype(hidden.dtype)
    d_head = jax.lax.reduce_sum(d_head, (0,))  # `sum` would widen it first
    if padding:
        d_head = shard(shard(d_head, "vocab", "width"), None, "width")[:vocab]
    objective, nats = sums.sum(0)
    d_head = reshard(d_head, layout_of(head)).astype(head.dtype)
    return (objective, nats), (d_hidden, d_head)


def _fused_backward(
    z_loss: float, cap: float, gradients: tuple[Array, Array], scales: tuple[Array, Array]
) -> tuple[Array, Array, None, None]:
    d_hidden, d_head = ((scales[0] * gradient).astype(gradient.dtype) for gradient in gradients)
    return d_hidden, d_head, None, None


_fused.defvjp(_fused_forward, _fused_backward)


def _on_device(
    hidden: Hidden,
    head: Head,
    targets: Targets,
    loss_mask: Mask,
    vocab: int,
    over_vocab: tuple[str, ...],
    z_loss: float,
    cap: float,
) -> tuple[Array, Array, Array]:
    """One device's tokens against its part of the vocabulary, a chunk of tokens at a time."""
    ids = jnp.arange(len(head)) + (jax.lax.axis_index(over_vocab) * len(head) if over_vocab else 0)

    def chunk(d_head: Array, inputs: Any) -> tuple[Array, Any]:
        x, target, weight = inputs
        scores = capped = softcap(einsum32("tw,vw->tv", x, head), cap)
        if over_vocab:
            scores = jnp.where(ids < vocab, scores, -jnp.inf)
        top = jax.lax.pmax(scores.max(-1), over_vocab)
        exps = jnp.exp(scores - top[:, None])
        total = jax.lax.psum(exps.sum(-1), over_vocab)
        log_z = top + jnp.log(total)
        place = target - ids[0]
        picked = jnp.take_along_axis(scores, place[:, None], axis=-1, mode="clip")[:, 0]
        picked = jax.lax.psum(jnp.where((place >= 0) & (place < len(head)), picked, 0), over_vocab)
        nats = log_z - picked
        sums = (weight * jnp.stack([nats + z_loss * log_z**2, nats])).sum(-1)
        slope = weight * (1 + 2 * z_loss * log_z) / total
        d_scores = exps * slope[:, None] - jnp.where(ids == target[:, None], weight[:, None], 0)
        d_scores = (d_scores * (1 - jnp.square(capped / cap)) if cap else d_scores).astype(x.dtype)
        d_head += einsum32("tv,tw->vw", d_scores, x)
        return d_head, (sums, einsum32("tv,vw->tw", d_scores, head))

    tokens, chunks = targets.size, _chunk_count(targets.size, len(head))
    weights = loss_mask.astype(jnp.float32)
    inputs = tuple(_in_chunks(x, chunks, "constant") for x in (hidden, targets, weights))
    d_head, (sums, d_hidden) = jax.lax.scan(chunk, jnp.zeros(head.shape), inputs)
    d_hidden = d_hidden.reshape(-1, hidden.shape[-1])[:tokens].reshape(hidden.shape)
    return sums.sum(0)[None], d_hidden[None], d_head[None].astype(gradient_dtype(hidden.dtype))


def _chunk_count(tokens: int, vocab: int) -> int:
    return -(-tokens // max(kernels().chunk_logits // vocab, FEWEST_TOKENS))


def _in_chunks(x: Shaped[Array, "batch seq ..."], chunks: int, padding: str) -> Array:
    x = x.reshape(-1, *x.shape[2:])
    x = jnp.pad(x, [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1), padding)
    return x.reshape(chunks, -1, *x.shape[1:])
