"""Supervised examples to rows: whole, several to a row, and decided in advance.

The result is part of the stored data order.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slicewise.data.packing import HELD_OUT_MOST, HELD_OUT_SHARE, Window
from slicewise.data.store import TokenStore

_BLOCK = 4096  # examples are packed among so many neighbours


@dataclass(frozen=True, eq=False)
class Examples:
    """Reads like a `Span`. `edges` has each example's start, and the last one's end."""

    store: TokenStore
    edges: np.ndarray
    seq_len: int

    @property
    def tokens(self) -> int:
        return int(self.edges[-1] - self.edges[0])

    @property
    def overlong(self) -> np.ndarray:
        """The lengths of the examples that don't fit in a row."""
        lengths = np.diff(self.edges)
        return lengths[lengths > self.seq_len + 1]

    def rows(self, seq_len: int) -> int:
        return len(self._packed[1]) - 1

    def window(self, row: int, seq_len: int, offset: int = 0) -> Window:
        pieces, firsts = self._packed
        own = pieces[firsts[row] : firsts[row + 1]].tolist()
        tokens = np.concatenate([self.store.read(start, stop)[0] for start, stop in own])
        opens = np.concatenate([np.arange(stop - start) == 0 for start, stop in own])
        return tokens, opens, np.concatenate([self.store.trained(*piece) for piece in own])

    def hold_out(self) -> tuple["Examples", "Examples"]:
        size = min(self.tokens // HELD_OUT_SHARE, HELD_OUT_MOST)
        cut = int(np.clip(self.edges.searchsorted(self.edges[-1] - size), 1, len(self.edges) - 2))
        return replace(self, edges=self.edges[: cut + 1]), replace(self, edges=self.edges[cut:])

    @cached_property
    def _packed(self) -> tuple[np.ndarray, np.ndarray]:
        """Every piece's start and stop, row by row, and where each row's pieces begin."""
        pieces, counts = [], [0]
        for first in range(0, len(self.edges) - 1, _BLOCK):
            rows = _best_fit(
                list(self._pieces(self.edges[first : first + _BLOCK + 1])), self.seq_len + 1
            )
            pieces.append(
                np.array([piece for row in rows for piece in row], np.int64).reshape(-1, 2)
            )
            counts += map(len, rows)
        return np.concatenate(pieces), np.cumsum(counts)

    def _pieces(self, edges: np.ndarray) -> Iterator[tuple[int, int]]:
        """A long example is cut from its end, so that its last answer keeps the most context."""
        for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
            for end in range(stop, start + 1, -self.seq_len):
                begin = max(end - self.seq_len - 1, start)
                if stop - start <= self.seq_len + 1 or self.store.trained(begin + 1, end).any():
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
