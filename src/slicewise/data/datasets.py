"""Batches as a pure function of the data, the seed and the examples' indices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slicewise.data.batch import Batch
from slicewise.data.order import Mixture, hash_key, shuffled
from slicewise.data.packing import Examples, Span, Window, pack
from slicewise.data.prefetch import Result, prefetch
from slicewise.data.store import TokenStore
from slicewise.data.tokenizer import Tokenizer

_REQUESTS = 32


@dataclass(frozen=True)
class TrainSet:
    spans: Sequence[Span | Examples]
    mixture: Mixture
    seq_len: int
    seed: int

    @property
    def supervised(self) -> bool:
        """Whether it has prompts, which are not trained on."""
        return any(isinstance(span, Examples) for span in self.spans)

    def batch(self, examples: Iterable[int]) -> Batch[np.ndarray]:
        return pack(_each(self._window, examples, self.spans), self.seq_len)

    def epochs(self, examples: int) -> list[float]:
        """The passes over each source that this number of examples makes."""
        pairs = zip(self.spans, self.mixture.shares, strict=True)
        return [examples * share / span.rows(self.seq_len) for span, share in pairs]

    def _window(self, example: int) -> Window:
        source, index = self.mixture.pick(example)
        span = self.spans[source]
        epoch, index = divmod(index, span.rows(self.seq_len))
        key = hash_key(self.seed, source, epoch)
        # Later epochs cut their rows at other places, so no token is always short of context.
        offset = key % self.seq_len if epoch else 0
        return span.window(shuffled(index, span.rows(self.seq_len), key), self.seq_len, offset)


@dataclass(frozen=True)
class EvalSet:
    """Every token once, in order. The parts' losses are averaged by their shares."""

    spans: Sequence[Span | Examples]
    seq_len: int
    shares: Sequence[float] = (1.0,)
    names: Sequence[str] = ("",)
    tokenizer: Tokenizer | None = None  # to measure answers, and text that is held out

    @cached_property
    def text_bytes(self) -> list[int | None]:
        """Of each part, in UTF-8."""

        def measure(span: Span | Examples) -> int | None:
            if not isinstance(store := span.store, TokenStore):
                return None
            if isinstance(span, Span) and span.tokens == store.tokens:
                return store.manifest.text_bytes
            if (tokenizer := self.tokenizer) is None:
                return None
            return sum(len(tokenizer.decode(ids.tolist()).encode()) for ids in span.scored())

        return list(map(measure, self.spans))

    @property
    def rows(self) -> int:
        return sum(span.rows(self.seq_len) for span in self.spans)

    def batch(self, examples: Iterable[int], part: int = 0) -> Batch[np.ndarray]:
        """Examples past the part's end are padding."""
        span, length = self.spans[part], self.seq_len

        def window(row: int) -> Window | None:
            return span.window(row, length) if row < span.rows(length) else None

        return pack(_each(window, examples, [span]), length)


def _each(
    read: Callable[[int], Result], rows: Iterable[int], spans: Sequence[Span | Examples]
) -> list[Result]:
    """A row from a bucket is mostly a wait, so many are read at once."""
    if any(isinstance(span.store, TokenStore) and span.store.remote for span in spans):
        return list(prefetch(read, rows, _REQUESTS, _REQUESTS))
    return [read(row) for row in rows]
