"""An objective's sums and its gradients over a whole batch, however that is split."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from slicewise.model.layer import Weights
from slicewise.model.outputs import Forward
from slicewise.model.stack import stacks_in
from slicewise.parallel.accumulation import Adding
from slicewise.parallel.exchange import fsdp_axes
from slicewise.parallel.pipeline import stage_count
from slicewise.parallel.replicas import Replicas
from slicewise.parallel.sharding import fenced, kernels, layout_of, shard
from slicewise.spec.blocks import Table
from slicewise.spec.config import ComputeConfig, OptimConfig
from slicewise.spec.mesh import in_groups
from slicewise.spec.objectives import Mean
from slicewise.spec.parameters import ADAPTERS, is_plain_matrix
from slicewise.training.objective import Examples, Frozen, Sums
from slicewise.training.pipelined import pipelined_gradients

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
        squares = optax.tree.norm(optax.tree.cast(summed, jnp.float32), squared=True)
        return cls(Mean(squares, count).value, jnp.float32(count > 0))

    def metrics(self, grad_norm: Array, count: Array, examples: int) -> dict[str, Array]:
        """Unbiased estimates of tr(Σ), for one example, and of |G|²."""
        whole = count * grad_norm**2
        variance = (self.squares - whole) / jnp.maximum(self.parts - 1, 1)
        return {
            "grad_variance": Mean(variance * examples, count).value,
            "grad_signal": Mean(whole - variance, count).value,
        }


def sums_and_gradients(
    objective: Callable[..., Sums],
    weights: Weights,
    frozen: Frozen,
    examples: Examples,
    compute: ComputeConfig,
    optim: OptimConfig,
    table: Table,
) -> tuple[Sums, Weights, Spread | None]:
    """The gradients are those of the sum of the terms, each over its count in the whole batch.

    A part's are taken times the main term's count, which divides them all once, at the end.
    """
    step = _Step(objective, optim.noise_scale)
    if optim.accumulate == 1 and stage_count() == 1 and not optim.noise_scale:
        (sums, spread), gradients = step.gradients(weights, (frozen, None), examples)
    else:
        # The noise scale needs each part's whole gradient, which the copies would have in pieces.
        copies = compute.shard_optimizer and not optim.noise_scale
        matrices = [path for path in weights if copies and is_plain_matrix(table[path])]
        replicas = Replicas.of(weights, matrices)
        total = step.in_parts(replicas, weights, frozen, examples, compute, optim.accumulate)
        (sums, spread), gradients = total
    return sums, optax.tree.scale(Mean(1, _counts(sums)[0]).value, gradients), spread


class _Step:
    """`constants` are the frozen weights, and each term's count in the whole batch."""

    def __init__(self, objective: Callable[..., Sums], noise: bool) -> None:
        self._objective, self._noise = objective, noise
        # So that it is traced only once.
        self._traced = jax.jit(partial(objective, make_forward=self._watched), inline=True)

    def gradients(self, weights: Any, constants: Any, part: Examples) -> tuple[Any, Any]:
        gradients, sums = jax.grad(partial(self._loss, constants), has_aux=True)(weights, part)
        return self._with_spread(sums, gradients)

    def in_parts(
        self,
        replicas: Replicas,
        weights: Weights,
        frozen: Frozen,
        examples: Examples,
        compute: ComputeConfig,
        parts: int,
    ) -> tuple[Any, Weights]:
        stages = stage_count()
        weights = replicas.whole(weights, compute.floats)

        def counted(parts: int) -> list[Array]:
            # The compiler drops all that the counts don't depend on, which as a rule is the model.
            def own(same: Any, examples: Examples) -> tuple[Any, Weights]:
                return _accumulate(self._counts, {}, same, _split(examples, parts))

            return replicas.run(own, (weights, frozen), examples)[0]

        groups = in_groups(stages, compute.microbatches or 1, parts, self._noise)
        fills = parts if self._noise else 1
        counts = counted(fills * groups or parts)
        part: Part = self.gradients
        if groups and len(self._seen.passes) == 1:
            part, parts = partial(self._pipelined, groups), fills
        elif groups:
            counts = counted(parts)

        def own(same: Any, examples: Examples) -> tuple[Any, Weights]:
            microbatches = _split(examples, parts)
            if stages == 1 and self._only_layers_read(weights):
                return self._in_the_loop(replicas, same[0], same[1], microbatches)
            sums, total = _accumulate(part, same[0], same[1], microbatches)
            return sums, {path: replicas.added_up(path, x) for path, x in total.items()}

        return replicas.run(own, (weights, (frozen, counts)), examples)

    def _pipelined(self, groups: int, weights: Weights, constants: Any, part: Examples) -> Any:
        loss, split = partial(self._loss, constants), _split(part, groups)
        return self._with_spread(*pipelined_gradients(loss, weights, split, self._seen))

    def _only_layers_read(self, weights: Weights) -> bool:
        """Whether the layers' loop is the one place where their weights get gradients."""
        plain = not (self._noise or any(path.endswith(ADAPTERS) for path in weights))
        return plain and len(self._seen.passes) == 1 and not self._seen.reads_weights

    def _in_the_loop(
        self, replicas: Replicas, weights: Weights, constants: Any, microbatches: Examples
    ) -> tuple[Any, Weights]:
        """Adds the layers' gradients up inside the backward pass: see `parallel.accumulation`."""
        stacks = stacks_in(weights)
        # FSDP's shards are small, and their exchange is overlapped only if they are stacked.
        whole = [path for path, x in stacks.items() if not any(fsdp_axes(layout_of(x))[-2:])]

        def add(total: Weights, weights: Weights, *given: Any) -> tuple[Any, Weights]:
            adding = {p: Adding(weights[p], total[p], jnp.zeros_like(total[p])) for p in whole}
            sums, found = self.gradients(weights | adding, *given)
            return sums, {p: x.total if p in whole else total[p] + x for p, x in found.items()}

        if not (replicas.axes and kernels().overlaps_collectives):
            sums, total = _in_turn(add, weights, constants, microbatches)
            return sums, {path: replicas.added_up(path, x) for path, x in total.items()}
        before, last = (jax.tree.map(lambda x, n=n: x[n], microbatches) for n in (slice(-1), -1))
        earlier, total = _in_turn(add, weights, constants, before)
        closing = {path: replicas.closing(path, x, total[path]) for path, x in stacks.items()}
        sums, found = self.gradients(*fenced((weights | closing, constants, last)))
        return optax.tree.add(earlier, sums), {
            path: x.total if path in stacks else replicas.added_up(path, total[path] + x)
            for path, x in found.items()
        }

    def _loss(
        self, constants: Any, weights: Weights, part: Examples, make_forward: Any = None
    ) -> tuple[Array, Sums]:
        frozen, counts = constants
        objective = partial(self._objective, make_forward=make_forward)
        sums = (objective if make_forward else self._traced)(weights, frozen, part)
        main, *others = sums.minimized
        first, *rest = jax.lax.stop_gradient(counts or _counts(sums))
        ratios = [Mean(first + (first == 0), count).value for count in rest]
        return main.sum + sum(r * term.sum for r, term in zip(ratios, others, strict=True)), sums

    def _counts(self, _: Weights, same: Any, part: Examples) -> tuple[Any, Weights]:
        return _counts(self._traced(*same, part)), {}

    def _with_spread(self, sums: Sums, gradients: Weights) -> tuple[Any, Weights]:
        return (sums, Spread.of(gradients, _counts(sums)[0]) if self._noise else None), gradients

    def _watched(self, *arguments: Any) -> Forward:
        self._seen = Forward(*arguments)
        return self._seen


def _counts(sums: Sums) -> list[Array]:
    return [term.count for term in sums.minimized]


def _split(examples: Examples, parts: int) -> Examples:
    """Part i takes every n-th example, so each stays whole, and on its device."""

    def one(x: Array) -> Array:
        x = x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)
        return shard(x, None, "examples", *[None] * (x.ndim - 2))

    return jax.tree.map(one, examples)


def _accumulate(
    part: Part, weights: Weights, constants: Any, microbatches: Examples
) -> tuple[Any, Weights]:
    """The gradients' sum is in float32, and laid out as the weights are."""

    def add(total: Weights, *given: Any) -> tuple[Any, Weights]:
        sums, gradients = part(*given)
        return sums, optax.tree.add(total, gradients)

    if len(microbatches.seeds) > 1:
        return _in_turn(add, weights, constants, microbatches)
    sums, total = part(weights, constants, jax.tree.map(lambda x: x[0], microbatches))
    return sums, optax.tree.cast(total, jnp.float32)


def _in_turn(
    add: Callable[..., Any], weights: Weights, constants: Any, microbatches: Examples
) -> tuple[Any, Weights]:
    def turn(total: Weights, microbatch: Examples) -> tuple[Weights, Any]:
        sums, total = fenced(add(*fenced((total, weights, constants, microbatch))))
        return total, sums

    total, sums = jax.lax.scan(turn, optax.tree.zeros_like(weights, jnp.float32), microbatches)
    return jax.tree.map(lambda x: x.sum(0), sums), total
