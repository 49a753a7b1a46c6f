"""The model learns what the user meant, or the run is refused."""

import json
from pathlib import Path

import pytest
from model_support import llama_tensors, write_chats, write_model
from support import column, datasets_of, resume, write_corpus
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

from slicewise import InputError
from slicewise.cli.app import app
from slicewise.data.corpus import tokenizer_for
from slicewise.intake.intent import check_intent
from slicewise.intake.request import resolve_run

CHAT = {"field": "messages", "chat_template": "simple"}
CHATS = ["data.train=a.jsonl", "data.field=messages", "data.chat_template=simple"]


def check(*keys):
    request = resolve_run(None, ["run.dir=run", *keys])
    check_intent(request.config, request.keys, request.base, tokenizer_for(request.config.data))
    return request.config


def write_tokenizer(path, letters, added=()):
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.add_special_tokens(["</s>", *added])
    tokenizer.save(path)
    return path


def test_a_large_vocabulary_is_not_trained_on_bytes_unasked():
    keys = ["model.preset=gpt2", f"data.train={write_corpus()}"]
    with pytest.raises(InputError, match=r"50,257.*set data\.tokenizer"):
        resume(*keys)
    for meant in ("data.tokenizer=bytes", "data.train=synthetic"):
        assert check(*keys, meant).model.vocab_size == 50257


def test_a_loaded_model_needs_data():
    with pytest.raises(InputError, match=r"nothing to be trained on; set data\.train"):
        resume(f"model.load={write_model()}")
    assert not Path("runs").exists()


def test_a_loaded_model_takes_added_tokens_and_no_other_tokenizer():
    keys = [f"model.load={write_model(tensors=llama_tensors())}", "data.train=stdlib"]
    write_tokenizer("base/tokenizer.json", "abc")
    added = write_tokenizer("added.json", "abc", ["<turn>"])
    assert check(*keys, f"data.tokenizer={added}").data.tokenizer == added
    for other in (write_tokenizer("other.json", "acb"), "bytes"):
        with pytest.raises(InputError, match="is not the one that base has learnt: token"):
            check(*keys, f"data.tokenizer={other}")


def test_the_length_holds_every_chat_unless_it_is_set_and_then_a_longer_one_is_refused():
    write_chats("a.jsonl", [("q", "a")] * 6 + [("q" * 200, "a" * 100)] + [("q", "a")] * 3)
    keys = [*CHATS, f"model.load={write_model()}", "data.batch_size=1", "run.dir=run"]
    with pytest.raises(InputError, match=r"a\.jsonl, line 7: .* Set data\.seq_len=3\d\d to hold"):
        resume(*keys, "data.seq_len=128")
    assert resume(*keys, "run.steps=2")["tokens"] == 2 * 384
    assert None not in column("run", "eval_loss")  # a fine-tune is watched from its start

    def evaluate(*options):
        words = ["eval", "base", "--data=a.jsonl", "--field=messages", "--chat-template=simple"]
        return CliRunner().invoke(app, [*words, *options, "--devices=1", "--json"])

    assert json.loads(evaluate().stdout)["tokens"] == 9 * 2 + 101
    assert "Set --seq-len=3" in evaluate("--seq-len=64").stderr


def test_trimming_keeps_only_whole_answers_with_all_that_came_before_them():
    write_chats("a.jsonl", [("q", "one", "q", "two" * 50), ("q" * 200, "three"), ("q", "four")])
    _, data = datasets_of("a.jsonl", eval="a.jsonl", seq_len=64, overlong="trim", **CHAT)
    batch = data.batch(range(data.rows))
    targets = bytes(32 if token == 256 else token for token in batch.targets[batch.loss_mask])
    assert sorted(targets.split()) == [b"four", b"one"]
