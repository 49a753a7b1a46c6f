"""A store's tokens as rows. The result is part of the stored data order.

Documents lie end to end, and are cut every `seq_len` tokens, with nothing dropped. Supervised
examples stay whole, several to a row, in a packing that is decided in advance.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from slicewise.data.batch import Batch
from slicewise.data.held_out import Range, held_documents, held_end, held_last_examples, held_text
from slicewise.data.store import Synthetic, TokenStore
from slicewise.spec.config import DATA_VERSION

# Tokens, whether each starts a document, and in supervised data whether each is trained on.
Window = tuple[np.ndarray, ...]

_HELD_OUT_SYNTHETIC = 2**11

_BLOCK = 4096  # examples, which are packed among themselves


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
        rows = -(-self.tokens // seq_len)
        return rows - 1 if self._has_spare_token(seq_len) else rows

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
        starts = [0, *(stop - 1 if inside(stop) else stop for _, stop in held)]
        stops = [*(start + 1 if inside(start) else start for start, _ in held), store.tokens]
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
    loss_mask = np.ones(shape, bool)
    for row, window in enumerate(windows):
        for whole, part in zip((tokens, opens, loss_mask), window or (), strict=False):
            whole[row, : len(part)], lengths[row] = part, len(part) - 1
    opens[:, 0] = True
    columns = np.arange(seq_len, dtype=np.int32)
    real = columns < lengths[:, None]
    return Batch(
        tokens=tokens[:, :-1] * real,
        targets=tokens[:, 1:] * real,
        segments=np.cumsum(opens[:, :-1], axis=1, dtype=np.int32) * real,
        positions=(columns - np.maximum.accumulate(columns * opens[:, :-1], axis=1)) * real,
        loss_mask=~opens[:, 1:] & loss_mask[:, 1:] & real,
    )


@dataclass(frozen=True, eq=False)
class Examples:
    """Reads like a `Span`. `ranges` is [examples, 2], with each one's start and stop."""

    store: TokenStore
    ranges: np.ndarray
    version: int = DATA_VERSION
    _packings: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @property
    def tokens(self) -> int:
        return int(np.diff(self.ranges).sum())

    @property
    def lengths(self) -> np.ndarray:
        """The `seq_len` that each needs. Its last token is only a target."""
        return np.diff(self.ranges)[:, 0] - 1

    def rows(self, seq_len: int) -> int:
        return len(self._packed(seq_len)[1]) - 1

    def window(self, row: int, seq_len: int, offset: int = 0) -> Window:
        pieces, firsts = self._packed(seq_len)
        own = pieces[firsts[row] : firsts[row + 1]].tolist()
        tokens = np.concatenate([self.store.read(start, stop)[0] for start, stop in own])
        opens = np.concatenate([np.arange(stop - start) == 0 for start, stop in own])
        return tokens, opens, np.concatenate([self.store.loss_mask(*piece) for piece in own])

    def scored(self) -> Iterator[np.ndarray]:
        for start, stop in self.ranges.tolist():
            yield self.store.read(start, stop)[0][self.store.loss_mask(start, stop)]

    def hold_out(self) -> tuple["Examples", "Examples"]:
        store, held = self.store, np.zeros(len(self.ranges), bool)
        chosen = held_last_examples(store.edges()) if self.version == 1 else held_documents(store)
        for first, stop in chosen:
            held[first:stop] = True
        return replace(self, ranges=self.ranges[~held]), replace(self, ranges=self.ranges[held])

    def trimmed(self, seq_len: int) -> "Examples":
        """A long example ends with its last whole answer that fits. With none, it is left out."""
        ranges = self.ranges.copy()
        for index in np.flatnonzero(self.lengths > seq_len):
            start = ranges[index, 0]
            loss_mask = self.store.loss_mask(start, start + seq_len + 2)
            answer_ends = np.flatnonzero(loss_mask[:-1] & ~loss_mask[1:]) + 1
            ranges[index, 1] = start + answer_ends.max(initial=0)
        return replace(self, ranges=ranges[ranges[:, 1] > ranges[:, 0]])

    def _packed(self, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """Every piece's start and stop, row by row, and where each row's pieces begin."""
        if seq_len not in self._packings:
            pieces, counts = [np.empty((0, 2), np.int64)], [0]
            for first in range(0, len(self.ranges), _BLOCK):
                block = self.ranges[first : first + _BLOCK].tolist()
                rows = _best_fit(list(self._pieces(block, seq_len)), seq_len + 1)
                flat = [piece for row in rows for piece in row]
                pieces.append(np.array(flat, np.int64).reshape(-1, 2))
                counts += map(len, rows)
            self._packings[seq_len] = np.concatenate(pieces), np.cumsum(counts)
        return self._packings[seq_len]

    def _pieces(self, ranges: list[list[int]], seq_len: int) -> Iterator[tuple[int, int]]:
        """Each example. Only `data.version` 1 has any past `seq_len`, and cuts it from its end."""
        for start, stop in ranges:
            for end in range(stop, start + 1, -seq_len):
                begin = max(end - seq_len - 1, start)
                if stop - start <= seq_len + 1 or self.store.loss_mask(begin + 1, end).any():
                    yield begin, end


def _best_fit(pieces: list[tuple[int, int]], size: int) -> list[list[tuple[int, int]]]:
    """From the longest piece down, each goes in the fullest row that has room for it."""
    rows: list[list[tuple[int, int]]] = []
    rooms: list[tuple[int, int]] = []  # what is left, and of which row; sorted
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        place = bisect_left(rooms, (stop - start, 0))
        if place < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row = size, len(rows)
            rows.append([])
        rows[row].append((start, stop))
        insort(rooms, (room - (stop - start), row))
    return rows
