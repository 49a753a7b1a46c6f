import pytest

from slicewise import InputError
from slicewise.spec.config_file import load_config
from slicewise.spec.hardware import parse_slice
from slicewise.spec.parameters import parameter_count
from slicewise.spec.yaml_file import RECIPES


@pytest.mark.parametrize(
    ("name", "chips", "torus"),
    [
        ("v5e-16", 16, (4, 4)),
        ("Trillium-256", 256, (16, 16)),
        ("v4-8", 4, (2, 2, 1)),
        ("v5p-4096", 2048, (8, 16, 16)),
        ("v5p-12288", 6144, (16, 16, 24)),
    ],
)
def test_a_slices_name_gives_its_chips_and_shape(name, chips, torus):
    assert (parse_slice(name).chips, parse_slice(name).torus) == (chips, torus)


@pytest.mark.parametrize(
    ("name", "message"),
    [("v6e", "such as v6e-256"), ("v9-8", "use one of v4"), ("v6e-1024", "v6e-256, and --slices")],
)
def test_a_slice_that_does_not_exist_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        parse_slice(name)


def test_each_recipe_loads_by_name_with_its_size():
    sizes = {name: round(parameter_count(load_config(name).model) / 1e9, 1) for name in RECIPES}
    assert sizes == {
        "gpt3-175b": 174.8,
        "gpt3-175b-pipelined": 174.8,
        "llama3-70b": 70.6,
        "llama3-70b-offloaded": 70.6,
        "llama3-8b-128k": 8.0,
        "mixtral-8x7b": 46.7,
        "llama3-8b": 8.0,
        "multislice-32b": 32.5,
    }
