"""The output head and its cross-entropy, fused so that the logits never exist all at once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, reshard
from jaxtyping import Array, Bool, Float, Int

from slicewise.ops.attention import softcap
from slicewise.ops.matmul import einsum32, gradient_dtype
from slicewise.ops.matvec import cast, head_matvec, is_matvec
from slicewise.parallel.sharding import degrees, layout_of, names, on_cpu, per_device, shard

Hidden = Float[Array, "batch seq width"]
Head = Float[Array, "vocab width"]
Targets = Int[Array, "batch seq"]
Counted = Bool[Array, "batch seq"]

# Logits that one device holds at a time. Accelerators need larger products to stay busy.
CHUNK_LOGITS = {"cpu": 2**23, "accelerator": 2**28}
FEWEST_TOKENS = 512  # in a smaller chunk, reading the head takes longer than multiplying by it


def logits(hidden: Hidden, head: Head, cap: float) -> Float[Array, "batch seq vocab"]:
    if is_matvec(hidden):
        return softcap(head_matvec(hidden, head), cap)
    hidden = shard(hidden, "batch", None, None)
    head = shard(cast(head, hidden.dtype), "vocab", None)
    scores = einsum32("bsw,vw->bsv", hidden, head)
    return softcap(shard(scores, "batch", None, None), cap)


def reference_cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, counted: Counted, z_loss: float, cap: float
) -> tuple[Array, Array]:
    scores = logits(hidden, head, cap)
    log_z = jax.nn.logsumexp(scores, axis=-1)
    nats = log_z - jnp.take_along_axis(scores, targets[..., None], axis=-1)[..., 0]
    return jnp.sum(counted * (nats + z_loss * log_z**2)), jnp.sum(counted * nats)


@jax.named_scope("loss")
def cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, counted: Counted, z_loss: float, cap: float
) -> tuple[Array, Array]:
    """Two sums over the counted tokens: with the z-loss, to minimize, and without, to report."""
    objective, nats = _fused(hidden, head, targets, counted, z_loss, cap)
    return objective, jax.lax.stop_gradient(nats)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _fused(
    hidden: Hidden, head: Head, targets: Targets, counted: Counted, z_loss: float, cap: float
) -> tuple[Array, Array]:
    # Here the gradients are unused, and the compiler removes the work on them.
    return _fused_forward(hidden, head, targets, counted, z_loss, cap)[0]


def _fused_forward(
    hidden: Hidden, head: Head, targets: Targets, counted: Counted, z_loss: float, cap: float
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
    )(shard(hidden, "batch", None, None), used, targets, counted)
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
    counted: Counted,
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

    tokens, at_once = targets.size, CHUNK_LOGITS["cpu" if on_cpu() else "accelerator"]
    chunks = -(-tokens // max(at_once // len(head), FEWEST_TOKENS))

    def in_chunks(x: Array) -> Array:
        x = x.reshape(tokens, *x.shape[2:])
        x = jnp.pad(x, [(0, -tokens % chunks)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, -1, *x.shape[1:])

    inputs = (in_chunks(hidden), in_chunks(targets), in_chunks(counted.astype(jnp.float32)))
    d_head, (sums, d_hidden) = jax.lax.scan(chunk, jnp.zeros(head.shape), inputs)
    d_hidden = d_hidden.reshape(-1, hidden.shape[-1])[:tokens].reshape(hidden.shape)
    return sums.sum(0)[None], d_hidden[None], d_head[None].astype(gradient_dtype(hidden.dtype))
