"""The weights of any MODEL, on a mesh."""

from collections.abc import Collection
from functools import partial
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from slicewise.families.source import Pretrained, Source, Trained
from slicewise.maxtext.checkpoint import Checkpoint
from slicewise.model.layer import Weights
from slicewise.model.weights import describe_weights, merged
from slicewise.spec.errors import RunError
from slicewise.spec.parameters import adapter_table, parameter_table
from slicewise.storage.checkpoints import find_damage, restore
from slicewise.storage.pretrained import read_pretrained

_verified: WeakSet[Trained] = WeakSet()  # an export reads one parameter at a time


def read_weights(
    source: Source, mesh: Mesh, dtype: Any = jnp.float32, only: Collection[str] | None = None
) -> Weights:
    """With a LoRA run's adapters merged in. `uint16` asks for the bits of bf16."""
    whole = parameter_table(source.model)
    table = {path: whole[path] for path in only or whole}
    like = describe_weights(table, mesh, dtype)
    if isinstance(source, Pretrained):
        return read_pretrained(source.tensors, whole, like)
    if isinstance(source, Checkpoint):
        return {path: _in_parts(source, path, wanted) for path, wanted in like.items()}
    with jax.set_mesh(mesh):
        if not source.lora.rank:
            held = jnp.bfloat16 if dtype == jnp.uint16 else dtype
            saved = _restore(source, describe_weights(table, mesh, held))
            return {path: _as(saved.pop(path), like[path].dtype) for path in table}
        adapters, weights = read_adapters(source, mesh), {}
        for path in table:
            weight = read_weights(source.base, mesh, only=[path])[path]
            if f"{path}_lora_a" in adapters:
                a, b = adapters[f"{path}_lora_a"], adapters[f"{path}_lora_b"]
                weight = merged(weight, a, b, source.lora.scale)
            weights[path] = _as(weight, like[path].dtype)
        return weights


def read_adapters(run: Trained, mesh: Mesh) -> Weights:
    return _restore(run, describe_weights(adapter_table(run.model, run.lora), mesh))


def _restore(run: Trained, like: Any) -> Weights:
    saved = run.folder.saved
    if run not in _verified and (damage := find_damage(saved, run.step, without="optimizer")):
        if run.step not in saved.steps():
            raise RunError(f"{run.name} replaced its checkpoint while it was read; try again")
        raise RunError(
            f"the checkpoint {saved[run.step]} is damaged ({damage}); restore it from a copy, "
            "or give an earlier one as RUN/checkpoints/STEP"
        )
    _verified.add(run)
    weights: Weights = restore(saved[run.step], weights=like)["weights"]
    return weights


def _in_parts(source: Checkpoint, path: str, like: Any) -> jax.Array:
    held = jnp.bfloat16 if like.dtype == jnp.uint16 else like.dtype
    return jax.make_array_from_callback(
        like.shape,
        like.sharding,
        lambda index: source.read(path, index or ()).astype(held, copy=False).view(like.dtype),
    )


def _as(weight: jax.Array, dtype: Any) -> jax.Array:
    return weight if weight.dtype == dtype else _convert(weight, dtype)


@partial(jax.jit, static_argnums=1)
def _convert(weight: jax.Array, dtype: Any) -> jax.Array:
    return weight.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else weight.astype(dtype)
