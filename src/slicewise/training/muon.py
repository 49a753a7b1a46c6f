"""Muon's direction on a mesh: each matrix goes whole to one device, which orthogonalizes it."""

import math
from collections import defaultdict
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec, reshard

from slicewise.model.layer import Weights
from slicewise.ops.matmul import local_dot
from slicewise.parallel.exchange import Axes, size_of
from slicewise.parallel.sharding import degrees, kernels, layout_of, names, per_device, precision
from slicewise.spec.newton_schulz import groups

_EPS = 1e-8
_LEAST_TOP = 1e-3  # only a gradient of zeros has less: at norm 1, the bound is above 1 / √rows
_BATCH = 2**24  # elements: small matrices that need no exchange are multiplied together


class _Side(NamedTuple):
    """A matrix's rows, or its columns."""

    size: int
    axes: Axes


class _Pool(NamedTuple):
    """What matrices have in common that are dealt out together. Tall ones count as transposed."""

    rows: _Side
    columns: _Side
    copies: Axes  # within a slice, along which devices hold the same shards


class _Method(NamedTuple):
    polar_steps: int
    dtype: str  # of the products' operands


def scale_by_muon(beta: float, polar_steps: int) -> optax.GradientTransformationExtraArgs:
    """`optax.contrib.scale_by_muon`, with the same state, for sharded stacks of matrices."""

    def update(
        gradients: Any, state: Any, params: Any = None, *, dtype: str = "float32", **_: Any
    ) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradients, state.mu, beta, 1)
        count = optax.safe_increment(state.count)
        nesterov = optax.tree.update_moment(
            optax.tree.bias_correction(gradients, beta, count),
            optax.tree.bias_correction(mu, beta, optax.safe_increment(count)),
            beta,
            1,
        )
        # `optax.partition` leaves placeholders for the other optimizer's weights.
        stacks = {path: x for path, x in nesterov.items() if isinstance(x, Array)}
        if dtype == "bfloat16" and not kernels().native_bfloat16:
            dtype = "float32"
        floats = "float32" if dtype == "int16" else dtype
        with precision(floats):
            found = _orthogonalized(optax.tree.cast(stacks, floats), _Method(polar_steps, dtype))
        return nesterov | optax.tree.cast(found, "float32"), state._replace(count=count, mu=mu)

    return optax.GradientTransformationExtraArgs(optax.contrib.scale_by_muon().init, update)


def _orthogonalized(stacks: Weights, method: _Method) -> Weights:
    """Stacks are pooled, since one alone may have fewer matrices than there are devices."""
    mesh = [axis for axis, size in degrees().items() if size > 1 and not axis.startswith("dcn_")]
    pools: dict[_Pool, Weights] = defaultdict(dict)
    transposed = set()
    for path, x in stacks.items():
        split = [names(entry) for entry in layout_of(x)]
        rows, columns = map(_Side, x.shape[-2:], split[-2:])
        if rows > columns:
            rows, columns, x = columns, rows, x.mT
            transposed.add(path)
        copies = tuple(axis for axis in mesh if not any(axis in axes for axes in split))
        pools[_Pool(rows, columns, copies)][path] = x

    found: Weights = {}
    for pool, members in pools.items():
        replica = jnp.arange(size_of(pool.copies))
        if pool.copies:
            replica = reshard(replica, PartitionSpec(pool.copies))
        layouts = [layout_of(x) for x in members.values()]
        run = per_device(partial(_share_out, pool, method), layouts, every_axis=True)
        found |= zip(members, run(replica, *members.values()), strict=True)
    return {path: x.mT if path in transposed else x for path, x in found.items()}


def _share_out(pool: _Pool, method: _Method, replica: Array, *stacks: Array) -> list[Array]:
    """On one device, from its shards of a pool's stacks to the same shards of the results."""
    flat = [x.reshape(-1, *x.shape[-2:]) for x in stacks]
    shards = jnp.concatenate(flat)  # [matrices, rows / R, columns / C]
    owners, copies = size_of(pool.rows.axes + pool.columns.axes), size_of(pool.copies)
    if (sharing := _replicas_sharing(len(shards), owners, copies)) > 1:
        own = _padded(shards, sharing).reshape(sharing, -1, *shards.shape[1:])[replica[0] % sharing]
        teams = np.arange(copies).reshape(-1, sharing).tolist()
        own = _in_rounds(pool, method, own)  # [matrices / sharing, rows / R, columns / C]
        shards = lax.all_gather(own, pool.copies, axis_index_groups=teams, tiled=True)
    else:
        shards = _in_rounds(pool, method, shards)
    parts = jnp.split(shards, np.cumsum([len(x) for x in flat]))  # the last is padding
    return [part.reshape(x.shape) for part, x in zip(parts, stacks, strict=False)]


def _replicas_sharing(matrices: int, owners: int, copies: int) -> int:
    """The fewest that take the fewest rounds, while padding adds at most 1/8 to their gather."""
    counts = [n for n in range(1, copies + 1) if copies % n == 0 and -matrices % n <= matrices / 8]
    return min(counts, key=lambda n: math.ceil(matrices / (n * owners)))


def _in_rounds(pool: _Pool, method: _Method, shards: Array) -> Array:
    """In a round, each of the R x C devices that split the matrices owns one. So a device holds one
    whole matrix at a time, and the last round's padding costs it no more than that."""
    axes, (count, height, width) = pool.rows.axes + pool.columns.axes, shards.shape
    grid = size_of(pool.rows.axes), size_of(pool.columns.axes)
    orthogonalize = partial(_newton_schulz, method)
    if not axes and method.dtype == "int16":  # whose kernels take one matrix at a time
        return lax.map(orthogonalize, shards)
    if not axes:
        most = max(_BATCH // (height * width), 1)
        at_once = max(n for n in range(1, count + 1) if count % n == 0 and n <= most)
        return lax.map(orthogonalize, shards, batch_size=at_once)

    def one_round(shards: Array) -> Array:  # this device's shard of R x C matrices
        pieces = lax.all_to_all(shards, axes, 0, 0, tiled=True)  # all R x C shards of one matrix
        matrix = pieces.reshape(*grid, height, width).swapaxes(1, 2)
        matrix = orthogonalize(matrix.reshape(pool.rows.size, pool.columns.size))
        pieces = matrix.reshape(grid[0], height, grid[1], width).swapaxes(1, 2)
        return lax.all_to_all(pieces.reshape(shards.shape), axes, 0, 0, tiled=True)

    rounds = _padded(shards, size_of(axes)).reshape(-1, size_of(axes), height, width)
    return lax.map(one_round, rounds).reshape(-1, height, width)[:count]


def _padded(shards: Array, multiple: int) -> Array:
    return jnp.pad(shards, [(0, -len(shards) % multiple), (0, 0), (0, 0)])


def _newton_schulz(method: _Method, matrix: Array) -> Array:
    """Brings a wide matrix's singular values near 1. Rows and columns of zeros stay so, and change
    nothing else. An iteration is X <- p(X Xᵀ) X. All factors p(X Xᵀ) commute, so a group of them
    can be multiplied up from the small Gram matrix, and applied to X at once."""
    dot = partial(_product, dtype=method.dtype)
    x = matrix / (jnp.linalg.norm(matrix.astype(jnp.float32)) + _EPS)
    identity, rescale = jnp.eye(len(x)), method.polar_steps > 0
    for group in groups(method.polar_steps, len(x), x.shape[1], method.dtype):
        gram, factors = dot(x, x), list[Array]()
        for a, b, c in group:
            if factors:
                gram = dot(dot(factors[-1], gram), factors[-1])
            square, top = dot(gram, gram), jnp.float32(1)
            if rescale:  # by a much closer bound on the largest singular value, which saves a step
                top, rescale = jnp.maximum(jnp.linalg.norm(square) ** 0.25, _LEAST_TOP), False
            factors.append(a / top * identity + b / top**3 * gram + c / top**5 * square)
        x = dot(reduce(dot, factors), x.T)
    return x.astype(matrix.dtype)


def _product(a: Array, b: Array, dtype: str) -> Array:
    """a bᵀ, with operands in `dtype` and sums in float32."""
    if dtype == "int16":
        return local_dot((1, 1), dtype, a, b)
    return jnp.matmul(a.astype(dtype), b.astype(dtype).T, preferred_element_type=jnp.float32)
