"""Context parallelism: of n devices, device i takes every n-th token, from the i-th on.

So each has the same share of the causal triangle (Striped Attention, arXiv 2311.09431). A stripe
is a row like any other, and only attention and the router know that rows belong together.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, Shaped

from slicewise.parallel.sharding import (
    degrees,
    gather_over,
    layout_of,
    names,
    per_device,
    shard,
    summable,
)
from slicewise.spec.axes import RULES


def stripe_count() -> int:
    return degrees().get("context", 1)


def striped(x: Shaped[Array, "rows seq ..."]) -> Shaped[Array, "batch stripe ..."]:
    whole = [None] * (x.ndim - 1)
    if (count := stripe_count()) > 1:

        def own(rows: Array) -> Array:
            stripes = rows.reshape(len(rows), -1, count, *rows.shape[2:])
            return stripes[:, :, jax.lax.axis_index("context")]

        x = shard(x, "examples", *whole)
        x = per_device(own, PartitionSpec((*names(layout_of(x)[0]), "context")))(x)
    return shard(x, "batch", *whole)


def unstriped(x: Shaped[Array, "batch stripe ..."]) -> Shaped[Array, "rows seq ..."]:
    whole = [None] * (x.ndim - 1)
    if stripe_count() > 1:
        x = gather_over(x, RULES["layers"])
        rows = tuple(axis for axis in names(layout_of(x)[0]) if axis != "context") or None
        x = per_device(lambda own: own[:, :, None], PartitionSpec(rows, None, "context"))(x)
        x = gather_over(x, ["context"]).reshape(len(x), -1, *x.shape[3:])
    return shard(x, "examples", *whole)


def whole_keys(
    k: Array, v: Array, segments: Int[Array, "batch stripe"], count: int
) -> tuple[Array, Array, Array]:
    """On a device: all stripes' keys, values and segments, back in order.

    They are moved along so that every device's queries stand where the last one's do. One mask
    then serves all devices. What is moved in belongs to no segment.
    """
    stripe = jax.lax.axis_index("context")

    def whole(x: Array) -> Array:
        in_order = jax.lax.all_gather(summable(x), "context", axis=2).astype(x.dtype)
        in_order = in_order.reshape(len(x), -1, *x.shape[2:])
        ahead = jnp.pad(in_order, [(0, 0), (count - 1, 0)] + [(0, 0)] * (x.ndim - 2))
        return jax.lax.dynamic_slice_in_dim(ahead, stripe, in_order.shape[1], axis=1)

    return whole(k), whole(v), whole(segments + 1) - 1
