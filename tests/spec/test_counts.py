import pytest

from slicewise.spec.config import LoraConfig
from slicewise.spec.hardware import find_device_kind
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import flops_per_token, parameter_count


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("gpt2", 124_439_808),
        ("llama2-7b", 6_738_415_616),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
    ],
)
def test_a_preset_has_the_published_parameter_count(preset, published):
    assert parameter_count(ModelConfig(preset=preset)) == published


def test_gpt3_has_175_billion_parameters():
    assert round(parameter_count(ModelConfig(preset="gpt3-175b")) / 1e9) == 175


def test_flops_match_published_figures():
    llama = flops_per_token(ModelConfig(preset="llama2-7b"), 8192) * 4 * 8192
    assert llama / 1e12 == pytest.approx(1510.11, abs=0.01)
    gpt3 = flops_per_token(ModelConfig(preset="gpt3-175b"), 2048)
    assert gpt3 / 1e9 == pytest.approx(1061.9, abs=0.05)


def test_flops_follow_the_causal_mask_and_ignore_tying():
    tied, untied = ModelConfig(tie_embeddings=True), ModelConfig()
    assert flops_per_token(tied, 16) == flops_per_token(untied, 16)
    masked_half = flops_per_token(tied, 16, causal=False) - flops_per_token(tied, 16)
    assert masked_half == 6 * 4 * 4 * 32 * 16


def test_utilization_matches_the_published_50944_chip_job():
    chip = find_device_kind("TPU v5 lite")
    assert chip.utilization(5.32e18, 50_944, "bfloat16") == pytest.approx(0.530, abs=5e-4)
    assert chip.utilization(5.32e18, 50_944, "int8") == pytest.approx(0.266, abs=5e-4)
    assert chip.utilization(5.32e18, 50_944, "float32") is None


def test_two_devices_of_one_chip_share_its_peak():
    assert find_device_kind("TPU7x").utilization(2307e12, 2, "bfloat16") == 1


def test_flops_follow_the_window_and_lora_leaves_out_the_frozen_gradients():
    plain, windowed = ModelConfig(layers=1), ModelConfig(layers=1, window=4)
    # Four queries see 2 keys on average, as the causal count has it, and twelve see 4.
    assert flops_per_token(plain, 16) - flops_per_token(windowed, 16) == 12 * 128 * (8 - 3.5)
    matrices, lora = 4 * 128 * 128 + 3 * 128 * 384 + 257 * 128, LoraConfig(rank=2, targets="query")
    saved = flops_per_token(plain, 16) - flops_per_token(plain, 16, lora=lora)
    assert saved == 2 * matrices - 6 * 2 * 2 * 128
