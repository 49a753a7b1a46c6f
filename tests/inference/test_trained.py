from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import plain_model
import pytest
from chat_support import chat_tokenizer, message, turns, user
from support import (
    TINY,
    assert_close,
    mesh_of,
    on_mesh,
    random_weights,
    span_of,
    train,
    write_corpus,
)
from typer.testing import CliRunner

import slicewise
from slicewise import InputError, load
from slicewise.cli.app import app
from slicewise.data.chat import with_template
from slicewise.data.datasets import EvalSet
from slicewise.data.tokenizer import Bytes
from slicewise.inference import sampling
from slicewise.inference.evaluation import evaluate
from slicewise.inference.sampling import Continuation
from slicewise.inference.trained import Model
from slicewise.spec.config_file import load_config


def random_model(*keys, **degrees):
    config = load_config(None, [*TINY, "compute.attention=blocked", "model.kv_heads=2", *keys])
    mesh = mesh_of(**degrees)
    weights, _ = on_mesh(mesh, config.model, random_weights(config.model), ())
    return Model(weights, config.model, config.context, config.compute, Bytes(), mesh)


def plain_logits(model, tokens):
    shape = model._shape
    return np.asarray(
        jax.jit(plain_model.logits, static_argnums=2)(
            random_weights(shape), np.array(tokens), shape
        )
    )


def test_logits_match_the_plain_model():
    model, tokens = random_model(fsdp=2), np.arange(200)
    assert_close(model.logits([tokens])[0], plain_logits(model, tokens))


@pytest.mark.parametrize(
    ("keys", "degrees"),
    [
        ("model.positions=rope", {}),
        ("model.positions=learned model.smear=true model.bigram_rows=99", {"fsdp": 2, "tensor": 2}),
    ],
)
def test_greedy_sampling_with_the_cache_matches_reading_everything_again(keys, degrees):
    model = random_model(*keys.split(), "data.seq_len=64", **degrees)
    new = model.generate("Hello", max_tokens=30, temperature=0)["token_ids"]
    assert len(new) == 30
    assert plain_logits(model, [*b"Hello", *new])[4:-1].argmax(-1).tolist() == new


def test_sampling_goes_on_past_the_context_from_its_later_half():
    model, prompt = random_model(), b"fills a context."
    new = model.generate(prompt.decode(), max_tokens=10, temperature=0)["token_ids"]
    assert new[0] == model.logits([list(prompt)])[0, -1].argmax()
    assert model.logits([[*prompt[-7:], *new[:9]]])[0, 7:].argmax(-1).tolist() == new[1:]


def test_a_short_prompt_is_not_cut_when_another_in_its_batch_fills_the_context():
    model, options = random_model(), {"max_tokens": 5, "temperature": 0}
    batch = model.generate(["fills a context.", "eleven long"], **options)
    assert batch[1]["token_ids"] == model.generate([*b"eleven long"], **options)["token_ids"]


@pytest.mark.parametrize("prompt", ["a" * 17, [97] * 17, ["a", "a" * 17], [user("a" * 5)]])
def test_a_prompt_that_is_longer_than_the_context_is_refused(prompt):
    model = replace(random_model(), _tokenizer=with_template(Bytes(), "simple"))
    with pytest.raises(InputError, match=r"has (17|24) tokens, .* holds 16; shorten it"):
        model.generate(prompt)


def prompts_read(monkeypatch, tokenizer, prompt):
    """The tokens that sampling starts from, and the result of drawing "a" again and again."""
    seen = []

    def sample(self, prompts, count, choice):
        seen.extend(prompts)
        return [[97]] * count

    monkeypatch.setattr(sampling.Sampler, "sample", sample)
    model = replace(random_model("model.vocab_size=300", "data.seq_len=64"), _tokenizer=tokenizer)
    result = model.generate(prompt, max_tokens=3 if isinstance(prompt, str) else 99)
    return seen[0], result


def test_a_chat_is_read_as_in_training_and_its_answer_ends_with_the_context(monkeypatch):
    tokenizer = chat_tokenizer(turns(only="m.role != 'developer'"))
    go, end = map(tokenizer.model.token_to_id, ("<go>", "<end>"))
    ids, result = prompts_read(monkeypatch, tokenizer, [message("developer", "S"), user("<end>")])
    assert ids == [go, *b"system:S", end, go, *b"user:<end>", end, go, *b"assistant:"]
    assert (len(ids) + len(result["token_ids"]), result["stopped"]) == (65, "length")


def test_a_system_message_that_the_template_drops_is_refused(monkeypatch):
    tokenizer = chat_tokenizer(turns(only="m.role in ('user', 'assistant')"))
    with pytest.raises(InputError, match=r"would drop the text of message 1 \(system\)"):
        prompts_read(monkeypatch, tokenizer, [message("system", "S"), user()])


@pytest.mark.parametrize("prompt", ["Q", "<s>Q"])
def test_a_prompt_has_one_start_token(prompt, monkeypatch):
    tokenizer = chat_tokenizer("")
    tokenizer.start = [tokenizer.model.token_to_id("<s>")]
    assert prompts_read(monkeypatch, tokenizer, prompt)[0] == [*tokenizer.start, *b"Q"]


def test_a_short_context_gives_a_sample_in_training_and_refuses_a_longer_prompt(capsys):
    keys = ["run.dir=run", f"data.train={write_corpus()}", "run.steps=1", "data.seq_len=4"]
    slicewise.train(None, [*TINY, *keys], devices=1)
    assert "Sample" in "".join(capsys.readouterr())

    refused = CliRunner().invoke(app, ["generate", "run", "--prompt", "five!", "--devices", "1"])
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert "the prompt has 5 tokens" in refused.stderr


def test_sampling_follows_the_softmax_at_its_temperature():
    model = random_model()
    expected = np.asarray(jax.nn.softmax(model.logits([[97]])[0, 0] / 0.3))
    draws = [
        model.generate("a", max_tokens=1, temperature=0.3, seed=s)["token_ids"] for s in range(400)
    ]
    likeliest = Counter(map(tuple, draws))[(expected.argmax(),)]
    assert likeliest / 400 == pytest.approx(expected.max(), abs=0.06)
    assert model.generate("a", seed=1)["token_ids"] == model.generate("a", seed=1)["token_ids"]


def test_sampling_never_draws_a_token_that_the_tokenizer_lacks():
    assert max(random_model("model.vocab_size=5000").generate("", temperature=5)["token_ids"]) < 256


def test_a_model_recites_its_document_and_stops_at_its_end():
    Path("a.jsonl").write_text('{"text": "abcdefgh"}\n' * 200)
    train("run.dir=run", "data.train=a.jsonl", "run.steps=60", "optim.lr=1e-2")
    assert load("run").generate("abc", temperature=0)["text"] == "defgh"


@pytest.mark.parametrize(("rows", "degrees"), [(1, {}), (4, {"fsdp": 4})])
def test_evaluation_counts_each_token_once_whatever_the_batch(rows, degrees):
    model, documents = random_model(**degrees), np.arange(80).reshape(5, 16)
    with jax.set_mesh(model._mesh):
        data = EvalSet([span_of(documents)], 16)
        result = evaluate(model._weights, data, rows, model._shape, model._compute, model._mesh)
    scores = jax.nn.log_softmax(model.logits(documents))[:, :-1]
    nats = -np.take_along_axis(np.asarray(scores), documents[:, 1:, None], -1).sum()
    expected = {"loss": nats / 75, "tokens": 75, "bits_per_byte": nats / np.log(2) / 80}
    assert result.pop("sources") == {"": pytest.approx(expected)}
    assert result == pytest.approx(expected)


@pytest.mark.parametrize("ids", [[1, 2], [[0.5]], [[257]], [[-1]]])
def test_bad_token_ids_are_refused(ids):
    with pytest.raises(InputError, match="token"):
        random_model().logits(ids)


def test_a_mixtures_loss_is_its_parts_losses_averaged_by_weight():
    model, spans = random_model(), [span_of([range(40)]), span_of([range(50, 55)])]

    def loss(*arguments):
        with jax.set_mesh(model._mesh):
            data = EvalSet(*arguments)
            return evaluate(model._weights, data, 1, model._shape, model._compute, model._mesh)[
                "loss"
            ]

    expected = 0.25 * loss(spans[:1], 16) + 0.75 * loss(spans[1:], 16)
    assert loss(spans, 16, [0.25, 0.75], ["a", "b"]) == pytest.approx(expected)


def test_a_window_holds_in_the_cache_and_a_batch_samples_as_its_rows_do_alone():
    model = random_model("model.window=5", "model.window_pattern=LG", "data.seq_len=512")
    prompts = ["Hello", "a prompt that is longer than one chunk " * 2, "x"]
    batch = model.generate(prompts, max_tokens=12, temperature=0)
    for prompt, result in zip(prompts, batch, strict=True):
        ids = [*prompt.encode(), *result["token_ids"]]
        scores = model.logits([ids + [0] * (96 - len(ids))])[0, len(prompt) - 1 : len(ids) - 1]
        assert scores.argmax(-1).tolist() == result["token_ids"]
    assert [result["stopped"] for result in batch] == ["length"] * 3


def test_prompts_of_other_lengths_and_other_settings_compile_nothing_new():
    model = random_model("data.seq_len=512")
    model.generate("a", max_tokens=3, top_k=3)
    before = sampling._forward._cache_size(), sampling._sample._cache_size()
    for length in (2, 17, 64, 65, 150):
        model.generate(
            "a" * length, max_tokens=1 + length // 4, top_p=0.5, temperature=length, seed=1
        )
    assert (sampling._forward._cache_size(), sampling._sample._cache_size()) == before


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(2, 1, 2), (5, 0.75, 3), (2, 0.55, 1), (5, 0.01, 1)]
)
def test_top_k_and_then_top_p_keep_the_likeliest_tokens(top_k, top_p, kept):
    chances = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
    choice = sampling.SamplingParams(1.0, top_k, float(top_p), np.uint32(0))
    draws = sampling._sample(choice, 5, False, True, np.log([chances] * 4000), 0)
    expected = np.where(chances >= np.sort(chances)[-kept], chances, 0)
    assert np.bincount(draws[:, 0], minlength=5) / 4000 == pytest.approx(
        expected / expected.sum(), rel=0.15
    )


def test_streamed_text_has_no_half_character_and_no_start_of_a_stop():
    row, shown = Continuation(Bytes(), [97], [256], ["END"], 99), []
    for token in "né EN ENDx".encode():
        if not row.stopped:
            row.add(token)
            shown.append(row.fresh_text())
    assert shown == ["n", "", "é", " ", "", "", "EN ", "", "", ""]
    assert (row.text, row.stopped) == ("né EN ", "stop")
