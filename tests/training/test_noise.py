import jax
import jax.numpy as jnp
import numpy as np
import plain_model
import pytest
from support import column, gradients_of, mesh_of, on_mesh, packed_batch, random_weights, train

import slicewise
from slicewise.spec.config import ComputeConfig
from slicewise.spec.model import ModelConfig
from slicewise.training.gradients import Spread
from slicewise.training.log import NoiseScale


def test_the_scale_of_a_noisy_quadratic_is_recovered_from_uneven_parts():
    generator, slope, deviation = np.random.default_rng(0), np.linspace(0.1, 1, 200), 4.0
    mask = np.arange(16) < np.array([16, 3, 0, 9])[:, None]  # each row is a part
    for_a_token = len(slope) * deviation**2 / (slope**2).sum()

    @jax.jit
    def estimates(tokens):
        sums = (tokens * mask[..., None]).sum(1)
        parts = [Spread.of({"w": s}, rows.sum()) for s, rows in zip(sums, mask, strict=True)]
        spread = jax.tree.map(lambda *values: sum(values), *parts)
        mean = sums.sum(0) / mask.sum()
        return spread.metrics(jnp.linalg.norm(mean), mask.sum(), len(mask))

    scale = NoiseScale()
    for _ in range(200):
        found = estimates(generator.normal(slope, deviation, (4, 16, len(slope))))
        last = scale.add(float(found["grad_variance"]), float(found["grad_signal"]))
    assert last == pytest.approx(for_a_token / mask.sum(1).mean(), rel=0.1)
    assert scale.add(float("nan"), 1.0) == last


def test_the_parts_are_the_microbatches_of_each_replica():
    model = ModelConfig(layers=1, width=16, heads=2, vocab_size=32)
    compute = ComputeConfig(dtype="float32", attention="reference", grouped_matmul="tiled")
    weights, batch = random_weights(model), packed_batch(4, 8, 32)
    mesh = mesh_of(dcn_data=2, tensor=2)
    with jax.set_mesh(mesh):
        placed, rows = on_mesh(mesh, model, weights, batch)
        *_, spread = gradients_of(model, compute, parts=2, noise=True)(placed, rows)
    squares = 0
    for row in range(4):
        one = jax.tree.map(lambda x, row=row: x[row : row + 1], batch)
        _, mean = plain_model.loss_and_gradients(weights, one, model)
        squares += one.loss_mask.sum() * sum(np.square(g).sum() for g in mean.values())
    np.testing.assert_allclose(np.array(spread), [squares, 4], 1e-4)


def test_a_run_logs_it_and_one_with_a_single_gradient_is_refused():
    keys = ("data.train=synthetic", "run.steps=2", "run.dir=run", "optim.noise_scale=true")
    with pytest.raises(slicewise.InputError, match=r"optim\.accumulate=2"):
        train(*keys)
    train(*keys, "optim.accumulate=2")
    assert min(column("run", "grad_variance")) > 0
