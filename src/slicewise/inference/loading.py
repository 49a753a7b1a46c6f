"""The weights of any MODEL, on a mesh."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slicewise.families.source import Source, Trained, identity
from slicewise.inference.foreign import read_parameter
from slicewise.model.layer import Weights
from slicewise.model.weights import describe_weights, merged
from slicewise.ops.comparisons import MATVEC
from slicewise.ops.verdicts import find_failures, verdict, warn
from slicewise.parallel.devices import start_devices
from slicewise.parallel.hosts import gather
from slicewise.parallel.mesh import inference_mesh
from slicewise.parallel.padding import Padded
from slicewise.parallel.platforms import hardware_of
from slicewise.runs.plugins import warn_of_edits
from slicewise.spec.config import ComputeConfig
from slicewise.spec.config_file import load_config
from slicewise.spec.errors import InputError, RunError
from slicewise.spec.kernels import IN_PLAIN_JAX, choose_compute
from slicewise.spec.parameters import adapter_table, parameter_table
from slicewise.storage.restore import check_files, restore
from slicewise.storage.shards import as_padded, with_dtype

Like = Mapping[str, jax.ShapeDtypeStruct | Padded]


def load_weights(
    source: Source, dtype: str, devices: int | None
) -> tuple[Weights, ComputeConfig, Mesh]:
    """Sharded over the devices at hand. Weights stored in bf16 stay so, whatever the arithmetic."""
    try:
        wanted = load_config(None, {"compute.dtype": dtype}).compute
    except InputError as error:
        raise InputError(str(error).removeprefix("compute.")) from None
    found = start_devices(devices)
    mesh = inference_mesh(source.model, found)
    hardware = hardware_of(found[0])
    choose = partial(choose_compute, wanted, hardware, source.model, mesh.shape)
    failures = find_failures(choose, source.model, mesh.local_devices[0], trusted=IN_PLAIN_JAX)
    warn(failures)
    if hardware.has_native and not (check := verdict(MATVEC, mesh.local_devices[0])).passed:
        raise RunError(f"the {check.name} failed in {check.detail}; set SLICEWISE_NATIVE=none")
    compute = choose(failures)
    narrow = jnp.bfloat16 if hardware.kernels.native_bfloat16 else jnp.uint16
    held = narrow if "bfloat16" in (compute.dtype, source.dtype) else jnp.float32
    return read_weights(source, mesh, held), compute, mesh


def read_weights(
    source: Source, mesh: Mesh, dtype: Any = jnp.float32, like: Like | None = None
) -> Weights:
    """With a LoRA run's adapters merged in. `uint16` asks for the bits of bf16. `like` says which
    to read, with their types, shardings and padding, in place of the usual ones."""
    return weight_reader(source, mesh, dtype, like)(like or parameter_table(source.model))


def weight_reader(
    source: Source, mesh: Mesh, dtype: Any, like: Like | None = None
) -> Callable[[Collection[str]], Weights]:
    """A function that reads the parameters of those paths, for when all would be too many."""
    like = like or describe_weights(parameter_table(source.model), mesh, dtype)
    wanted = {path: as_padded(leaf) for path, leaf in like.items()}
    if not isinstance(source, Trained):
        return lambda paths: {path: read_parameter(source, path, wanted[path]) for path in paths}
    warn_of_edits(source.folder, source.plugins, source.model)
    if source.lora.rank:
        check_base(source)
        _verify(source)
        adapters = _restore(source, _describe_adapters(source, mesh, wanted))
        wide = {path: with_dtype(leaf, jnp.float32) for path, leaf in wanted.items()}
        base = weight_reader(source.base, mesh, jnp.float32, wide)

        def adapted(path: str) -> jax.Array:
            weight = base([path])[path]
            with jax.set_mesh(mesh):
                if f"{path}_lora_a" in adapters:
                    a, b = adapters[f"{path}_lora_a"], adapters[f"{path}_lora_b"]
                    weight = merged(weight, a, b, source.lora.scale)
                return _as(weight, wanted[path].array.dtype)

        return lambda paths: {path: adapted(path) for path in paths}
    _verify(source)
    floats = {
        path: with_dtype(leaf, jnp.bfloat16) if leaf.array.dtype == jnp.uint16 else leaf
        for path, leaf in wanted.items()
    }

    def restored(paths: Collection[str]) -> Weights:
        with jax.set_mesh(mesh):
            saved = _restore(source, {path: floats[path] for path in paths})
            return {path: _as(saved.pop(path), wanted[path].array.dtype) for path in paths}

    return restored


def _describe_adapters(run: Trained, mesh: Mesh, weights: Mapping[str, Padded]) -> Like:
    """Each is laid out as its matrix [layers, in, out] is, so that merging moves nothing."""
    table, found = adapter_table(run.model, run.lora), {}
    for path, weight in weights.items():
        for name, rank_axis in ((f"{path}_lora_a", 2), (f"{path}_lora_b", 1)):
            if name in table:
                sources, spec = [*weight.sources], [*weight.array.sharding.spec, *[None] * 3][:3]
                sources[rank_axis], spec[rank_axis] = np.arange(run.lora.rank), None
                sharding, shape = NamedSharding(mesh, PartitionSpec(*spec)), [*map(len, sources)]
                held = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
                found[name] = Padded(held, tuple(sources))
    return found


def check_base(run: Trained) -> None:
    """Refuse a LoRA run's base if any one of its weights has changed."""
    base, recorded = run.base, run.adapted.get("identity")  # which version 1 did not keep
    if recorded and recorded != identity(base, jax.process_index(), gather):
        raise run.without_base(f"{base.name} has other weights than it had")


def read_adapters(run: Trained, mesh: Mesh) -> Weights:
    _verify(run)
    return _restore(run, describe_weights(adapter_table(run.model, run.lora), mesh))


def _verify(run: Trained) -> None:
    with _reading(run):
        check_files(run.folder.saved, run.step, without="optimizer")


def _restore(run: Trained, like: Any) -> Weights:
    with _reading(run):
        return restore(run.folder.saved[run.step], weights=like)["weights"]


@contextmanager
def _reading(run: Trained) -> Iterator[None]:
    try:
        yield
    except RunError:
        if run.step in run.folder.saved.steps():
            raise
        raise RunError(f"{run.name} replaced its checkpoint while it was read; try again") from None


def _as(weight: jax.Array, dtype: Any) -> jax.Array:
    return weight if weight.dtype == dtype else _convert(weight, dtype)


@partial(jax.jit, static_argnums=1)
def _convert(weight: jax.Array, dtype: Any) -> jax.Array:
    return weight.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else weight.astype(dtype)
