"""What can't be made again is kept: the best checkpoint, the good ones, and a LoRA run's base."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from faults import before_steps
from model_support import export, llama_tensors, write_model
from support import (
    TINY,
    column,
    contents,
    resume,
    rows_of,
    saved_steps,
    saved_weights,
    train,
    write_corpus,
)
from typer.testing import CliRunner

import slicewise
from slicewise import InputError, RunError
from slicewise.cli.app import app

RUN = ["run.dir=run", "data.train=corpus.jsonl", "optim.schedule=constant"]
LORA = ["run.dir=lora", "lora.rank=2", "data.train=corpus.jsonl", "compute.dtype=float32"]


@pytest.fixture(autouse=True)
def corpus():
    write_corpus(documents=400)


def test_a_run_that_overfits_keeps_its_best_checkpoint_and_offers_that():
    Path("a.txt").write_text("abcdefgh" * 20)
    Path("b.txt").write_text("hgfedcba" * 20)
    keys = ["run.dir=run", "data.train=a.txt", "data.eval=b.txt", "run.steps=60", "optim.lr=0.02"]
    words = ["train", *TINY, *keys, "eval.every=2", "checkpoint.every=10", "--devices", "1"]
    said = CliRunner().invoke(app, words).stdout
    losses = {row["step"]: row["eval_loss"] for row in rows_of("run") if "eval_loss" in row}
    best = min(losses, key=losses.get)
    assert losses[best] < losses[60] - 0.5
    assert saved_steps() == [best, 40, 50, 60]
    assert f"export run/checkpoints/{best} DIR" in said and "Train longer" not in said
    assert resume("run.dir=run", "run.steps=70")["best_step"] == best


def test_a_blow_up_to_a_finite_loss_fails_and_keeps_the_good_checkpoints(monkeypatch):
    def spoil(call, state):
        head = state.weights["head"] * (-100 if call == 21 else 1)
        return state._replace(weights=state.weights | {"head": head})

    train(*RUN, "run.dir=whole", "run.steps=40")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="checkpoint is step 18"):
        before_steps(patch.setattr, spoil)
        train(*RUN, "run.steps=40", "checkpoint.every=2")
    assert np.isfinite(column("run", "loss")).all()
    assert saved_steps() == [16, 18]  # 14 made room for 20, before anything was wrong
    assert Path("run/checkpoints/40.diverged").is_dir()
    resume("run.dir=run")
    assert column("run", "loss") == column("whole", "loss")


def test_after_a_nan_the_last_good_checkpoint_can_be_trained_on():
    train(*RUN, "run.steps=6", "checkpoint.every=1", "checkpoint.keep=1")
    with pytest.raises(RunError, match="the last good checkpoint is step 6"):
        resume("run.dir=run", "run.steps=30", "optim.lr=1e30")
    assert resume("run.dir=run", "optim.lr=1e-3")["eval_loss"] < column("run", "loss")[0]


@pytest.mark.slow
def test_a_lora_run_keeps_its_base_whatever_becomes_of_that_run():
    train(*RUN, "run.steps=2")
    before = contents("run")
    resume(*LORA, "model.load=run", "run.steps=2")
    resume(*LORA, "model.load=lora", "run.dir=second", "run.steps=1")
    assert contents("run") == before
    weights, second = saved_weights("lora"), saved_weights("second")
    shutil.rmtree("run/checkpoints")
    train(*RUN, "run.steps=2", "optim.lr=0.1")
    np.testing.assert_equal(saved_weights("lora"), weights)
    with pytest.raises(InputError, match=r"complete, and model\.load=run has other weights"):
        resume(*LORA, "model.load=run", "run.steps=2")
    shutil.rmtree("run")
    assert resume("run.dir=lora", "run.steps=3")["steps"] == 3
    shutil.rmtree("lora")
    np.testing.assert_equal(saved_weights("second"), second)


@pytest.mark.slow
def test_a_fine_tune_is_not_resumed_as_if_from_another_run():
    for seed in (0, 1):
        train(*RUN, f"run.dir=base{seed}", f"run.seed={seed}", "run.steps=1")
    train(*RUN, "model.load=base0", "run.steps=1")
    with pytest.raises(InputError, match=r"model\.load=base1 has other weights"):
        resume("run.dir=run", "model.load=base1", "run.steps=2")
    shutil.copytree("base0", "copy")
    resume("run.dir=copy", "run.steps=2")
    for other in ("copy", "copy/checkpoints/2"):
        with pytest.raises(InputError, match="has other weights"):
            resume("run.dir=run", f"model.load={other}", "run.steps=2")
    with pytest.raises(InputError, match="does not exist"):
        resume("run.dir=run", "model.load=./mistyped", "run.steps=2")
    shutil.move("base0", "moved")
    assert resume("run.dir=run", "model.load=moved", "run.steps=2")["steps"] == 2


def test_one_changed_weight_anywhere_makes_another_base():
    write_model(tensors=(tensors := llama_tensors()))
    resume(*LORA, "model.load=base", "run.steps=1")
    shutil.copytree("base", "copy")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1e-3
    write_model(tensors=tensors)
    for use in (lambda: slicewise.load("lora"), lambda: resume("run.dir=lora", "run.steps=2")):
        with pytest.raises(InputError, match="has other weights"):
            use()
    assert "has other weights" in export("lora", "out", "--adapter", code=2)
    assert resume("run.dir=lora", "model.load=copy", "run.steps=2")["steps"] == 2
