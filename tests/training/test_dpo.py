"""DPO as a run: against plain log-probabilities, on any layout, and over a resume."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from posttraining_support import SGD, assert_same_run, pairs, train, write_model, write_rows
from support import column, command_json, rows_of

from slicewise import InputError, load
from slicewise.data import row_packing
from slicewise.intake.resolve import resolve_config
from slicewise.training import pairs as batches

slow = pytest.mark.slow
METRICS = "reward_margin", "logprob_chosen", "eval_reward_margin"


def keys():
    data = write_rows("a.jsonl", pairs(16)), write_rows("b.jsonl", pairs(11, seed=2))
    return (
        *("objective.name=dpo", f"model.load={write_model()}", "data.chat_template=none", *SGD),
        *(f"data.train={data[0]}", f"data.eval={data[1]}", "run.steps=3"),
        "objective.sft_weight=0.3",
    )


def log_probs(name, rows):
    """[pairs, 2], from whole logits of one sequence to a row."""
    model, sides = load(name, dtype="float32", devices=1), ("chosen", "rejected")
    end = [258]  # </s>
    texts = [[*(row["prompt"] + row[side]).encode(), *end] for row in rows for side in sides]
    ids = np.array([one + [0] * (64 - len(one)) for one in texts])
    each = np.take_along_axis(jax.nn.log_softmax(model.logits(ids))[:, :-1], ids[:, 1:, None], 2)
    starts = [len(row["prompt"]) - 1 for row in rows for _ in sides]
    return np.reshape(
        [x[a : len(t) - 1].sum() for x, a, t in zip(each, starts, texts, strict=True)], (-1, 2)
    )


@slow
def test_evaluation_compares_every_held_out_pair_once_with_the_starting_model():
    train(*keys(), "lora.rank=2", "run.dir=run")
    rewards = 0.1 * (log_probs("run", pairs(11, seed=2)) - log_probs("base", pairs(11, seed=2)))
    margins, (first, *_, last) = rewards[:, 0] - rewards[:, 1], rows_of("run")
    assert np.abs(margins).min() > 1e-4
    assert (first["preference_loss"], first["reward_margin"]) == pytest.approx(
        (np.log(2), 0), abs=1e-5
    )
    assert last["eval_preference_loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), abs=1e-5)
    assert last["eval_reward_margin"] == pytest.approx(margins.mean(), abs=1e-5)
    assert last["eval_reward_accuracy"] == pytest.approx((margins > 0).mean())
    assert not Path("run/base-weights").exists()


@slow
def test_accumulation_the_mesh_and_the_length_of_rows_change_nothing(monkeypatch):
    own = keys()
    train(*own, "run.dir=one")
    layouts = {
        "data=2 tensor=2": ("optim.accumulate=2", "objective.reference=precomputed"),
        "context=2 pipeline=2": (),
    }
    for number, (mesh, more) in enumerate(layouts.items()):
        axes = [f"mesh.ici.{axis}" for axis in mesh.split()]
        train(*own, *axes, *more, f"run.dir=run{number}", devices=4)
        assert_same_run(f"run{number}", "one", *METRICS)
    monkeypatch.setattr(row_packing, "_LEAST_FLOPS", 0)
    train(*own, "run.dir=short")
    assert_same_run("short", "one", *METRICS)
    assert max(column("short", "length_share")) < 0.5 < min(column("one", "length_share"))


@slow
def test_the_reference_outlasts_its_source_in_a_resume_and_in_a_branch(monkeypatch):
    own = *keys(), "objective.reference=precomputed"
    train(*own, "run.dir=whole")
    train(*own, "run.dir=parts", "run.steps=1")
    write_model(seed=1)
    train("run.dir=parts", "run.steps=2")
    shutil.rmtree("base")
    monkeypatch.setattr(batches, "_of_reference", None)  # which has seen every pair by now
    train("run.fork=parts", "run.dir=branch", "run.steps=3")
    assert column("branch", "loss") == column("whole", "loss")
    shutil.rmtree("parts/base-weights")
    with pytest.raises(InputError, match="needs the weights that parts began with"):
        train("run.dir=parts", "run.steps=3")


@slow
def test_two_hosts_train_as_one_does():
    train(*keys(), "run.dir=one")
    own = *keys(), "objective.reference=precomputed"
    command_json("launch", "--hosts", 2, "--devices", 1, *own, "mesh.dcn.fsdp=2", "run.dir=two")
    assert_same_run("two", "one", *METRICS)


def test_its_defaults_give_way_to_the_users_keys():
    own = "objective.name=dpo", f"model.load={write_model()}"
    config = resolve_config(None, own)
    assert (config.optim.lr, config.run.epochs, config.objective.beta) == (3e-5, 1, 0.1)
    config = resolve_config(
        None, [*own, "optim.lr=0.1", "run.steps=5", "objective.loss_type=SimPO"]
    )
    assert (config.optim.lr, config.steps, config.objective.beta) == (0.1, 5, 2)
