"""Documents to rows: end to end, cut every `seq_len` tokens, with nothing dropped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slicewise.data.batch import Batch
from slicewise.data.store import TokenStore
from slicewise.data.synthetic import Synthetic

# Tokens, whether each starts a document, and in supervised data whether each is trained on.
Window = tuple[np.ndarray, ...]

HELD_OUT_SHARE = 50  # one token in so many
HELD_OUT_MOST = 2**16
_HELD_OUT_SYNTHETIC = 2**11


@dataclass(frozen=True)
class Span:
    """A stretch of a store, read as a ring, so that its rows can be cut from any offset."""

    store: TokenStore | Synthetic
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def rows(self, seq_len: int) -> int:
        return -(-self.tokens // seq_len)

    def window(self, row: int, seq_len: int, offset: int = 0) -> Window:
        """A row's tokens and one more, its last target. The last row is short."""
        left = min(seq_len, self.tokens - row * seq_len) + 1
        place, reads = (row * seq_len + offset) % self.tokens, []
        while left:
            count = min(left, self.tokens - place)
            tokens, opens = self.store.read(self.start + place, self.start + place + count)
            opens[0] |= place == 0
            reads.append((tokens, opens))
            place, left = 0, left - count
        tokens, opens = map(np.concatenate, zip(*reads, strict=True))
        return tokens, opens

    def hold_out(self) -> tuple["Span", "Span"]:
        """Split off the end, at the start of a document if one is near. No seed enters this."""
        most = _HELD_OUT_SYNTHETIC if isinstance(self.store, Synthetic) else HELD_OUT_MOST
        size = min(max(self.tokens // HELD_OUT_SHARE, 2), most)
        cut, reach = self.stop - size, size // 2
        starts = np.flatnonzero(self.store.read(cut - reach, cut + reach)[1]) - reach
        if len(starts):
            cut += int(min(starts, key=abs))
            return replace(self, stop=cut), replace(self, start=cut)
        # The token at the cut is the last target of one side and the first input of the other.
        return replace(self, stop=cut + 1), replace(self, start=cut)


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
        counted=~opens[:, 1:] & trained[:, 1:] & real,
    )
