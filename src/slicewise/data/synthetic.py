"""Random tokens, for measuring speed without data."""

import numpy as np

from slicewise.data.order import scramble


class Synthetic:
    """Reads like a store of one document, longer than any run, uniform over the vocabulary."""

    tokens = 2**50

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.fingerprint = vocab_size, f"synthetic-{vocab_size}"

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = scramble(np.arange(start, stop, dtype=np.uint64)) % self.vocab_size
        return tokens.astype(np.int32), np.zeros(stop - start, bool)
