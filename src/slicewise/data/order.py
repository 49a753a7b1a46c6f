"""Which row an example is: stateless shuffling and mixing.

A checkpoint stores only a count of examples, so this order is part of the stored format. It uses
no library's random numbers, which may change between versions.
"""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm
from typing import Any

_WORD = 2**64 - 1


def splitmix64(x: Any) -> Any:
    """SplitMix64's output function (Steele et al., 2014), for an int or an array of uint64."""
    x = (x + 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _WORD
    return x ^ (x >> 31)


def hash_key(*numbers: int) -> int:
    key = 0
    for number in numbers:
        key = splitmix64(key ^ number)
    return key


def shuffled(index: int, count: int, key: int) -> int:
    """The `index`-th element of a permutation of range(count), with no table.

    A Feistel network permutes the next power of four. Applying it until the result is in range
    keeps it a permutation (cycle walking: Black and Rogaway, 2002).
    """
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            left, right = right, left ^ (splitmix64(key ^ (turn << 56) ^ right) & mask)
        index = left << bits | right
        if index < count:
            return index


class Mixture:
    """Deals examples to sources at their exact rates, however small, and evenly spaced."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = lcm(*(weight.denominator for weight in exact))
        self._weights = [int(weight * scale) for weight in exact]
        self.shares = [float(weight / sum(exact)) for weight in exact]

    def pick(self, example: int) -> tuple[int, int]:
        """The example's source, and how many examples that source has given before it."""
        total = sum(self._weights)
        for source, weight in enumerate(self._weights[:-1]):
            # A source takes an example whenever its rounded share goes up, and passes on the rest.
            before = (2 * example * weight + total) // (2 * total)
            if (2 * (example + 1) * weight + total) // (2 * total) > before:
                return source, before
            example, total = example - before, total - weight
        return len(self._weights) - 1, example
