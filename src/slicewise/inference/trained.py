"""A model, as `slicewise.load` returns it."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from slicewise.data.chat import as_messages, turn_end
from slicewise.data.chat_encoder import ChatEncoder
from slicewise.data.rendering import Message
from slicewise.data.sandbox import Template
from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.families.source import open_source, stop_tokens
from slicewise.inference.bandwidth import bytes_per_step, peak_bandwidth
from slicewise.inference.loading import load_weights
from slicewise.inference.sampling import Continuation, Sampler, SamplingParams
from slicewise.model.decoder import decoder, logits
from slicewise.model.layer import Rows, Weights
from slicewise.parallel.sharding import precision, shard
from slicewise.spec.config import ComputeConfig
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig

Prompt = str | list[int] | list[Message]


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A model on its devices. Get one from `slicewise.load`."""

    _weights: Weights
    _shape: ModelConfig
    _context: int
    _compute: ComputeConfig
    _tokenizer: Tokenizer | None
    _mesh: Mesh
    _end_tokens: Sequence[int] = ()
    _reports_mbu: bool = False  # which on a CPU takes a measurement of its memory
    _prefill_tokens: int = 0

    def logits(self, token_ids: ArrayLike) -> np.ndarray:
        """[batch, length] token ids to [batch, length, vocab] float32 scores."""
        ids, model = np.asarray(token_ids), self._shape
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"token_ids should be [batch, length] integers, not {ids.shape}")
        self._check_ids(ids)
        if model.positions == "learned" and ids.shape[1] > model.max_positions:
            raise InputError(f"the model has {model.max_positions} positions; give fewer tokens")
        with jax.set_mesh(self._mesh):
            return np.asarray(_logits(self._weights, ids.astype(np.int32), model, self._compute))

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        stream: Callable[[str], object] | None = None,
    ) -> Any:
        """Continue a text or a list of token ids, or answer a chat, which is a list of messages.

        Returns a dict, or for a list of prompts a list of them. Temperature 0 is greedy. `stream`
        is given the first prompt's text as it comes.
        """
        check_sampling(max_tokens, temperature, top_k, top_p, seed)
        if (tokenizer := self._tokenizer) is None:
            raise InputError("the model has no tokenizer; put a tokenizer.json in its folder")
        alone = isinstance(prompt, str) or any(isinstance(one, dict | int) for one in prompt)
        prompts: Any = [prompt] if alone else prompt
        stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        if not (rows := [self._start(tokenizer, one, stops, max_tokens) for one in prompts]):
            return []
        size = min(tokenizer.size, self._shape.vocab_size)
        params = SamplingParams(
            float(temperature), min(top_k or size, size), float(top_p), np.uint32(seed)
        )
        sampler = Sampler(
            self._weights, self._shape, self._compute, self._context, size, self._prefill_tokens
        )
        times = []
        with jax.set_mesh(self._mesh):
            for tokens in sampler.sample([row.prompt for row in rows], max_tokens, params):
                times.append(time.perf_counter())
                for row, token in zip(rows, tokens, strict=True):
                    row.add(token)
                if stream and (text := rows[0].fresh_text()):
                    stream(text)
                if all(row.stopped for row in rows):
                    break
        speed = self._speed(times, rows)
        results = [
            {"text": r.text, "token_ids": r.ids, "stopped": r.stopped, **speed} for r in rows
        ]
        return results[0] if alone else results

    def _start(
        self, tokenizer: Tokenizer, prompt: Prompt, stops: list[str], max_tokens: int
    ) -> Continuation:
        ends, what, remedy = {*tokenizer.end, *self._end_tokens}, "prompt", "shorten it"
        if isinstance(prompt, str):
            ids = _text_ids(tokenizer, prompt)
        elif prompt and all(isinstance(token, int) for token in prompt):
            ids = cast(list[int], prompt)
        else:
            ids = _chat_ids(tokenizer, as_messages(prompt))
            what, remedy = "chat, with its template,", "shorten it or start a new one"
            ends.update(self._turn_end)
            # A text can go on from its later half. An answer would lose its question.
            max_tokens = min(max_tokens, self._context - len(ids) + 1)
        if len(ids) > self._context:
            raise InputError(
                f"the {what} has {len(ids):,} tokens, and the model's context holds "
                f"{self._context:,}; {remedy}, or use a model with a longer context"
            )
        self._check_ids(np.array(ids))
        # A special token decodes to no text, so as a stop it is known by its id.
        single = [int(one[0]) for one in tokenizer.encode(stops) if len(one) == 1]
        ends.update(token for token in single if not tokenizer.decode([token]))
        return Continuation(tokenizer, ids, ends, stops, max_tokens)

    @cached_property
    def _turn_end(self) -> list[int]:
        return turn_end(self._tokenizer) if self._tokenizer else []

    def _check_ids(self, ids: np.ndarray) -> None:
        size = self._shape.vocab_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise InputError(f"token {outside[0]} is outside the model's vocabulary of {size}")

    def _speed(self, times: list[float], rows: list[Continuation]) -> dict[str, float | None]:
        """For each row. The median leaves out the prompt and compiling."""
        if len(times) < 4:
            return {"tokens_per_second": None, "mbu": None}
        speed = 1 / float(np.median(np.diff(times)))
        peak = peak_bandwidth(self._mesh) if self._reports_mbu else None
        lengths = [min(len(row.prompt) + len(times) // 2, self._context) for row in rows]
        with jax.set_mesh(self._mesh):
            read = bytes_per_step(self._weights, self._shape, lengths, self._compute.floats)
        return {"tokens_per_second": speed, "mbu": read * speed / peak if peak else None}


def _text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """With one start token, and never empty."""
    given, newline = tokenizer.encode([text.encode(errors="replace").decode(), "\n"])
    ids, start = [*map(int, given)], tokenizer.start
    if ids[: len(start)] != start:
        ids = start + ids
    return ids or [*map(int, newline)] or [0]


def _chat_ids(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    text = Template(tokenizer, date.today()).ask("prompt", messages)
    [(ids, _)] = ChatEncoder(tokenizer.portable).encode([text.encode(errors="replace").decode()])
    return ids.tolist()


def check_sampling(
    max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int
) -> None:
    limits = {
        f"max_tokens={max_tokens} should be 1 or more": max_tokens >= 1,
        f"temperature={temperature} should be 0 or more": 0 <= temperature < math.inf,
        f"top_k={top_k} should be 1 or more, or 0 for all": top_k >= 0,
        f"top_p={top_p} should be above 0 and at most 1": 0 < top_p <= 1,
        f"seed={seed} should be from 0 to 2**32 - 1": 0 <= seed < 2**32,
    }
    for message, holds in limits.items():
        if not holds:
            raise InputError(message)


def load_model(name: str | os.PathLike[str], dtype: str, devices: int | None = None) -> Model:
    source = open_source(name)
    tokenizer = load_tokenizer(source.tokenizer) if source.tokenizer else None
    weights, compute, mesh = load_weights(source, dtype, devices)
    ends = stop_tokens(source)
    return Model(weights, source.model, source.context, compute, tokenizer, mesh, ends, True)


@partial(jax.jit, static_argnames=("model", "compute"))
def _logits(
    weights: Weights, tokens: jax.Array, model: ModelConfig, compute: ComputeConfig
) -> jax.Array:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    tokens, positions = shard(tokens, "batch", None), shard(positions, "batch", None)
    with precision(compute.floats):
        rows = Rows(positions, jnp.ones_like(tokens), jnp.ones_like(tokens, bool))
        scores = logits(weights, decoder(weights, tokens, rows, model, compute)[0], model)
    return shard(scores, None, None, None) if jax.process_count() > 1 else scores
