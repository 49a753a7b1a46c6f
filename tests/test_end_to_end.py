import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, column, command_json, full_speed, shared_file

pytestmark = pytest.mark.slow


def test_tiny_shakespeare_reaches_its_validation_loss():
    train, validation = shared_file("shakespeare/train.txt"), shared_file("shakespeare/val.txt")
    data = f"data.train={train}", f"data.eval={validation}"
    result = command_json("train", "speedrun", "run.dir=run", *data, env=full_speed())
    assert result["parameters"] <= 850_000 and result["eval_loss"] <= 1.64
    evaluated = command_json("eval", "run", "--data", validation)
    assert evaluated["loss"] == pytest.approx(result["eval_loss"], abs=1e-3)
    words = command_json("generate", "run", "--prompt", "ROMEO:\n")["text"].split()
    known = set(train.read_text().split())
    assert sum(word in known for word in words) > 0.6 * len(words)


def test_the_wheel_trains_on_parquet_with_a_hub_tokenizer(monkeypatch):
    data = shared_file("c4/train.parquet")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", ROOT]
    subprocess.run(install, check=True)
    assert Path("site/slicewise/spec/accelerators.csv").exists()
    monkeypatch.setenv("PYTHONPATH", "site")
    keys = "run.dir=run run.steps=30 eval.every=10 model.width=64 data.batch_size=4 data.seq_len=64"
    keys += " data.tokenizer=openai-community/gpt2"
    command_json("train", *keys.split(), f"data.train={data}", env=full_speed())
    first, second, third = filter(None, column("run", "eval_loss"))
    assert 10.8 > first > second > third
