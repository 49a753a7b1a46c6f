"""Context parallelism: of n devices, device i takes every n-th token, from the i-th on.

So each has the same share of the causal triangle (Striped Attention, arXiv 2311.09431). A stripe
is a row like any other, and only attention and the router know that rows belong together.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, Shaped

from slicewise.parallel.sharding import degrees, layout_of, names, per_device, shard, summable


def stripe_count() -> int:
    return degrees().get("context", 1)


def striped(x: Shaped[Array, "examples seq"]) -> Shaped[Array, "batch stripe"]:
    if (count := stripe_count()) > 1:

        def own(rows: Array) -> Array:
            return rows.reshape(len(rows), -1, count)[:, :, jax.lax.axis_index("context")]

        x = per_device(own, PartitionSpec((*names(layout_of(x)[0]), "context")))(x)
    return shard(x, "batch", None)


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
