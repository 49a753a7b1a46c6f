"""Distillation as a run: teachers that differ from their student, and the student's own samples."""

import json
import os
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from chat_support import answer, user
from posttraining_support import SGD, assert_same_run, pairs, train, write_model, write_rows
from support import assert_close, column

from slicewise import InputError, load
from slicewise.intake.resolve import resolve_config
from slicewise.spec.objectives import class_of
from slicewise.training.distill import _compare
from slicewise.training.program import Program
from slicewise.training.state import describe_frozen

slow = pytest.mark.slow
TEACHER = ("objective.name=distill", "objective.teacher=teacher")


def keys(rows=None, vocab=280):
    rows = rows or [{"messages": [user(row["prompt"]), answer(row["chosen"])]} for row in pairs(24)]
    write_model("teacher", "qwen3", width=24, vocab=vocab, seed=1, dtype=ml_dtypes.bfloat16)
    data = f"data.train={write_rows('a.jsonl', rows)}", f"data.field={next(iter(rows[0]))}"
    return *TEACHER, f"model.load={write_model()}", *data, "data.seq_len=80", *SGD, "run.steps=2"


def test_a_students_own_padding_counts_against_it_as_in_the_whole_divergence():
    student, teacher = np.random.default_rng(0).normal(size=(2, 5, 9)).astype(np.float32)
    log_t, targets = jax.nn.log_softmax(teacher[:, :6] / 2), np.zeros(5, int)
    expected = (np.exp(log_t) * (log_t - jax.nn.log_softmax(student / 2)[:, :6])).sum(-1)
    assert_close(_compare(student, teacher[:, :6], targets, 0, 2)["divergence"], expected)


def test_the_teacher_stays_in_bf16_and_sharded_and_lends_a_new_student_its_tokenizer():
    keys()
    config = resolve_config(None, [*TEACHER, "compute.dtype=float32"])
    assert config.objective.teacher == config.data.tokenizer == os.path.abspath("teacher")
    up = describe_frozen(Program.on(config, jax.devices()[:4]))["teacher"]["layers.up"]
    assert up.dtype.itemsize == 2 and np.prod(up.sharding.shard_shape(up.shape)) == up.size // 4


@pytest.mark.parametrize(("field", "is_text"), [("question", 0), ("chat", 0), ("content", 1)])
def test_the_student_answers_prompts_and_chats_and_goes_on_from_any_other_text(field, is_text):
    config = resolve_config(None, [*TEACHER, "objective.on_policy=true", f"data.field={field}"])
    assert (not class_of(config, "records")) == is_text


def test_another_vocabulary_and_what_sampling_cannot_use_are_refused_before_any_work():
    own = *keys(), "run.dir=run"
    with pytest.raises(InputError, match="distill does not support the mesh's context axis"):
        train(*own, "objective.on_policy=true", "mesh.ici.context=2", devices=2)
    with pytest.raises(InputError, match=r"token 257 is '<s>' to it and nothing to the student"):
        train(*TEACHER, "data.tokenizer=bytes", "run.dir=run")
    file = Path("teacher/tokenizer.json")
    file.write_text(file.read_text().replace("<call>", "<tool>"))
    with pytest.raises(InputError, match=r"another vocabulary.*'<tool>' to it and '<call>' to"):
        train(*own)
    assert not Path("run").exists()


@slow
def test_the_loss_is_that_of_whole_logits_with_a_padded_teacher_and_a_share_of_the_plain_one():
    rows = [{"text": " and more.", "prompt": "Some text,"}] * 2
    own = *keys(rows), "data.prompt_field=prompt", "data.chat_template=none", "run.steps=1"
    train(*own, "objective.lm_weight=0.25", "lora.rank=2", "run.dir=run")
    ids = np.array([[*b"Some text, and more.", 258]])
    student, teacher = (
        jax.nn.log_softmax(load(name, dtype="float32", devices=1).logits(ids)[0, 9:-1, :272])
        for name in ("base", "teacher")
    )
    divergence = (np.exp(teacher) * (teacher - student)).sum(-1).mean()
    nats = -student[np.arange(len(student)), ids[0, 10:]].mean()
    expected = np.array([0.75 * divergence + 0.25 * nats, divergence, nats])
    first = [column("run", name)[0] for name in ("loss", "divergence", "cross_entropy")]
    assert first == pytest.approx(expected, abs=1e-5)


@slow
def test_accumulation_and_the_mesh_change_neither_its_samples_nor_their_loss():
    own = *keys(), "objective.on_policy=true", "objective.max_tokens=6", "objective.beta=0.5"
    train(*own, "run.dir=one")
    train(*own, "mesh.ici.tensor=2", "optim.accumulate=2", "run.dir=many", devices=4)
    assert_same_run("many", "one")


@slow
def test_its_own_samples_follow_each_prompt_and_a_resume_draws_the_same(monkeypatch):
    from slicewise.training.distill import OwnSamples

    seen, read = [], OwnSamples.read
    monkeypatch.setattr(OwnSamples, "read", lambda *given: seen.append(read(*given)) or seen[-1])
    own = (
        *keys([{"content": "abcdefgh"}] * 99),
        "objective.on_policy=true",
        "objective.max_tokens=6",
    )
    train(*own, "run.dir=whole")
    first = seen[0]
    prompts = first.tokens[(first.segments > 0) & ~first.loss_mask]
    assert {*prompts} <= {*b"abcdefgh", 258} and 8 <= first.loss_mask.sum() <= 8 * 6
    assert len({*first.targets[first.loss_mask]}) > 20
    train(*own, "run.dir=parts", "run.steps=1")
    train("run.dir=parts", "run.steps=2")
    assert column("parts", "loss") == column("whole", "loss")
    assert json.loads(Path("parts/run.json").read_text())["frozen"].keys() == {"teacher"}
