"""The weights of any MODEL, on a mesh."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from slicewise.families.source import Checkpoint, Pretrained, Source, Trained, identity
from slicewise.model.layer import Weights
from slicewise.model.weights import describe_weights, merged
from slicewise.ops.verdicts import find_failures, warn
from slicewise.parallel.devices import start_devices
from slicewise.parallel.hosts import gather
from slicewise.parallel.mesh import inference_mesh
from slicewise.parallel.platforms import hardware_of
from slicewise.runs.plugins import warn_of_edits
from slicewise.spec.config import ComputeConfig
from slicewise.spec.config_file import load_config
from slicewise.spec.errors import InputError, RunError
from slicewise.spec.kernels import IN_PLAIN_JAX, choose_compute
from slicewise.spec.parameters import adapter_table, parameter_table
from slicewise.storage.checkpoints import find_damage, restore

_ALIGNMENT = 64  # a CPU device takes over an array that is aligned so, and copies any other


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
    choose = partial(choose_compute, wanted, hardware, source.model, 1)
    failures = find_failures(choose, source.model, mesh.local_devices[0], trusted=IN_PLAIN_JAX)
    warn(failures)
    compute = choose(failures)
    narrow = jnp.bfloat16 if hardware.kernels.native_bfloat16 else jnp.uint16
    held = narrow if "bfloat16" in (compute.dtype, source.dtype) else jnp.float32
    return read_weights(source, mesh, held), compute, mesh


def read_weights(source: Source, mesh: Mesh, dtype: Any = jnp.float32) -> Weights:
    """With a LoRA run's adapters merged in. `uint16` asks for the bits of bf16."""
    return weight_reader(source, mesh, dtype)(parameter_table(source.model))


def weight_reader(source: Source, mesh: Mesh, dtype: Any) -> Callable[[Collection[str]], Weights]:
    """A function that reads the parameters of those paths, for when all would be too many."""
    table = parameter_table(source.model)
    like = describe_weights(table, mesh, dtype)
    if not isinstance(source, Trained):
        return lambda paths: {path: _read_pretrained(source, path, like[path]) for path in paths}
    warn_of_edits(source.folder, source.plugins, source.model)
    if source.lora.rank:
        check_base(source)
        adapters, base = read_adapters(source, mesh), weight_reader(source.base, mesh, jnp.float32)

        def adapted(path: str) -> jax.Array:
            weight = base([path])[path]
            with jax.set_mesh(mesh):
                if f"{path}_lora_a" in adapters:
                    a, b = adapters[f"{path}_lora_a"], adapters[f"{path}_lora_b"]
                    weight = merged(weight, a, b, source.lora.scale)
                return _as(weight, like[path].dtype)

        return lambda paths: {path: adapted(path) for path in paths}
    _verify(source)
    floats = describe_weights(table, mesh, jnp.bfloat16 if dtype == jnp.uint16 else dtype)

    def restored(paths: Collection[str]) -> Weights:
        with jax.set_mesh(mesh):
            saved = _restore(source, {path: floats[path] for path in paths})
            return {path: _as(saved.pop(path), like[path].dtype) for path in paths}

    return restored


def check_base(run: Trained) -> None:
    """Refuse a LoRA run's base if any one of its weights has changed."""
    base, recorded = run.base, run.adapted.get("identity")  # which version 1 did not keep
    if recorded and recorded != identity(base, jax.process_index(), gather):
        raise run.without_base(f"{base.name} has other weights than it had")


def read_adapters(run: Trained, mesh: Mesh) -> Weights:
    _verify(run)
    return _restore(run, describe_weights(adapter_table(run.model, run.lora), mesh))


def _read_pretrained(
    source: Pretrained | Checkpoint, path: str, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """One parameter of another trainer's, streamed from its files. The host holds one device's
    shard of it at a time, and reads only its own."""
    made: dict[str, jax.Array] = {}
    shards = []
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        if str(index) not in made:
            part = [slice(*cut.indices(n)[:2]) for cut, n in zip(index, like.shape, strict=True)]
            shard = _empty([cut.stop - cut.start for cut in part], like.dtype)
            source.fill(shard.view(jnp.bfloat16) if like.dtype == np.uint16 else shard, path, part)
            made[str(index)] = jax.device_put(shard, device).block_until_ready()
        shards.append(jax.device_put(made[str(index)], device))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def _empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def _verify(run: Trained) -> None:
    saved = run.folder.saved
    if damage := find_damage(saved, run.step, without="optimizer"):
        if run.step not in saved.steps():
            raise RunError(f"{run.name} replaced its checkpoint while it was read; try again")
        raise RunError(
            f"the checkpoint {saved[run.step]} is damaged ({damage}); restore it from a copy, "
            "or give an earlier one as RUN/checkpoints/STEP"
        )


def _restore(run: Trained, like: Any) -> Weights:
    return restore(run.folder.saved[run.step], weights=like)["weights"]


def _as(weight: jax.Array, dtype: Any) -> jax.Array:
    return weight if weight.dtype == dtype else _convert(weight, dtype)


@partial(jax.jit, static_argnums=1)
def _convert(weight: jax.Array, dtype: Any) -> jax.Array:
    return weight.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else weight.astype(dtype)
