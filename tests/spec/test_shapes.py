import pytest

from slicewise.intake.resolve import resolve_config
from slicewise.spec.parameters import parameter_count, parameter_table
from slicewise.spec.presets import PRESETS
from slicewise.spec.shapes import Shapes


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_keeps_its_architecture_at_other_widths(preset):
    config = resolve_config(None, [f"model.preset={preset}"])
    shapes, width = Shapes.of(config), config.model.width
    small, same = (shapes.configs({"model.width": one})[one].model for one in (256, width))
    assert parameter_count(same) == parameter_count(config.model)
    assert parameter_table(small).keys() == parameter_table(same).keys()
    assert parameter_count(small) < parameter_count(same) / 4
    assert small.mup_base_width == width


def test_the_default_model_grows_to_llamas_depth_unless_derive_says_otherwise():
    config = resolve_config()
    keys = Shapes.of(config).at(4096)
    assert (keys["model.layers"], keys["model.heads"], keys["model.mlp_width"]) == (32, 128, 12_288)
    assert Shapes.of(config, {"model.layers": {"model.width": 0}}).at(4096)["model.layers"] == 4
    rules = {"model.width": {"model.layers": 1}, "model.bigram_rows": {"model.width": 2}}
    keys = Shapes.of(resolve_config("speedrun"), rules).at(256)
    assert (keys["model.layers"], keys["model.bigram_rows"]) == (4, 8192)
