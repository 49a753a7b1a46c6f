import jax
import numpy as np
import pytest
from support import TINY, assert_close, gradients_of, mesh_of, packed_batch

from slicewise.parallel.mesh import batch_reader
from slicewise.spec.config_file import load_config
from slicewise.training.executables import compile_train_step
from slicewise.training.program import Program
from slicewise.training.state import initial_state
from slicewise.training.step import Controls

LR = 0.01


def steps(count, *keys, **degrees):
    """For each step: the weights before, the gradients, the weights after, and the metrics."""
    program = Program(load_config(None, [*TINY, "model.bias=true", *keys]), mesh_of(**degrees))
    gradients_at = gradients_of(program.config.model, program.compute)
    found = []
    with jax.set_mesh(program.mesh):
        state, step = initial_state(program), compile_train_step(program)
        batch = batch_reader(lambda _: packed_batch(8, 16, 257), program.batch)(0)
        for _ in range(count):
            _, gradients, _ = gradients_at(state.weights, batch)
            before, donated = (
                jax.tree.map(lambda x: np.array(x + 0), state.weights),
                state.weights["head"],
            )
            state, metrics = step(state, {}, batch, Controls(LR).as_arguments())
            assert donated.is_deleted()
            after = jax.tree.map(lambda x: np.array(x + 0), state.weights)
            found.append((before, jax.device_get(gradients), after, metrics))
    return found


def decay(path):
    return 0.0 if "norm" in path or "bias" in path else 0.1


def test_sgd_takes_the_clipped_gradient_and_logs_the_norm_before_clipping():
    ((before, gradients, after, metrics),) = steps(1, "optim.name=sgd", "optim.clip_norm=0.5")
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    assert norm > 0.5
    assert float(metrics["grad_norm"]) == pytest.approx(norm, rel=1e-5)
    expected = {p: w - LR * (gradients[p] * 0.5 / norm + decay(p) * w) for p, w in before.items()}
    assert_close(after, expected, 1e-6)


def test_decay_all_reaches_norms_and_biases():
    keys = ("optim.name=sgd", "optim.clip_norm=0", "optim.decay_all=true")
    ((before, gradients, after, _),) = steps(1, *keys)
    assert_close(after, {p: w - LR * (gradients[p] + 0.1 * w) for p, w in before.items()}, 1e-6)


@pytest.mark.slow
def test_embeddings_take_a_share_of_the_rate_and_the_head_does_not():
    keys = ("optim.name=sgd", "optim.clip_norm=0", "optim.embedding_lr_factor=0.25")
    ((before, g, after, _),) = steps(1, *keys, "model.bigram_rows=9")
    rates = dict.fromkeys(before, LR) | {"embedding": LR / 4, "bigrams": LR / 4}
    assert_close(after, {p: w - rates[p] * (g[p] + decay(p) * w) for p, w in before.items()}, 1e-6)


def test_adamw_follows_its_paper_and_decays_no_norm_or_bias():
    first = second = dict.fromkeys(steps(1)[0][0], 0)
    for t, (before, g, after, _) in enumerate(steps(3, "optim.clip_norm=0", "optim.eps=1e-4"), 1):
        first = {p: 0.9 * first[p] + 0.1 * g[p] for p in g}
        second = {p: 0.95 * second[p] + 0.05 * g[p] ** 2 for p in g}
        adam = {p: first[p] / (1 - 0.9**t) / (np.sqrt(second[p] / (1 - 0.95**t)) + 1e-4) for p in g}
        assert_close(after, {p: w - LR * (adam[p] + decay(p) * w) for p, w in before.items()}, 1e-4)


def test_muon_orthogonalizes_each_layers_matrices_on_a_sharded_model():
    keys = ("optim.name=muon", "optim.weight_decay=0")
    ((before, gradients, after, _),) = steps(1, *keys, fsdp=2, tensor=2)
    for path in ("layers.up", "layers.down"):
        for update, gradient in zip(
            (before[path] - after[path]) / LR, gradients[path], strict=True
        ):
            left, _, right = np.linalg.svd(gradient, full_matrices=False)
            # In the gradient's own basis, the update is near the identity.
            inner = left.T @ update @ right.T / (0.2 * max(update.shape) ** 0.5)
            assert np.abs(inner - np.eye(len(inner))).max() < 0.35
    adam = np.abs(before["final_norm"] - after["final_norm"]) / LR
    assert adam == pytest.approx(1, abs=0.01)
