"""An objective's sums and its gradients over a whole batch, however that is split."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec, reshard

from slicewise.model.layer import Weights
from slicewise.parallel.pipeline import stage_count
from slicewise.parallel.sharding import degrees, gather_over, kernels, layout_of, shard
from slicewise.spec.axes import REPLICA_AXES
from slicewise.spec.objectives import Mean
from slicewise.training.objective import Examples, Frozen, Sums

# From weights, constants and some examples, to small sums and the gradients of those weights.
Part = Callable[[Weights, Any, Examples], tuple[Any, Weights]]


class Spread(NamedTuple):
    """For the gradient noise scale (arXiv 1812.06162), added up over the parts of a step.

    A part with n tokens and the summed gradient S has E|S|²/n = n|G|² + tr(Σ). Added over k parts,
    that exceeds the same figure for the whole batch by (k - 1) tr(Σ).
    """

    squares: Array  # |S|²/n
    parts: Array

    @classmethod
    def of(cls, summed: Weights, count: Array) -> "Spread":
        return cls(Mean(optax.tree.norm(summed, squared=True), count).value, jnp.float32(count > 0))

    def metrics(self, grad_norm: Array, count: Array, examples: int) -> dict[str, Array]:
        """Unbiased estimates of tr(Σ), for one example, and of |G|²."""
        whole = count * grad_norm**2
        variance = (self.squares - whole) / jnp.maximum(self.parts - 1, 1)
        return {
            "grad_variance": Mean(variance * examples, count).value,
            "grad_signal": Mean(whole - variance, count).value,
        }


def sums_and_gradients(
    objective: Callable[[Weights, Frozen, Examples], Sums],
    weights: Weights,
    frozen: Frozen,
    examples: Examples,
    microbatches: int = 1,
    noise: bool = False,
) -> tuple[Sums, Weights, Spread | None]:
    """The gradients are those of the sum of the terms, each over its count in the whole batch.

    A part's are taken times the main term's count, which divides them all once, at the end.
    """
    objective = jax.jit(objective, inline=True)  # so that it is traced only once

    def loss(weights: Weights, frozen: Frozen, counts: Any, part: Examples) -> tuple[Array, Sums]:
        sums = objective(weights, frozen, part)
        main, *others = sums.minimized
        first, *rest = jax.lax.stop_gradient(counts or _counts(sums))
        ratios = [Mean(first + (first == 0), count).value for count in rest]
        return main.sum + sum(r * term.sum for r, term in zip(ratios, others, strict=True)), sums

    def gradients_of(weights: Weights, constants: Any, part: Examples) -> tuple[Any, Weights]:
        gradients, sums = jax.grad(loss, has_aux=True)(weights, *constants, part)
        return (sums, Spread.of(gradients, _counts(sums)[0]) if noise else None), gradients

    def counts_of(_: Weights, constants: Any, part: Examples) -> tuple[Any, Weights]:
        return _counts(objective(*constants, part)), {}

    if microbatches == 1 and stage_count() == 1 and not noise:
        (sums, spread), gradients = gradients_of(weights, (frozen, None), examples)
    else:
        # The compiler drops all that the counts don't depend on, which as a rule is the model.
        counts, _ = _in_each_replica(counts_of, microbatches, {}, (weights, frozen), examples)
        constants = (frozen, counts)
        total = _in_each_replica(gradients_of, microbatches, weights, constants, examples)
        (sums, spread), gradients = total
    return sums, optax.tree.scale(Mean(1, _counts(sums)[0]).value, gradients), spread


def _counts(sums: Sums) -> list[Array]:
    return [term.count for term in sums.minimized]


def _accumulate(
    part: Part, microbatches: int, weights: Weights, constants: Any, examples: Examples
) -> tuple[Any, Weights]:
    def split(x: Array) -> Array:
        # Microbatch i takes every n-th example, so each stays whole, and on its device.
        x = x.reshape(-1, microbatches, *x.shape[1:]).swapaxes(0, 1)
        return shard(x, None, "examples", *[None] * (x.ndim - 2))

    def fenced(arrays: Any) -> Any:
        # Or the compiler holds two microbatches' activations at once, and loses count of the turns.
        return jax.lax.optimization_barrier(arrays) if kernels().overlaps_loop_turns else arrays

    def add(total: Weights, microbatch: Examples) -> tuple[Weights, Any]:
        total, given = fenced((total, (weights, constants, microbatch)))
        sums, gradients = part(*given)
        return fenced((optax.tree.add(total, gradients), sums))

    if microbatches == 1:
        return part(weights, constants, examples)
    total, sums = jax.lax.scan(add, optax.tree.zeros_like(weights), jax.tree.map(split, examples))
    return jax.tree.map(lambda x: x.sum(0), sums), total


def _in_each_replica(
    part: Part, microbatches: int, weights: Weights, constants: Any, examples: Examples
) -> tuple[Any, Weights]:
    """Each replica sums over its own examples, and the replicas' sums are added once.

    Left to the compiler, gradients would cross DCN for every microbatch.
    """
    accumulate = partial(_accumulate, part, microbatches)
    axes = tuple(axis for axis in REPLICA_AXES if degrees().get(axis, 1) > 1)
    if not axes:
        return accumulate(weights, constants, examples)
    sums, gradients = jax.shard_map(
        lambda *own: jax.tree.map(lambda x: x[None], accumulate(*own)),
        in_specs=(PartitionSpec(), PartitionSpec(), PartitionSpec(axes)),
        out_specs=PartitionSpec(axes),
        axis_names=set(axes),
        check_vma=False,
    )(*jax.tree.map(partial(gather_over, axes=axes), (weights, constants)), examples)
    return jax.tree.map(lambda x: x.sum(0), sums), {
        path: reshard(gradients[path].sum(0), layout_of(weights[path])) for path in weights
    }
