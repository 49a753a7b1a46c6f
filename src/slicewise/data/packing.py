"""Documents to rows: end to end, cut every `seq_len` tokens, with nothing dropped."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from slicewise.data.batch import Batch
from slicewise.data.held_out import Range, held_end, held_text
from slicewise.data.store import TokenStore
from slicewise.data.synthetic import Synthetic
from slicewise.spec.config import DATA_VERSION

# Tokens, whether each starts a document, and in supervised data whether each is trained on.
Window = tuple[np.ndarray, ...]

_HELD_OUT_SYNTHETIC = 2**11


@dataclass(frozen=True)
class Span:
    """Ranges of a store, joined in a ring, so that their rows can be cut from any offset."""

    store: TokenStore | Synthetic
    ranges: Sequence[Range]
    version: int = DATA_VERSION

    @property
    def tokens(self) -> int:
        return self._before[-1]

    def rows(self, seq_len: int) -> int:
        return -(-self.tokens // seq_len) - self._has_spare_token(seq_len)

    def window(self, row: int, seq_len: int, offset: int = 0) -> Window:
        """A row's tokens and one more, its last target. The last row is short."""
        offset = 0 if self._has_spare_token(seq_len) else offset
        left = min(seq_len, self.tokens - row * seq_len) + 1
        place, reads = (row * seq_len + offset) % self.tokens, []
        while left:
            index = bisect_right(self._before, place) - 1
            start = self.ranges[index][0] + place - self._before[index]
            count = min(left, self._before[index + 1] - place)
            tokens, opens = self.store.read(start, start + count)
            opens[0] |= place == self._before[index]
            reads.append((tokens, opens))
            place, left = (place + count) % self.tokens, left - count
        tokens, opens = map(np.concatenate, zip(*reads, strict=True))
        return tokens, opens

    def scored(self) -> Iterator[np.ndarray]:
        """The tokens of the text that a loss is measured on."""
        return (self.store.read(start, stop)[0] for start, stop in self.ranges)

    def hold_out(self) -> tuple["Span", "Span"]:
        """A whole store as the part to train on, and the part to evaluate."""
        store = self.store
        if isinstance(store, Synthetic):
            held = [(store.tokens - _HELD_OUT_SYNTHETIC, store.tokens)]
        else:
            held = held_end(store) if self.version == 1 else held_text(store)

        def inside(place: int) -> bool:
            return place < store.tokens and not store.read(place, place + 1)[1][0]

        # A cut inside a document has one token on both sides: one's target, and the other's input.
        starts = [0, *(stop - inside(stop) for _, stop in held)]
        stops = [*(start + inside(start) for start, _ in held), store.tokens]
        kept = [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
        return replace(self, ranges=kept), replace(self, ranges=held)

    @cached_property
    def _before(self) -> list[int]:
        return [0, *accumulate(stop - start for start, stop in self.ranges)]

    def _has_spare_token(self, seq_len: int) -> bool:
        """The very last token has no target, so alone it makes no row."""
        return self.version > 1 and self.tokens > 1 and self.tokens % seq_len == 1


def pack(windows: Sequence[Window | None], seq_len: int) -> Batch[np.ndarray]:
    """A row for each window. `None` gives a row of padding."""
    shape = (len(windows), seq_len + 1)
    tokens, opens, lengths = np.zeros(shape, np.int32), np.ones(shape, bool), np.zeros(shape[0])
    trained = np.ones(shape, bool)
    for row, window in enumerate(windows):
        for whole, part in zip((tokens, opens, trained), window or (), strict=False):
            whole[row, : len(part)], lengths[row] = part, len(part) - 1
    opens[:, 0] = True
    columns = np.arange(seq_len, dtype=np.int32)
    real = columns < lengths[:, None]
    return Batch(
        tokens=tokens[:, :-1] * real,
        targets=tokens[:, 1:] * real,
        segments=np.cumsum(opens[:, :-1], axis=1, dtype=np.int32) * real,
        positions=(columns - np.maximum.accumulate(columns * opens[:, :-1], axis=1)) * real,
        loss_mask=~opens[:, 1:] & trained[:, 1:] & real,
    )
