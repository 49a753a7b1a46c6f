"""Grouped matmuls for GPUs, in Pallas for the Triton compiler.

The grid is fixed by the shapes. Each program reads its own bounds from the device's memory, so the
host never learns the groups' sizes, and the work still follows the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, Int

from slicewise.ops.grouped import Matrices, Rows, Sizes, within
from slicewise.ops.quantize import Scaled, quantized
from slicewise.parallel.sharding import kernels

Ref = Any

_TILE = 128  # rows and columns of the result that a program writes
_DEPTH_BYTES = 128  # of the summed axis, at a time


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def triton_grouped_matmul(x: Rows, matrices: Matrices, sizes: Sizes, quantize: str) -> Rows:
    """On a CPU the kernel is interpreted, which is slow but lets it be tested."""
    return _by_rows(x, matrices, sizes, quantize, summed=0)


def _backward(quantize: str, saved: tuple[Rows, Matrices, Sizes], d_out: Rows) -> tuple[Any, ...]:
    x, matrices, sizes = saved
    dx = _by_rows(d_out, matrices, sizes, quantize, summed=1)
    return dx, _by_groups(x, d_out, sizes, quantize, matrices.dtype), None


triton_grouped_matmul.defvjp(lambda *given: (triton_grouped_matmul(*given), given[:3]), _backward)


def _by_rows(x: Rows, matrices: Matrices, sizes: Sizes, quantize: str, summed: int) -> Rows:
    """Each row by its group's matrix, over that axis of the matrix."""
    (rows, depth), columns, groups = x.shape, matrices.shape[2 - summed], len(sizes)
    a, b = Scaled(x, None), Scaled(matrices, None)
    if is_scaled := _in_8_bits(quantize, x, matrices):
        a = quantized(x, 1, quantize, gradient=summed == 1)
        b = jax.vmap(partial(quantized, summed=summed, mode=quantize))(matrices)
        a = a._replace(scales=jnp.broadcast_to(a.scales.reshape(-1), (rows,)))
        b = b._replace(scales=jnp.broadcast_to(b.scales.reshape(groups, -1), (groups, columns)))
    step, across = _DEPTH_BYTES // a.values.dtype.itemsize, pl.cdiv(columns, _TILE)

    def program(tiles_ref: Ref, a: Any, b: Any, out_ref: Ref) -> None:
        # Neighbouring programs share their rows, which then come from the cache.
        tile, column = pl.program_id(0) // across, pl.program_id(0) % across
        group, start, stop = (tiles_ref[n, tile] for n in range(3))
        own, written = _Range(start, _TILE, stop), _Range.tile(column, _TILE, columns)
        matrix = jnp.minimum(group, groups - 1)

        def operands(n: Array) -> tuple[Array, Array]:
            inner = _Range.tile(n, step, depth)
            axes = (written, inner) if summed else (inner, written)
            return _load(a.values, own, inner), _load(b.values, *axes, group=matrix)

        turns = ((group < groups) & (start < stop)).astype(jnp.int32) * pl.cdiv(depth, step)
        out = _sum_of_products(operands, turns, (1, summed), a.values.dtype)
        if is_scaled:
            out *= _load(a.scales, own)[:, None] * _load(b.scales, written, group=matrix)[None]
        _store(out_ref, out, own, written)

    tiles = _tiles(sizes, rows)
    out = jax.ShapeDtypeStruct((rows, columns), x.dtype)
    return _call(program, "grouped_rows", out, (tiles.shape[1] * across,))(tiles, a, b)


def _in_8_bits(quantize: str, *operands: Array) -> bool:
    """Pallas widens its signed offsets only past 2^32 bytes, which is too late for single bytes."""
    return quantize != "none" and all(x.size < 2**31 for x in operands)


def _tiles(sizes: Sizes, rows: int) -> Int[Array, "3 tiles"]:
    """Each tile's group, its first row, and its group's end. The rows past the last group are one
    more group, which gets zeros. The tiles that are left over are empty."""
    stops = jnp.append(jnp.cumsum(sizes), rows)
    starts = jnp.append(0, stops[:-1])
    counts = pl.cdiv(stops - starts, _TILE)
    ends, tile = jnp.cumsum(counts), jnp.arange(pl.cdiv(rows, _TILE) + len(sizes))
    group = (ends[:-1] <= tile[:, None]).sum(1)
    start = starts[group] + (tile - (ends - counts)[group]) * _TILE
    return jnp.stack([group, jnp.minimum(start, rows), stops[group]]).astype(jnp.int32)


def _by_groups(x: Rows, d_out: Rows, sizes: Sizes, quantize: str, dtype: Any) -> Matrices:
    """The matrices' gradient: for each group, a sum over its own rows."""
    inputs, outputs = x.shape[1], d_out.shape[1]
    a, b = Scaled(x, None), Scaled(d_out, None)
    if is_scaled := _in_8_bits(quantize, x, d_out):
        # Rows past the last group must not set a scale.
        a = quantized(within(x, sizes.sum()), 0, quantize)
        b = quantized(within(d_out, sizes.sum()), 0, quantize, gradient=True)
        a, b = (
            y._replace(scales=jnp.broadcast_to(y.scales[0], y.values.shape[1:])) for y in (a, b)
        )
    step = _DEPTH_BYTES // a.values.dtype.itemsize

    def program(edges_ref: Ref, a: Any, b: Any, out_ref: Ref) -> None:
        columns = _Range.tile(pl.program_id(0), _TILE, outputs)
        rows, group = _Range.tile(pl.program_id(1), _TILE, inputs), pl.program_id(2)
        start, stop = edges_ref[group], edges_ref[group + 1]

        def operands(n: Array) -> tuple[Array, Array]:
            own = _Range(start + n * step, step, stop)
            return _load(a.values, own, rows), _load(b.values, own, columns)

        out = _sum_of_products(operands, pl.cdiv(stop - start, step), (0, 0), a.values.dtype)
        if is_scaled:
            out *= _load(a.scales, rows)[:, None] * _load(b.scales, columns)[None]
        _store(out_ref, out, rows, columns, group=group)

    out = jax.ShapeDtypeStruct((len(sizes), inputs, outputs), dtype)
    grid = (pl.cdiv(outputs, _TILE), pl.cdiv(inputs, _TILE), len(sizes))
    return _call(program, "grouped_matrices", out, grid)(jnp.append(0, jnp.cumsum(sizes)), a, b)


def _sum_of_products(
    operands: Callable[[Array], tuple[Array, Array]],
    turns: Array,
    over: tuple[int, int],
    dtype: Any,
) -> Array:
    wide = jnp.int32 if dtype == jnp.int8 else jnp.float32

    def add(n: Array, total: Array) -> Array:
        a, b = operands(n)
        if a.dtype != b.dtype:  # Pallas won't mix fp8's two kinds, and bf16 holds both exactly
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        dimensions = (((over[0],), (over[1],)), ((), ()))
        return total + jax.lax.dot_general(a, b, dimensions, preferred_element_type=wide)

    return jax.lax.fori_loop(0, turns, add, jnp.zeros((_TILE, _TILE), wide)).astype(jnp.float32)


class _Range:
    """`size` indices from `start`, of which those below `stop` exist. With None, all do."""

    def __init__(self, start: Array, size: int, stop: Array | int | None) -> None:
        self.slice = pl.ds(start, size)
        self.exists = None if stop is None else start + jnp.arange(size) < stop

    @classmethod
    def tile(cls, index: Array, size: int, length: int) -> "_Range":
        return cls(pl.multiple_of(index * size, size), size, length if length % size else None)


def _view(ref: Ref, ranges: tuple[_Range, ...], group: Array | None) -> tuple[Ref, Array | None]:
    slices = tuple(one.slice for one in ranges)
    view, mask = ref.at[slices if group is None else (group, *slices)], None
    for axis, one in enumerate(ranges):
        if one.exists is not None:
            own = jax.lax.broadcast_in_dim(one.exists, view.shape, (axis,))
            mask = own if mask is None else mask & own
    return view, mask


def _load(ref: Ref, *ranges: _Range, group: Array | None = None) -> Array:
    view, mask = _view(ref, ranges, group)
    zeros = None if mask is None else jnp.zeros(view.shape, view.dtype)
    return plgpu.load(view, mask=mask, other=zeros)


def _store(ref: Ref, x: Array, *ranges: _Range, group: Array | None = None) -> None:
    view, mask = _view(ref, ranges, group)
    plgpu.store(view, x.astype(ref.dtype), mask=mask)


def _call(program: Any, name: str, out: Any, grid: tuple[int, ...]) -> Callable[..., Array]:
    options, interpret = (
        plgpu.CompilerParams(num_warps=8, num_stages=3),
        kernels().interprets_pallas,
    )
    return pl.pallas_call(
        program, out, grid=grid, compiler_params=options, interpret=interpret, name=name
    )
