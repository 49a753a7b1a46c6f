"""Finding a chip that computes wrongly and says nothing, by checksums of what it holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from slicewise.health.timeline import Timeline
from slicewise.parallel.hosts import gather
from slicewise.parallel.sharding import names
from slicewise.spec.errors import Corrupted


def compare_replicas(state: Any, step: int, timeline: Timeline) -> None:
    """Raise on every host unless all copies of each shard are equal, bit for bit."""
    with timeline.timed("verify"):
        paths, _, outvoted = _survey(state)
        found = _flagged(paths, outvoted)
    if found:
        _raise(f"after step {step}, {found[0][1]} is not as in the other replicas", found)


def replayed(
    take_step: Callable[..., Any], step: int, timeline: Timeline, state: Any, *inputs: Any
) -> tuple[Any, Any]:
    """Take a step twice, first on a copy of the state, and raise unless the results are equal."""
    with timeline.timed("verify"):
        copy = jax.jit(_copy, out_shardings=jax.tree.map(lambda x: x.sharding, state))
        paths, first, _ = _survey(take_step(copy(state), *inputs)[0])
        first.block_until_ready()
    state, figures = take_step(state, *inputs)
    if found := _flagged(paths, first != _survey(state)[1]):
        _raise(f"step {step} gave {found[0][1]} another value when it was repeated", found)
    return state, figures


def _raise(what: str, found: list[tuple[int, str]]) -> None:
    hosts = [host for host, _ in found]
    listed = ", ".join(map(str, hosts[:8])) + ", ..." * (len(hosts) > 8)
    where = f"host {listed}" if len(hosts) == 1 else f"hosts {listed}, of which one may be at fault"
    raise Corrupted(
        f"silent data corruption: {what}, on {where}. That state was not saved; "
        "check the hardware, and resume with the same command",
        hosts[0] if len(hosts) == 1 else None,
    )


def _flagged(paths: list[str], flags: Array) -> list[tuple[int, str]]:
    """Each host that has a flag set, with the path of its first."""
    own = np.concatenate([shard.data for shard in flags.addressable_shards]).any(0)
    firsts = gather(paths[own.argmax()] if own.any() else None)
    return [(host, path) for host, path in enumerate(firsts) if path]


def _survey(state: Any) -> tuple[list[str], Array, Array]:
    """For each device and array, the shard's checksum, and whether its replicas outvote it."""
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for path, x in jax.tree.leaves_with_path(state)
        if x.sharding.memory_kind != "pinned_host"
    }
    shardings = [x.sharding for x in arrays.values()]
    specs = tuple(sharding.spec for sharding in shardings)
    sums, outvoted = _checksums(tuple(arrays.values()), specs, shardings[0].mesh)
    return [*arrays], sums, outvoted


@partial(jax.jit, static_argnums=(1, 2))
def _checksums(arrays: tuple[Array, ...], specs: tuple[PartitionSpec, ...], mesh: Mesh) -> Any:
    def on_device(*shards: Array) -> tuple[Array, Array]:
        sums = [_checksum(shard) for shard in shards]
        outvoted = []
        for total, spec in zip(sums, specs, strict=True):
            split = {axis for entry in spec for axis in names(entry)}
            copies = tuple(axis for axis in mesh.axis_names if axis not in split)
            # A vote on each bit finds the majority with one small sum, among any number of copies.
            signs = (total >> jnp.arange(32, dtype=jnp.uint32) & 1).astype(jnp.int32) * 2 - 1
            outvoted.append((signs * lax.psum(signs, copies) <= 0).any())
        return jnp.stack(sums)[None], jnp.stack(outvoted)[None]

    each = PartitionSpec(mesh.axis_names)
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=each, check_vma=False)(
        *arrays
    )


def _checksum(x: Array) -> Array:
    """Any one changed element changes it. Unmixed, two flipped signs would cancel."""
    words = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")).astype(jnp.uint32)
    words = (words ^ words >> 16) * np.uint32(0x9E3779B1)
    return (words ^ words >> 15).sum(dtype=jnp.uint32)


def _copy(state: Any) -> Any:
    return jax.tree.map(jnp.copy, state)
