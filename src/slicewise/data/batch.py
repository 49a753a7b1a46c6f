"""What the model trains on."""

from typing import Generic, NamedTuple, TypeVar

Array = TypeVar("Array")


class Batch(NamedTuple, Generic[Array]):
    """Five arrays of [batch, seq]. Nothing is inferred from a token's value."""

    tokens: Array
    targets: Array
    segments: Array  # equal within a document, from 1 in each row; 0 on padding
    positions: Array  # from 0 in each segment
    counted: Array  # whether the target enters the loss
