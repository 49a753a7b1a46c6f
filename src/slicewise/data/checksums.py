"""A stored array with a CRC-32C for each block, so that what is read is checked, and no more."""

from collections.abc import Callable
from dataclasses import dataclass

import google_crc32c
import numpy as np

BLOCK = 2**13  # bytes


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def block_checksums(content: bytes) -> list[int]:
    return [google_crc32c.value(content[at : at + BLOCK]) for at in range(0, len(content), BLOCK)]


@dataclass(frozen=True)
class CheckedArray:
    read: Callable[[int, int], bytes]  # a range of the file's bytes
    dtype: str
    size: int  # in bytes
    checksums: np.ndarray
    on_damage: Callable[[], Exception]

    def __getitem__(self, part: slice) -> np.ndarray:
        width = np.dtype(self.dtype).itemsize
        start, stop, _ = part.indices(self.size // width)
        first, last = start * width // BLOCK, block_count(stop * width)
        content = self.read(first * BLOCK, min(last * BLOCK, self.size)) if last > first else b""
        if block_checksums(content) != self.checksums[first:last].tolist():
            raise self.on_damage()
        skipped = first * BLOCK // width
        return np.frombuffer(content, self.dtype)[start - skipped : stop - skipped]
