"""Sampling, a token at a time, with a KV cache."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from slicewise.model.blocks import Weights
from slicewise.model.cache import Cache, empty_cache
from slicewise.model.decoder import decoder, head
from slicewise.ops.loss import logits
from slicewise.parallel.sharding import precision
from slicewise.spec.config import ComputeConfig, ModelConfig


def sample(
    weights: Weights,
    prompt: list[int],
    count: int,
    model: ModelConfig,
    compute: ComputeConfig,
    context: int,
    vocab_size: int,
    temperature: float,
    seed: int,
) -> Iterator[int]:
    """`count` tokens below `vocab_size`. The model never sees more than `context` at once.

    It knows no positions past those it was trained on. So when the context is full, the later
    half is read again from position 0, and sampling goes on from there.
    """
    slots = min(context, _padded(len(prompt) + count))
    cache = empty_cache(model, 1, slots, compute.dtype)
    text, unread, position = list(prompt), prompt[-slots:], 0
    for index in range(count):
        width = 1 if len(unread) == 1 else min(slots, _padded(len(unread)))
        tokens = np.array([unread + [0] * (width - len(unread))], np.int32)
        numbers = (position, len(unread) - 1, float(temperature), np.uint32(seed), index)
        token, cache = _next_token(weights, cache, tokens, *numbers, model, compute, vocab_size)
        text.append(int(token))
        yield text[-1]
        position, unread = position + len(unread), text[-1:]
        if position == slots:
            position, unread = 0, text[-max(slots // 2, 1) :]


def _padded(length: int) -> int:
    """Few distinct lengths, since each is compiled."""
    return max(128, 1 << (length - 1).bit_length())


@partial(jax.jit, static_argnames=("model", "compute", "vocab_size"), donate_argnames="cache")
def _next_token(
    weights: Weights,
    cache: Cache,
    tokens: Int[Array, "1 seq"],
    start: int,
    last: int,
    temperature: float,
    seed: int,
    index: int,
    model: ModelConfig,
    compute: ComputeConfig,
    vocab_size: int,
) -> tuple[Array, Cache | None]:
    positions = start + jnp.arange(tokens.shape[1])[None]
    with precision(compute.dtype):
        hidden, filled = decoder(
            weights, tokens, positions, jnp.ones_like(tokens), model, compute, cache
        )
        final = jax.lax.dynamic_slice_in_dim(hidden, last, 1, axis=1)
        scores = logits(final, head(weights, model))[0, 0, :vocab_size]
    # The Gumbel-max trick, scaled so that a temperature of 0 is greedy with no special case.
    noise = jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), index), scores.shape)
    return jnp.argmax(scores + temperature * noise), filled
