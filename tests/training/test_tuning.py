import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from model_support import export, llama_tensors, write_chats, write_model
from support import assert_close, column, corpus_of, rows_of, saved_weights, write_corpus
from typer.testing import CliRunner

import slicewise
from slicewise.cli.app import app
from slicewise.data.held_out import held_documents
from slicewise.intake.resolve import resolve_config
from slicewise.training.executables import compile_train_step
from slicewise.training.program import Program

CHAT = {"field": "messages", "chat_template": "simple"}
LORA = ["lora.rank=2", "data.field=messages", "data.chat_template=simple", "data.train=a.jsonl"]


def tune(*keys, devices=1, config=None):
    usual = [
        "model.load=base",
        "data.seq_len=32",
        "compute.dtype=float32",
        "optim.schedule=constant",
    ]
    return slicewise.train(config, [*usual * (not config), *keys], devices=devices, quiet=True)


@pytest.fixture(autouse=True)
def inputs():
    write_model()
    write_chats("a.jsonl", [(f"{n}?", "yes" if n % 2 else "no") for n in range(40)])


def command(*arguments, **options):
    result = CliRunner().invoke(
        app, [*arguments, "--devices", "1"], catch_exceptions=False, **options
    )
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_lora_saves_only_adapters_resumes_exactly_and_needs_its_own_base():
    keys = [*LORA, "optim.lr=0.03"]
    result = tune(*keys, "run.dir=whole", "run.steps=6")
    tune(*keys, "run.dir=parts", "run.steps=3")
    tune("run.steps=6", config="parts/config.yaml")
    assert column("parts", "loss") == column("whole", "loss")
    assert column("whole", "loss")[-1] < column("whole", "loss")[0] - 0.3
    for item in ("weights", "optimizer"):
        names = Path("whole/checkpoints/6", item, "_METADATA").read_text()
        assert (
            "layers.up_lora_a" in names and "embedding" not in names and "layers.up'" not in names
        )
    assert np.array_equal(saved_weights("whole")["head"], llama_tensors()["lm_head.weight"])

    # Merged for inference, the adapters give the loss that they gave in training.
    ((held, _),) = held_documents(corpus_of("a.jsonl", **CHAT).spans[0].store)
    Path("held.jsonl").write_text(Path("a.jsonl").read_text().splitlines()[held])
    evaluated = command("eval", "whole", "--data", "held.jsonl", "--dtype", "float32", "--json")
    assert json.loads(evaluated)["loss"] == pytest.approx(result["eval_loss"], abs=1e-5)
    said = command("generate", "whole", "--chat", "--max-tokens", "3", input="1?\n\n2?\n")
    assert said.count("\n") >= 2

    Path("own.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    with pytest.raises(slicewise.InputError, match=r"own\.jinja \(was simple\)"):
        tune("data.chat_template=own.jinja", config="parts/config.yaml")
    write_model(rope_theta=77)
    assert "can't hold model.rope_theta" in export("whole", "out", "--adapter", code=2)

    write_model(tensors=llama_tensors(seed=1))
    for use in (lambda: slicewise.load("whole"), lambda: tune(*keys, "run.dir=whole")):
        with pytest.raises(slicewise.InputError, match="has other weights"):
            use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "for chats, set --field=messages"),
        (["--field=messages"], "set --chat-template=simple"),
        (["--chat-template=absent"], "--chat-template=absent should be"),
    ],
)
def test_eval_names_its_own_options(options, message):
    assert message in CliRunner().invoke(app, ["eval", "base", "--data=a.jsonl", *options]).stderr


@pytest.mark.slow
def test_the_data_decides_whether_logits_are_skipped_which_changes_no_loss():
    Path("b.jsonl").write_text(Path("a.jsonl").read_text().replace('"messages"', '"talk"'))
    keys = ["data.train=b.jsonl", "data.field=talk", "data.chat_template=simple", "run.steps=3"]
    skipping = tune(*keys, "run.dir=auto")
    plain = tune(*keys, "run.dir=off", "compute.skip_untrained=false")
    for run, skips in (("auto", True), ("off", False)):
        assert json.loads(Path(run, "run.json").read_text())["compute"]["skip_untrained"] is skips
    assert column("auto", "grad_norm") == pytest.approx(column("off", "grad_norm"), rel=1e-5)
    assert skipping["eval_loss"] == pytest.approx(plain["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_lora_on_a_mesh_matches_one_device():
    keys = [*LORA, "run.steps=3", "optim.name=sgd", "optim.lr=0.5"]
    tune(*keys, "run.dir=one")
    tune(
        *keys, "run.dir=many", "mesh.slices=2", "mesh.ici.tensor=2", "optim.accumulate=2", devices=8
    )
    assert column("many", "grad_norm") == pytest.approx(column("one", "grad_norm"), abs=1e-4)
    assert_close(saved_weights("many"), saved_weights("one"))


@pytest.mark.slow
def test_lora_computes_no_gradient_for_a_frozen_matrix():
    def products(*keys):
        config = resolve_config(None, ["model.load=base", "compute.dtype=float32", *keys])
        text = compile_train_step(Program.on(config, jax.devices()[:1])).as_text()
        return [line for line in text.splitlines() if " dot(" in line]

    head_or_mlp = ("= f32[257,32]", "= f32[32,96]")
    assert all(any(shape in line for line in products()) for shape in head_or_mlp)
    assert not [line for line in products("lora.rank=2") if any(s in line for s in head_or_mlp)]


@pytest.mark.slow
def test_continued_pretraining_starts_from_a_model_or_a_run_and_outlives_its_base():
    data = f"data.train={write_corpus()}"
    tune(data, "run.dir=first", "run.steps=2", "optim.lr=1e-12")
    assert_close(saved_weights("first"), jax.device_get(slicewise.load("base")._weights))
    shutil.rmtree("base")
    last = tune("run.steps=4", "optim.lr=1e-2", config="first/config.yaml")
    assert len(rows_of("first")) == 4
    again = tune(data, "model.load=first", "run.dir=second", "run.steps=1", "optim.lr=1e-12")
    assert again["eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-5)
