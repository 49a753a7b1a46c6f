"""Which blocks of queries and of keys meet in attention. The kernels skip all other pairs."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from slicewise.ops.attention import Scoring, Segments, query_segments


def within_reach(rows: int, columns: int, keys: int, scoring: Scoring) -> Bool[np.ndarray, "i j"]:
    """By the causal mask and the window. A row of `keys` keys has `columns` blocks of them, and
    `rows` blocks of queries."""
    i, j = np.arange(rows)[:, None] * (keys // rows), np.arange(columns) * (keys // columns)
    farthest = i + keys // rows - 1 - j
    nearest = i + scoring.stride - 1 - (j + keys // columns - 1)
    return (farthest >= 0) & (nearest < (scoring.window or np.inf))


def share_a_document(
    rows: int, columns: int, segments: Segments, scoring: Scoring
) -> Bool[Array, "batch i j"]:
    """Whether their ranges of segments overlap. That leaves out no pair for any numbering, and has
    none to spare for documents that are numbered in order."""
    segments = jnp.where(segments == 0, jnp.iinfo(segments.dtype).max, segments)  # padding is last
    queries = query_segments(segments, scoring).reshape(len(segments), rows, 1, -1)
    keys = segments.reshape(len(segments), 1, columns, -1)
    return (queries.min(-1) <= keys.max(-1)) & (keys.min(-1) <= queries.max(-1))
