from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, change_kernels, mesh_of, placed

from slicewise.model.experts import route
from slicewise.ops import grouped
from slicewise.ops.experts import through_experts
from slicewise.spec.config import ComputeConfig
from slicewise.spec.model import ModelConfig

normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)


def with_gradients(function, *arrays):
    def run(*arrays):
        out, backward = jax.vjp(function, *arrays)
        return out, backward(jnp.cos(out))

    return jax.device_get(jax.jit(run)(*arrays))


@pytest.mark.parametrize("kernel", ["tiled", "megablox", "triton"])
@pytest.mark.parametrize("sizes", [[0, 197, 1, 0, 61], [128, 0, 0, 0, 172]])
def test_grouped_matmuls_match_the_reference_forward_and_backward(kernel, sizes, monkeypatch):
    change_kernels(monkeypatch, tiles=(32, 8))
    given = normal((300, 140)), normal((5, 140, 20)) / 12
    product = partial(grouped.grouped_matmul, sizes=np.int32(sizes))
    found, expected = (
        with_gradients(partial(product, kernel=name), *given) for name in (kernel, "reference")
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("crowded", "degrees", "kernel"),
    [(False, {}, "tiled"), (True, {"expert": 4}, "tiled"), (True, {"expert": 2}, "triton")],
)
def test_the_expert_layer_matches_a_loop_over_experts_even_if_one_gets_every_token(
    crowded, degrees, kernel
):
    chosen = np.argsort(normal((4, 150, 4)) - 99 * crowded * (np.arange(4) == 2))[..., :2].astype(
        np.int32
    )
    x, gates, up, down = (
        normal((4, 150, 8)),
        normal((4, 150, 2)),
        normal((4, 8, 6)),
        normal((4, 6, 8)),
    )

    def loop(x, gates, up, down):
        outputs = [jnp.tanh(x @ up[expert]) @ down[expert] for expert in range(4)]
        return sum(
            (gates * (chosen == n)).sum(-1, keepdims=True) * y for n, y in enumerate(outputs)
        )

    def fast(x, gates, up, down):
        def mlp(x, linear):
            return linear(jnp.tanh(*linear(x, "up")), "down")[0]

        choices = jax.sharding.reshard(chosen, jax.typeof(gates).sharding.spec)
        compute = ComputeConfig(grouped_matmul=kernel)
        return through_experts(mlp, {"up": up, "down": down}, x, choices, gates, compute)

    expected, mesh = with_gradients(loop, x, gates, up, down), mesh_of(**degrees)
    arrays = [placed(mesh, y, "batch", None, None) for y in (x, gates)]
    arrays += [placed(mesh, y, "experts", None, None) for y in (up, down)]
    with jax.set_mesh(mesh):
        assert_close(with_gradients(fast, *arrays), expected)


def test_the_routers_losses_follow_their_papers():
    x, router, mask = normal((1, 9, 6)), normal((6, 4)), np.arange(9)[None] < 7
    with jax.set_mesh(mesh_of()):
        routing = jax.device_get(route(jnp.array(x), router, mask, ModelConfig(experts=4)))
    scores = (x @ router)[mask]
    probs = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    load = np.bincount(np.argsort(-scores)[:, :2].ravel(), minlength=4)
    assert routing.load[mask].sum(0).tolist() == (load * 4 / 2).tolist()
    assert routing.balance_loss[mask].mean() == pytest.approx(
        4 * (load / 14) @ probs.mean(0), rel=1e-5
    )
    assert routing.z_loss[mask] == pytest.approx(np.log(np.exp(scores).sum(-1)) ** 2, rel=1e-5)
