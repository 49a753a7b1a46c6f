"""As much of the TPU path as can be checked without the TPU compiler."""

import json
import re
from types import SimpleNamespace

import jax
import pytest
from support import TINY, lowered_for
from typer.testing import CliRunner

from slicewise.cli.app import app
from slicewise.parallel import topology

TRILLIUM = SimpleNamespace(platform="tpu", device_kind="TPU v6 lite")


def test_the_step_lowers_for_a_tpu_with_splash_and_int8(monkeypatch):
    text = lowered_for(TRILLIUM, monkeypatch, "compute.quantize=int8", dcn_data=2, fsdp=2, tensor=2)
    assert sorted(re.findall(r'kernel_name = "splash_mha_([a-z]+)', text)) == ["dkv", "fwd"]
    assert re.search(r"dot_general.*xi8>, tensor<.*xi8>\) -> tensor<.*xi32>", text)


@pytest.mark.slow
def test_long_rows_lower_for_a_tpu_end_to_end_with_tables_of_their_own(monkeypatch):
    text = lowered_for(TRILLIUM, monkeypatch, "data.seq_len=8192", fsdp=2)
    calls = [line for line in text.splitlines() if 'kernel_name = "splash_mha' in line]
    # Each device has 4 rows of 8 blocks. The tables come first.
    tables = [re.search(r": \(tensor<(\w+)>", call)[1] for call in calls]
    # JAX 0.10 leaves a second forward call, whose results nothing uses.
    assert set(tables) == {"1x32x8xi8", "1x8x32xi8"} and len(tables) >= 3


def test_experts_lower_for_a_tpu_with_its_grouped_kernel(monkeypatch):
    text = lowered_for(TRILLIUM, monkeypatch, "model.experts=4", fsdp=2, expert=2, context=2)
    assert "@tgmm" in text and 'kernel_name = "kernel"' in text


@pytest.fixture
def compile_on_cpus(monkeypatch):
    monkeypatch.setattr(topology, "prepare_compiler", lambda target: None)
    monkeypatch.setattr(topology, "absent_devices", lambda target, slices: jax.devices()[:4])

    def run(*keys):
        done = CliRunner().invoke(app, ["compile", *TINY, *keys, "--on", "v5e-4", "--json"])
        return json.loads(done.stdout)

    return run


def test_compile_counts_a_chips_share_of_the_state(compile_on_cpus):
    result = compile_on_cpus("model.vocab_size=256")
    assert result["fits"] and result["hbm_gib"] > result["state_gib"]
    # A weight and AdamW's two moments, in float32, over four chips.
    assert result["state_gib"] * 2**30 == pytest.approx(12 * result["parameters"] / 4, rel=0.05)


def test_a_state_past_the_memory_is_answered_without_compiling(compile_on_cpus):
    result = compile_on_cpus("model.width=8192", "model.layers=64")
    assert (result["fits"], result["collectives"]) == (False, None)
    assert "compute.offload_optimizer=true" in " ".join(result["advice"])
