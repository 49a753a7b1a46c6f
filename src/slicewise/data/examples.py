"""Supervised examples to rows: whole, several to a row, and decided in advance.

The result is part of the stored data order.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from slicewise.data.held_out import held_documents, held_last_examples
from slicewise.data.packing import Window
from slicewise.data.store import TokenStore
from slicewise.spec.config import DATA_VERSION

_BLOCK = 4096  # examples are packed among so many neighbours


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
        return tokens, opens, np.concatenate([self.store.trained(*piece) for piece in own])

    def scored(self) -> Iterator[np.ndarray]:
        for start, stop in self.ranges.tolist():
            yield self.store.read(start, stop)[0][self.store.trained(start, stop)]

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
            trained = self.store.trained(start, start + seq_len + 2)
            answer_ends = np.flatnonzero(trained[:-1] & ~trained[1:]) + 1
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
                if stop - start <= seq_len + 1 or self.store.trained(begin + 1, end).any():
                    yield begin, end


def _best_fit(pieces: list[tuple[int, int]], size: int) -> list[list[tuple[int, int]]]:
    """From the longest piece down, each goes in the fullest row that has room for it."""
    rows: list[list[tuple[int, int]]] = []
    rooms: list[tuple[int, int]] = []  # what is left, and of which row; sorted
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        place = bisect_left(rooms, (stop - start, 0))
        room, row = rooms.pop(place) if place < len(rooms) else (size, len(rows))
        rows += [[]] * (row == len(rows))
        rows[row].append((start, stop))
        insort(rooms, (room - (stop - start), row))
    return rows
