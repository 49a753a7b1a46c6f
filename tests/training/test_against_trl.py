"""DPO and distillation against TRL's own trainers: two steps of SGD on one batch.

The first step's change is the gradient at the start, and the second that away from the reference.
Ours are in float32. TRL's are in float64, or its own rounding would take up most of the tolerance.
"""

from functools import partial

import numpy as np
import pytest
from model_support import export
from posttraining_support import RATE, SGD, pairs, train, write_model, write_rows
from safetensors.numpy import load_file
from support import column

pytestmark = pytest.mark.slow
DPO_METRICS = {
    "reward_accuracy": "rewards/accuracies",
    "reward_margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
}


def arguments():
    return {
        **dict(output_dir="trl", per_device_train_batch_size=8, max_steps=2, logging_steps=1),
        **dict(optim="sgd", learning_rate=RATE, lr_scheduler_type="constant", max_grad_norm=0),
        **dict(use_cpu=True, bf16=False, save_strategy="no", report_to=[], disable_tqdm=True),
        "gradient_checkpointing": False,
    }


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # which TRL reads each time, unlike the hub's own switch


def oracles(rows):
    datasets, transformers = map(pytest.importorskip, ("datasets", "transformers"))
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype="float64")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    return load, {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}


def assert_same_steps(trainer, metrics):
    trainer.train()
    logs = trainer.state.log_history[:2]
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", **metrics}.items():
        first = ours == "reward_accuracy"  # at the start, rounding decides
        expected = pytest.approx([one[theirs] for one in logs][first:], rel=1e-5, abs=1e-5)
        assert column("run", ours)[first:] == expected, ours
    export("run", "ours")
    start, ours = load_file("base/model.safetensors"), load_file("ours/model.safetensors")
    theirs = {path: x.detach().numpy() for path, x in trainer.model.named_parameters()}
    for path, x in start.items():
        found, expected = ((x - end[path]) / RATE for end in (ours, theirs))
        # A step's own rounding is half of the last bit of each weight.
        bound = 1e-5 * max(np.abs(expected).max(), 1) + 2 * np.spacing(np.abs(x)) / RATE
        assert np.abs(expected).max() > 1e-4 and (np.abs(found - expected) <= bound).all(), path


@pytest.mark.parametrize(
    ("ours", "theirs", "layout"),
    [
        ("", {}, "texts"),
        ("reference=precomputed beta=0.3", {"beta": 0.3}, "chats"),
        ("loss_type=ipo beta=1", {"loss_type": ["ipo"], "beta": 1.0}, "implied texts"),
        (
            "sft_weight=0.4",
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]},
            "implied chats",
        ),
        ("loss_type=simpo label_smoothing=0.1", {"beta": 2.0, "label_smoothing": 0.1}, "texts"),
    ],
)
def test_preferences(ours, theirs, layout):
    trl, rows = pytest.importorskip("trl"), pairs(chats="chats" in layout)
    if "implied" in layout:
        rows = [{k: row["prompt"] + row[k] for k in ("chosen", "rejected")} for row in rows]
    data = (
        f"data.train={write_rows('a.jsonl', rows)}",
        f"data.eval={write_rows('b.jsonl', rows[:1])}",
    )
    keys = [f"objective.{key}" for key in ("name=dpo", *ours.split())]
    keys += ["data.chat_template=none"] * (layout == "texts")
    write_model(after_turn="|")  # as ChatML has a new line
    train("model.load=base", *data, *keys, *SGD, "run.steps=2", "run.dir=run")

    load, given = oracles(rows)
    if "simpo" in ours:
        from trl.experimental.cpo import CPOConfig, CPOTrainer

        config = CPOConfig(loss_type="simpo", cpo_alpha=0.0, **theirs, **arguments())
        given["processing_class"].bos_token = None  # which it would add, and this tokenizer doesn't
        trainer = CPOTrainer(load("base"), config, **given)
    else:
        config = trl.DPOConfig(**theirs, **arguments())
        trainer = trl.DPOTrainer(load("base"), load("base"), config, **given)
    assert_same_steps(trainer, DPO_METRICS)


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (1.0, 0.7), (0.3, 2.0)])
def test_distillation(beta, temperature):
    trl = pytest.importorskip("trl")
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs()]
    write_model("teacher", "qwen3", width=24, seed=1)
    data = (
        f"data.train={write_rows('a.jsonl', rows)}",
        f"data.eval={write_rows('b.jsonl', rows[:1])}",
    )
    # All of the rows fit in one.
    data += (
        "data.prompt_field=prompt",
        "data.chat_template=none",
        "data.batch_size=1",
        "data.seq_len=256",
    )
    keys = "name=distill", "teacher=teacher", f"beta={beta}", f"temperature={temperature}"
    own = (f"objective.{key}" for key in keys)
    train(f"model.load={write_model()}", *data, *own, *SGD, "run.steps=2", "run.dir=run")

    load, given = oracles(rows)
    tokenizer = given["processing_class"]
    answers = {row["prompt"]: tokenizer(row["completion"] + "</s>").input_ids for row in rows}

    class Given(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return [answers[tokenizer.decode(ids)] for ids in prompt_ids]

    config = trl.DistillationConfig(beta=beta, temperature=temperature, **arguments())
    assert_same_steps(Given(load("base"), load("teacher"), args=config, **given), {})
