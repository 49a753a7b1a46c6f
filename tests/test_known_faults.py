"""Faults that users have reported in other trainers, where no other test has that input."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from model_support import export, llama_tensors, write_model
from support import (
    TINY,
    assert_close,
    column,
    command_json,
    prose,
    saved_weights,
    train,
    write_corpus,
)

import slicewise

FOUR_EXPERTS = ["model.experts=4", "model.balance_loss=0.5", "data.batch_size=4"]
# Adam and clipping would hide a gradient's scale. At this rate the gradient outweighs the weight.
ONE_SGD_STEP = [
    *("run.steps=1", "optim.name=sgd", "optim.lr=100", "optim.schedule=constant"),
    *("optim.clip_norm=0", "optim.weight_decay=0"),
]


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """The keys of a run with experts, and its folder after one step on one device."""
    folder = tmp_path_factory.mktemp("sparse")
    data = f"data.train={write_corpus(folder / 'corpus.jsonl')}", f"data.cache={folder}"
    keys = [*FOUR_EXPERTS, *ONE_SGD_STEP, *data]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLICEWISE_CACHE", str(folder))
        train(*keys, f"run.dir={folder / 'run'}")
    return keys, folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    ["optim.accumulate=4"]
    + [f"mesh.ici.{axis}=2" for axis in ("pipeline", "expert", "context", "tensor")],
)
def test_splitting_four_rows_scales_no_gradient_and_no_balance_loss(sparse, split):
    keys, whole = sparse
    train(*keys, split, "run.dir=split", devices=2 if split.startswith("mesh") else 1)
    for key in ("loss", "balance_loss", "grad_norm"):
        assert column("split", key) == pytest.approx(column(whole, key), rel=1e-5)
    assert_close(saved_weights("split"), saved_weights(whole))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_8_bits_work_with_experts_lora_and_export_at_once(sparse, mode):
    keys = [f"model.load={sparse[1]}", f"data.train={write_corpus()}", "run.dir=tuned"]
    train(*keys, f"compute.quantize={mode}", "lora.rank=2", "optim.lr=0.1", "run.steps=2")
    export("tuned", "merged")
    base, tuned, merged = (
        slicewise.load(model, devices=1).logits([range(9)])
        for model in (sparse[1], "tuned", "merged")
    )
    assert_close(merged, tuned, 1e-4)
    assert not np.allclose(tuned, base, atol=1e-2)


def test_a_second_resume_goes_on_as_the_first():
    keys = [f"data.train={write_corpus()}", "optim.schedule=constant", "optim.warmup_steps=1"]
    train(*keys, "run.dir=whole", "run.steps=6")
    for steps in (2, 4, 6):
        train(*keys, "run.dir=parts", f"run.steps={steps}")
    assert column("parts", "loss") == column("whole", "loss")
    assert_close(saved_weights("parts"), saved_weights("whole"), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 1])
def test_two_hosts_evaluate_each_token_of_an_uneven_set_once(rows):
    texts = [prose(20, seed).encode("ascii", "ignore")[:15] for seed in range(rows)]
    Path("val.jsonl").write_text("".join(json.dumps({"text": t.decode()}) + "\n" for t in texts))
    keys = [*TINY, f"data.train={write_corpus()}", "data.eval=val.jsonl", "data.batch_size=4"]
    result = command_json("launch", "--hosts", 2, *keys, "run.dir=run", "run.steps=2")
    ids = np.array([[*text, 256] for text in texts])
    scores = jax.nn.log_softmax(slicewise.load("run", devices=1).logits(ids))
    nats = -np.take_along_axis(np.asarray(scores)[:, :-1], ids[:, 1:, None], -1)
    assert result["eval_loss"] == pytest.approx(nats.mean(), abs=1e-5)


def test_gemma_3_keeps_its_tanh_gelu_in_and_out():
    norms = {f"{place}_feedforward_layernorm": 32 for place in ("pre", "post")}
    norms |= {"self_attn.q_norm": 8, "self_attn.k_norm": 8}
    tensors = llama_tensors() | {
        f"model.layers.{layer}.{name}.weight": np.zeros(size, np.float32)
        for layer in range(2)
        for name, size in norms.items()
    }
    config = {"model_type": "gemma3_text", "head_dim": 8, "tie_word_embeddings": False}
    export(write_model("gemma", tensors, **config), "exported")
    written = json.loads(Path("exported/config.json").read_text())
    assert written["hidden_activation"] == "gelu_pytorch_tanh"
