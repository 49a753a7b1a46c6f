import subprocess
import sys

import numpy as np
import pytest
from model_support import export
from support import ROOT, column, train, write_corpus

from slicewise import load
from slicewise.spec import plugins


@pytest.fixture
def plugin(monkeypatch):
    """The example package, installed as a user installs it."""
    install = ["pip", "install", "-q", "--target", "site", ROOT / "examples/plugin"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    monkeypatch.syspath_prepend("site")
    plugins._import_packages.cache_clear()


@pytest.mark.slow
def test_an_installed_package_adds_a_block_an_optimizer_and_a_family(plugin):
    keys = [f"data.train={write_corpus()}", "run.steps=12", "run.dir=run", "optim.name=lion"]
    train(*keys, "model.attention_block=gated_attention", "mesh.ici.tensor=2", devices=4)
    assert column("run", "loss")[-1] < column("run", "loss")[0] - 0.5
    model = load("run", devices=1)
    new = model.generate("the", max_tokens=5, temperature=0)["token_ids"]
    assert model.logits([[*b"the", *new]])[0, 2:-1].argmax(-1).tolist() == new
    assert "can't express model.attention_block=gated_attention" in export("run", "out", code=2)

    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    shape = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4}
    config = transformers.ArceeConfig(
        **shape, num_hidden_layers=2, vocab_size=50, initializer_range=0.2
    )
    transformers.ArceeForCausalLM(config).save_pretrained("arcee")
    export("arcee", "again")
    expected = transformers.AutoModelForCausalLM.from_pretrained("again")(torch.arange(9)[None])
    ours = load("arcee", devices=1).logits([range(9)])
    np.testing.assert_allclose(ours, expected.logits.detach(), atol=1e-4)
