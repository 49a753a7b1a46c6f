"""Looking rows up in a sharded table."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from slicewise.ops.matmul import gathered
from slicewise.ops.matvec import cast
from slicewise.parallel.sharding import kernels, layout


@jax.named_scope("embedding")
def _rows(table: Array, ids: Array, dtype: str) -> Array:
    out = layout(("batch", None, "features"), (*ids.shape, table.shape[1]))
    # Casting the whole table first pays only where it is then sent between chips.
    whole = gathered(table, dtype if kernels().native_bfloat16 else table.dtype)
    return cast(whole.at[ids].get(out_sharding=out), dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def look_up(
    table: Float[Array, "rows width"], ids: Int[Array, "batch seq"], dtype: str
) -> Float[Array, "batch seq width"]:
    return _rows(table, ids, dtype)


def _backward(dtype: str, saved: tuple[Array, Array], d_rows: Array) -> tuple[Array, None]:
    """Always in float32: a common token's row sums thousands of terms, and bf16 stalls at 256."""
    table, ids = saved
    _, transposed = jax.vjp(lambda table: _rows(table, ids, "float32"), table)
    return transposed(d_rows.astype("float32"))[0], None


look_up.defvjp(lambda table, ids, dtype: (_rows(table, ids, dtype), (table, ids)), _backward)
