"""Batches as a pure function of the data, the seed and the examples' indices."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slicewise.data.batch import Batch
from slicewise.data.examples import Examples
from slicewise.data.order import Mixture, key_of, shuffled
from slicewise.data.packing import Span, Window, pack


@dataclass(frozen=True)
class TrainSet:
    spans: Sequence[Span | Examples]
    mixture: Mixture
    seq_len: int
    seed: int

    def batch(self, examples: Iterable[int]) -> Batch[np.ndarray]:
        return pack([self._window(example) for example in examples], self.seq_len)

    def epochs(self, examples: int) -> list[float]:
        """How often each source is gone through in so many examples."""
        pairs = zip(self.spans, self.mixture.shares, strict=True)
        return [examples * share / span.rows(self.seq_len) for span, share in pairs]

    def _window(self, example: int) -> Window:
        source, index = self.mixture.pick(example)
        span = self.spans[source]
        epoch, index = divmod(index, span.rows(self.seq_len))
        key = key_of(self.seed, source, epoch)
        # Later epochs cut their rows at other places, so no token is always short of context.
        offset = key % self.seq_len if epoch else 0
        return span.window(shuffled(index, span.rows(self.seq_len), key), self.seq_len, offset)


@dataclass(frozen=True)
class EvalSet:
    """Every token once, in order. The parts' losses are averaged by their shares."""

    spans: Sequence[Span | Examples]
    seq_len: int
    shares: Sequence[float] = (1.0,)
    text_bytes: int | None = None  # known where whole stores are evaluated

    @property
    def rows(self) -> int:
        return sum(span.rows(self.seq_len) for span in self.spans)

    def batch(self, examples: Iterable[int], part: int = 0) -> Batch[np.ndarray]:
        """Examples past the part's end are padding."""
        span, length = self.spans[part], self.seq_len
        windows = [
            span.window(row, length) if row < span.rows(length) else None for row in examples
        ]
        return pack(windows, length)
