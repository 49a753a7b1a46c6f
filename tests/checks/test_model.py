"""The model's checks against faults that were put in, and against right models that look wrong."""

from pathlib import Path

import jax
import pytest
from support import TINY, train, use_example

from slicewise.checks import model
from slicewise.checks.cut import cut_program, laid_out
from slicewise.checks.verdicts import attempt
from slicewise.data.tokenizer import Bytes
from slicewise.extend import Batches, Mean, register_objective
from slicewise.intake.request import resolve_run
from slicewise.ops import attention
from slicewise.spec.plugins import load_plugin
from slicewise.training.executables import start_compiling

LATER, DOCUMENTS, ROWS = "later tokens", "other documents", "other rows"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def plugins(own_plugins):
    load_plugin(str(Path(__file__).with_name("trial_plugins.py")))


def cut(*keys, devices=1, base=TINY):
    found = jax.devices()[:devices]
    config, shape, _ = laid_out(resolve_run(None, [*base, *keys]), found)
    return config, cut_program(config, shape, found)


def failures(checks):
    return {check.name: check.detail for check in checks if not check.passed}


@pytest.mark.parametrize(
    ("block", "check", "keys"),
    [
        ("faint", LATER, []),
        ("mixes", DOCUMENTS, []),
        pytest.param("batch_norm", ROWS, [], marks=slow),
        pytest.param("shut", LATER, [], marks=slow),
        pytest.param("detached", LATER, [], marks=slow),
        pytest.param("evaluated", LATER, [], marks=slow),
        pytest.param("deep", LATER, ["model.layers=40"], marks=slow),
        pytest.param("seam", LATER, ["data.seq_len=128"], marks=slow),
        pytest.param("far", LATER, ["data.seq_len=1024"], marks=slow),
    ],
)
def test_a_leak_fails_its_own_check_and_names_its_block(block, check, keys):
    failed = failures(model.check_leaks(*cut(f"model.attention_block={block}", *keys)))
    assert list(failed) == [check]
    assert f"the block {block}," in failed[check] and "the block mlp" not in failed[check]


@slow
def test_rounding_in_a_block_that_subtracts_what_it_must_not_see_is_no_leak():
    both = cut("model.attention_block=running_sum", "data.seq_len=256", "model.layers=1")
    assert not failures(model.check_leaks(*both) + model.check_decoding(*both))


@slow
def test_documents_that_share_an_experts_capacity_are_no_leak():
    made = cut("model.experts=4", "model.capacity_factor=0.5", "model.layers=1")
    assert not failures(model.check_leaks(*made))


def test_a_block_that_mixes_tokens_with_no_state_fails_decoding():
    failed = failures(model.check_decoding(*cut("model.layer_kinds=[attention, stateless]")))
    assert "the block stateless, in layer 1" in failed["decoding"]


@slow
def test_a_window_that_training_ignores_fails_decoding(monkeypatch):
    monkeypatch.setattr(attention.Scoring, "visible", lambda self, distance: distance >= 0)
    made = cut("model.window=4096", "compute.attention=blocked")
    assert "logits are off" in failures(model.check_decoding(*made))["decoding"]


@slow
@pytest.mark.parametrize(("name", "devices"), [("centred", 2), ("mean_of_means", 1)])
def test_an_objective_whose_examples_interact_fails_the_mesh(name, devices):
    _, program = cut(f"objective.name={name}", "model.layers=1", devices=devices)
    assert f"the objective {name}" in failures(model.check_mesh(program, Bytes()))["mesh"]


@slow
def test_stripes_that_are_put_together_wrongly_fail_the_mesh(monkeypatch):
    whole = attention.whole_keys
    monkeypatch.setattr(attention, "whole_keys", lambda x, split: whole(1.01 * x, split))
    _, program = cut("mesh.ici.context=2", "model.layers=1", devices=2)
    assert "ici.context=2" in failures(model.check_mesh(program, Bytes()))["mesh"]


@pytest.mark.parametrize("key", ["model.mlp_block", "objective.name", "optim.name"])
def test_a_plugin_that_raises_is_named_with_its_line(key):
    _, program = cut(f"{key}=raises")
    (check,) = attempt("step", lambda: model.check_step(program, Bytes(), start_compiling(program)))
    kind = {"model.mlp_block": "block", "objective.name": "objective"}.get(key, "optimizer")
    assert not check.passed
    assert check.detail.startswith(f"the {kind} raises (trial_plugins.py, line ")


@slow
def test_the_examples_pass_with_experts_in_8_bits():
    for name in ("short_conv", "dropout_mlp", "label_smoothing", "plugin/slicewise_example_plugin"):
        use_example(name)
    config, program = cut(
        *("model.layer_kinds=[conv+drop, gated_attention]", "objective.name=smoothed"),
        *("model.experts=4", "model.experts_every=2", "compute.dtype=bfloat16"),
        *("compute.quantize=fp8", "optim.accumulate=2"),
        devices=2,
    )
    found = model.check_leaks(config, program) + model.check_decoding(config, program)
    assert not failures(found + model.check_mesh(program, Bytes()))


@slow
def test_adapters_a_teacher_and_batches_of_pairs_are_tested_with_no_weights_read():
    class Pairs(Batches):
        @classmethod
        def example(cls, config):
            return jax.tree.map(lambda row: row[None].repeat(2, 0), super().example(config))

        def read(self, examples, model):
            rows = self.rows([2 * n + side for n in examples for side in (0, 1)])
            return jax.tree.map(lambda x: x.reshape(len(examples), 2, -1), rows)

    def distil(model, batch, options):
        gap = model(batch).log_probs() - model.frozen["teacher"](batch).log_probs()
        return {"loss": Mean.of(gap**2, batch.loss_mask)}

    train("run.dir=base", "run.steps=1", "data.train=synthetic")
    for file in Path("base/checkpoints/1/weights").rglob("*"):
        if file.is_file():
            file.unlink()
    teacher = {"teacher": "base/checkpoints/1"}
    register_objective("distil", distil, batches=Pairs, frozen=lambda config: teacher)
    keys = ("model.load=base", "lora.rank=2", "objective.name=distil", "mesh.ici.pipeline=2")
    _, program = cut(*keys, devices=2, base=[])
    assert not failures(model.check_mesh(program, Bytes()))
