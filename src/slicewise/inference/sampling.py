"""From logits to each row's next token and its log-probability, with settings for each row."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, UInt8

from slicewise.inference.request import MAX_TOP_LOGPROBS, Request, Token
from slicewise.ops.logit_sums import GROUP, argmax, best_of, keep_best, summarize
from slicewise.parallel.sharding import layout_of, on_each_device, shard

Scores = Float[Array, "rows vocab"]
Bits = UInt8[Array, "rows bytes"]  # one for each token


class Draw(NamedTuple):
    """A row of logits, and what it is for."""

    request: Request
    given: int = -1  # the prompt's token to score, in place of a new one


def draw_tokens(logits: Scores, draws: Sequence[Draw | None], known: int) -> list[Token | None]:
    """`known` is the tokenizer's size, which may be less than the model's. None is padding."""
    floats, ints = np.ones((len(draws), 2), np.float32), np.zeros((len(draws), 6), np.uint32)
    floats[:, 0] = 0
    for row, draw in enumerate(draws):
        if draw:
            one, number = draw.request.params, len(draw.request.tokens)
            floats[row] = min(one.temperature, 1e30), one.top_p
            top_k = one.top_k * (one.top_k < known)
            ints[row] = one.seed, one.stream, number, top_k, draw.given + 1, one.top_logprobs
    drawn = {row: one.request for row, one in enumerate(draws) if one and one.given < 0}
    scores = _biased(_restricted(logits, drawn), drawn)
    ids, values = map(np.asarray, _sample(logits, scores, floats, ints, known))

    def token(row: int, top: int) -> Token:
        (chosen, best, *others), (own, tempered, entropy, *rest) = (
            ids[row].tolist(),
            values[row].tolist(),
        )
        alternatives = [*zip(others[:top], rest[:top], strict=True)]
        return Token(chosen, own, tempered, entropy, chosen == best, alternatives)

    return [one and token(row, one.request.params.top_logprobs) for row, one in enumerate(draws)]


def _restricted(logits: Scores, requests: dict[int, Request]) -> Scores:
    """With the repetition penalty, and without the tokens that a constraint rules out."""
    own = {n: r for n, r in requests.items() if r.constraint or r.params.repetition_penalty != 1}
    if not own:
        return logits
    rows, vocab = logits.shape
    seen, penalties = np.zeros((rows, vocab), bool), np.ones(rows, np.float32)
    allowed = np.full((rows, -(-vocab // 8)), 255, np.uint8)
    for row, request in own.items():
        if (penalty := request.params.repetition_penalty) != 1:
            seen[row, request.prompt + [token.id for token in request.tokens]] = True
            penalties[row] = np.clip(penalty, 1e-30, 1e30)
        if request.constraint:
            bits = request.constraint.allowed().reshape(-1).view(np.uint8)[: allowed.shape[1]]
            allowed[row] = np.pad(bits, (0, allowed.shape[1] - len(bits)))
    return _restrict(logits, np.packbits(seen, axis=1, bitorder="little"), penalties, allowed)


@jax.jit
def _restrict(logits: Scores, seen: Bits, penalties: Float[Array, "rows"], allowed: Bits) -> Scores:
    def local(logits: Scores, seen: Bits, penalties: Array, allowed: Bits) -> Scores:
        unpack = partial(jnp.unpackbits, axis=1, count=logits.shape[1], bitorder="little")
        lowered = jnp.where(logits < 0, logits * penalties[:, None], logits / penalties[:, None])
        return jnp.where(unpack(allowed), jnp.where(unpack(seen), lowered, logits), -jnp.inf)

    return on_each_device(
        local, layout_of(logits), logits, *map(by_rows, (seen, penalties, allowed))
    )


def _biased(scores: Scores, requests: dict[int, Request]) -> Scores:
    bias = None
    for row, request in requests.items():
        one = request.params
        if one.logit_bias or one.presence_penalty or one.frequency_penalty:
            bias = np.zeros(scores.shape, np.float32) if bias is None else bias
            drawn = np.array([token.id for token in request.tokens], int)
            ids, counts = np.unique(drawn, return_counts=True)
            bias[row, ids] -= one.presence_penalty + one.frequency_penalty * counts
            bias[row, [*one.logit_bias]] += [*one.logit_bias.values()]
    return scores if bias is None else _add(scores, bias)


@jax.jit
def _add(scores: Scores, bias: Scores) -> Scores:
    return scores + by_rows(bias)


@partial(jax.jit, static_argnames="known")
def _sample(logits: Scores, scores: Scores, floats: Array, ints: Array, known: int) -> Array:
    """For each row, three kinds of id: the chosen, the likeliest and the runners-up. And values:
    the first's log-probability, the same at its temperature, the entropy, and the runners-up's."""

    def local(logits: Scores, scores: Scores, floats: Array, ints: Array) -> tuple[Array, Array]:
        temperature, top_p, top_k = floats[:, 0], floats[:, 1], ints[:, 3]
        given, scores = jnp.int32(ints[:, 4]) - 1, scores[:, :known]
        is_random = (temperature > 0) & (given < 0)
        temperature = jnp.where(temperature > 0, jnp.maximum(temperature, 1e-30), 1)

        def at_random() -> Array:
            kept = keep_best(scores, temperature, top_k, top_p)
            return jnp.minimum(jax.vmap(_categorical)(*kept, ints[:, :2], ints[:, 2]), known - 1)

        sums, best = summarize(logits, temperature), best_of(scores)
        drawn = jnp.where(is_random, jax.lax.cond(is_random.any(), at_random, lambda: best), best)
        chosen = jnp.where(given < 0, drawn, given)

        own = logits[jnp.arange(len(logits)), chosen] - sums.top
        log_total, log_tempered = jnp.log(sums.total), jnp.log(sums.tempered_total)
        count = min(MAX_TOP_LOGPROBS, logits.shape[1])
        none = jnp.zeros((len(logits), count)), jnp.zeros((len(logits), count), jnp.int32)
        top, top_ids = jax.lax.cond(
            ints[:, 5].any(), lambda: tuple(jax.lax.top_k(logits, count)), lambda: none
        )
        values = [own - log_total, own / temperature - log_tempered, log_tempered - sums.mean]
        others = top - sums.top[:, None] - log_total[:, None]
        return jnp.column_stack([chosen, sums.best, top_ids]), jnp.column_stack([*values, others])

    rows = PartitionSpec(layout_of(logits)[0])
    found = on_each_device(local, rows, logits, scores, by_rows(floats), by_rows(ints))
    return jax.tree.map(lambda x: shard(x, None, None), found)


def _categorical(groups: Array, totals: Array, seeds: Array, number: Array) -> Int[Array, ""]:
    """A group of tokens, and then one of it, which needs few random numbers. Both are drawn by
    Gumbel noise, since rounding moves a draw from cumulative sums far more often."""
    key = jax.random.fold_in(jax.random.wrap_key_data(seeds, impl="threefry2x32"), number)
    outer, inner = jnp.split(jax.random.gumbel(key, (len(groups) + GROUP,)), [len(groups)])
    group = argmax(jnp.log(totals) + outer)
    return group * GROUP + argmax(groups[group] + inner)


def by_rows(x: Array) -> Array:
    return shard(x, "batch", *[None] * (x.ndim - 1))
