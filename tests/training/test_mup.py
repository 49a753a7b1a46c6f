import json
from pathlib import Path

import jax
import numpy as np
import pytest
from model_support import export
from support import mesh_of, prose, train, write_corpus

import slicewise
from slicewise.data.packing import pack
from slicewise.parallel.mesh import batch_reader
from slicewise.spec.config_file import load_config
from slicewise.spec.parameters import parameter_table
from slicewise.training.executables import compile_train_step
from slicewise.training.optimizer import make_optimizer
from slicewise.training.program import Program
from slicewise.training.state import initial_state
from slicewise.training.step import Controls

MUP = "model.mup_base_width=64"
# On random tokens, most of a change comes through the initial weights, and fades with the width.
TEXT = np.frombuffer(prose(40).encode()[: 4 * 17], np.uint8).reshape(4, 17)
BATCH = pack([(row, np.zeros(17, bool)) for row in TEXT], 16)


def activations(weights, model):
    """Of a one-layer model without positions, as a textbook writes it."""
    w = {path.removeprefix("layers."): np.array(x + 0).squeeze() for path, x in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True)) * w[name]

    x = w["embedding"][BATCH.tokens[0]]
    q, k, v = (
        (norm(x, "attention_norm") @ w[name]).reshape(16, 4, -1)
        for name in ("query", "key", "value")
    )
    scores = np.einsum("qhd,khd->hqk", q, k) / model.head_dim**0.5
    seen = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = np.einsum("hqk,khd->qhd", seen / seen.sum(-1, keepdims=True), v)
    attended = mixed.reshape(16, -1) @ w["attention_out"]
    gate, up = (norm(x + attended, "mlp_norm") @ w[name] for name in ("gate", "up"))
    fed = (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ w["down"]
    logits = norm(x + attended + fed, "final_norm") @ w.get("head", w["embedding"]).T
    return {"embedding": x, "scores": scores, "attention": attended, "mlp": fed, "logits": logits}


def sizes_after_four_steps(width, *keys):
    """The root mean square of each activation's change."""
    shape = ["model.layers=1", f"model.width={width}", "data.batch_size=4", "data.seq_len=16"]
    program = Program(load_config(None, [*shape, "compute.dtype=float32", *keys]), mesh_of())
    with jax.set_mesh(program.mesh):
        state, step = initial_state(program), compile_train_step(program)
        batch = batch_reader(lambda _: BATCH, program.batch)(0)
        before = activations(state.weights, program.config.model)
        for _ in range(4):
            state, _ = step(state, {}, batch, Controls(1e-2).as_arguments())
        after = activations(state.weights, program.config.model)
    return {name: np.sqrt(np.mean((after[name] - before[name]) ** 2)) for name in after}


def growth(*keys):
    narrow, wide = (sizes_after_four_steps(width, *keys) for width in (64, 512))
    return {name: float(wide[name] / narrow[name]) for name in wide}


@pytest.mark.slow
def test_activations_change_as_much_at_width_512_as_at_64():
    found = growth(MUP, "model.tie_embeddings=true")
    assert all(0.5 < ratio < 1.5 for ratio in found.values()), found


@pytest.mark.slow
def test_without_mup_they_grow_with_the_width():
    found = growth()
    assert min(found["scores"], found["attention"], found["mlp"]) > 4, found


@pytest.mark.parametrize(
    ("name", "matrix", "head"), [("adamw", 1 / 4, 1 / 4), ("muon", 1 / 2, 1 / 4)]
)
def test_rates_shrink_with_the_width_and_the_weight_decay_does_not(name, matrix, head):
    def update(*keys, gradient):
        config = load_config(None, ["model.width=8", "model.layers=1", f"optim.name={name}", *keys])
        table = {p: one for p, one in parameter_table(config.model).items() if p in expected}
        weights = {path: np.ones(one.shape, np.float32) for path, one in table.items()}
        optimizer = make_optimizer(config.optim, table)
        gradients = {path: gradient * weight for path, weight in weights.items()}
        return jax.jit(optimizer.update)(gradients, optimizer.init(weights), weights)[0]

    expected = {"embedding": 1, "layers.up": matrix, "head": head}
    mup, usual = update("model.mup_base_width=2", gradient=1), update(gradient=1)
    for path, rate in expected.items():
        np.testing.assert_allclose(mup[path] - 0.1, rate * (usual[path] - 0.1), rtol=1e-4)


@pytest.mark.parametrize(("norm", "offset"), [("rmsnorm", 0), ("rmsnorm1p", 1), ("layernorm", 0)])
def test_multipliers_go_into_the_norms_where_the_matrices_cannot_hold_them(norm, offset):
    keys = ["model.width=512", "model.tie_embeddings=true", "model.qk_norm=head"]
    table = parameter_table(load_config(None, [MUP, *keys, f"model.norm={norm}"]).model)
    gains = {path: one.mean + offset for path, one in table.items() if one.role == "scale"}
    scaled = {"final_norm": 1 / 8, "layers.query_norm": 1 / 2}  # a head of 128 is 4 x 32
    assert gains == dict.fromkeys(gains, 1) | scaled
    for path, one in table.items():
        assert one.multiplier == scaled.get(path.removesuffix("_bias"), 1)


def test_the_defaults_are_those_of_the_base_width():
    wide = load_config(None, ["model.mup_base_width=256", "model.width=4096"])
    base = load_config(None, ["model.width=256"])
    assert (wide.optim.lr, wide.model.init_std) == (base.optim.lr, base.model.init_std)
    with pytest.raises(slicewise.InputError, match="no rates for sgd"):
        load_config(None, [MUP, "optim.name=sgd"])


@pytest.mark.slow
def test_a_tied_model_exports_as_an_ordinary_llama():
    keys = ["model.mup_base_width=8", "model.tie_embeddings=true", "run.steps=3", "run.dir=run"]
    train(f"data.train={write_corpus()}", *keys)
    assert export("run", "out")["family"] == "llama"
    tokens, ordinary = BATCH.tokens[:1], slicewise.load("out")
    expected = slicewise.load("run").logits(tokens)
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"]
    np.testing.assert_allclose(ordinary.logits(tokens), expected, atol=1e-6)
