from functools import partial

import jax
import numpy as np
import pytest
from support import assert_close, change_kernels, mesh_of, packed_batch, placed

from slicewise.ops import loss
from slicewise.ops.cross_entropy import cross_entropy, reference_cross_entropy


def sums_and_gradients(function, z_loss=0.0, cap=0.0, **degrees):
    def scaled(hidden, head, *by_token):
        objective, nats = function(loss.Logits(hidden, head, cap), *by_token, z_loss)
        return 3 * objective, nats

    mesh = mesh_of(**degrees)
    jitted = jax.jit(jax.value_and_grad(scaled, (0, 1), has_aux=True))

    def run(hidden, head, *by_token):
        arrays = (
            placed(mesh, hidden, "batch", None, "features"),
            placed(mesh, head, "vocab", "width"),
        )
        by_token = [placed(mesh, x, "batch", None) for x in by_token]
        with jax.set_mesh(mesh):
            return jax.device_get(jitted(*arrays, *by_token))

    return run


@pytest.mark.parametrize(
    ("degrees", "block"), [({}, 1), ({"fsdp": 2, "tensor": 4}, 999), ({"fsdp": 4, "tensor": 2}, 56)]
)
@pytest.mark.parametrize(("vocab", "cap"), [(37, 3.0), (40, 0.0)])
def test_the_chunked_loss_matches_the_reference_forward_and_backward(
    monkeypatch, capfd, degrees, block, vocab, cap
):
    change_kernels(monkeypatch, chunk_logits=100, head_block=block)
    monkeypatch.setattr(loss, "FEWEST_TOKENS", 7)  # no divisor of the tokens
    normal, batch = np.random.default_rng(0).standard_normal, packed_batch(4, 13, vocab)
    given = (
        normal((4, 13, 8), np.float32),
        normal((vocab, 8), np.float32),
        batch.targets,
        batch.loss_mask,
    )
    expected = sums_and_gradients(reference_cross_entropy, 0.1, cap)(*given)
    assert_close(sums_and_gradients(cross_entropy, 0.1, cap, **degrees)(*given), expected)
    assert "Involuntary full rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("degrees", "block"),
    [
        ({}, 1),
        pytest.param({"fsdp": 2, "tensor": 2}, 999, marks=pytest.mark.slow),
        ({"fsdp": 2, "tensor": 2}, 56),
    ],
    ids=str,
)
def test_untrained_tokens_get_no_logits_whatever_each_device_has_of_them(
    monkeypatch, degrees, block
):
    change_kernels(monkeypatch, chunk_logits=400, head_block=block, tiles=(8, 2))
    monkeypatch.setattr(loss, "FEWEST_TOKENS", 7)
    generator = np.random.default_rng(0)
    hidden, head = (generator.standard_normal(shape, np.float32) for shape in ((2, 26, 8), (37, 8)))
    targets, skipping = generator.integers(37, size=(2, 26)), partial(cross_entropy, skips=True)
    fast, plain = (
        sums_and_gradients(skipping, 0.1, 3.0, **degrees),
        sums_and_gradients(reference_cross_entropy, 0.1, 3.0),
    )
    for counts in [(0, 0), (26, 26), (0, 19), (25, 1), (11, 14), (5, 7)]:
        trained = np.stack([generator.permutation(26) < count for count in counts])
        given = head, targets, trained
        # A weight of 0 does not hide a NaN. The last chunk is filled with the first of the others.
        last = ~trained & (np.cumsum(~trained, axis=1) > 10)
        poisoned = np.where(last[..., None], np.nan, hidden)
        assert_close(fast(poisoned, *given), plain(hidden, *given))


def test_a_softmax_split_over_devices_gives_the_known_value():
    hidden, head = np.float32([[[1, 0]]]), np.float32([[0, 0], [1, 0], [2, 0], [3, 0]])
    given = (hidden, head, np.int32([[3]]), np.array([[True]]))
    (_, nats), _ = sums_and_gradients(cross_entropy, tensor=2)(*given)
    assert nats == pytest.approx(0.4401897, abs=1e-6)


def test_large_logits_are_never_held_at_once():
    shapes = [
        ((8, 2048, 16), "float32"),
        ((32_768, 16), "float32"),
        ((8, 2048), "int32"),
        ((8, 2048), "bool"),
    ]
    gradients = jax.grad(
        lambda x, head, *rest: cross_entropy(loss.Logits(x, head, 0), *rest, 0),
        (0, 1),
        has_aux=True,
    )
    with jax.set_mesh(mesh_of()):
        compiled = jax.jit(gradients).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2048 * 32_768 * 4 / 8
