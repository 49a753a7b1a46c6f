"""A config that is cut down stays the same kind of model, on the same kind of mesh."""

import math

import jax
import pytest
from support import use_example

from slicewise.checks.cut import cut_program, laid_out
from slicewise.extend import register_block
from slicewise.intake.request import resolve_run
from slicewise.spec.config_file import flatten, make_config
from slicewise.spec.errors import InputError
from slicewise.spec.mesh import mesh_shape
from slicewise.spec.model import PRESETS
from slicewise.spec.parameters import parameter_count
from slicewise.spec.yaml_file import RECIPES

HYBRID = [
    *("model.layers=48", "model.width=2048", "model.heads=16", "model.kv_heads=4"),
    *("model.layer_kinds=[conv, attention, attention+drop]", "model.options.drop.rate=0.3"),
    *("model.experts=64", "model.experts_every=2", "model.window=4096"),
    *("model.window_pattern=LLLLLG", "data.seq_len=8192", "data.batch_size=64"),
]


def cut(source, keys, devices):
    found = jax.devices()[:devices]
    config, shape, wanted = laid_out(resolve_run(source, keys), found)
    return config, cut_program(config, shape, found), wanted


def assert_alike(config, program):
    whole, small = config.model, program.config.model
    assert parameter_count(small) < 2e7
    assert small.head_dim == whole.head_dim
    assert small.heads / small.kv_heads == whole.heads / whole.kv_heads
    kinds = [{*zip(one.kinds, map(bool, one.windows), strict=True)} for one in (whole, small)]
    assert kinds[0] == kinds[1]
    assert small.window < program.config.data.seq_len / 2
    assert set(small.rotates) == set(whole.rotates)
    options = [one.options.model_dump() for one in (whole, small)]
    for own in filter(None, (one.get("deltanet") for one in options)):
        own["group"] = own.pop("value_heads") / own.pop("key_heads")
    assert options[0] == options[1]
    # It is a config that `train` would take, and would put on that mesh.
    valid = make_config(flatten(program.config.model_dump(exclude_none=True)))
    assert mesh_shape(valid, program.mesh.size, program.slices) == dict(program.mesh.shape)


@pytest.mark.parametrize("devices", [1, 8])
def test_every_preset_and_recipe_becomes_small_and_stays_alike(devices):
    sources = [(name, []) for name in RECIPES] + [(None, [f"model.preset={p}"]) for p in PRESETS]
    for source, keys in sources:
        assert_alike(*cut(source, keys, devices)[:2])


@pytest.mark.parametrize(
    "keys",
    [
        ["model.dense_layers=[1, 47]", "mesh.ici.expert=4", "mesh.ici.tensor=2"],
        ["mesh.ici.pipeline=2", "compute.interleave=2", "optim.accumulate=4"],
    ],
)
def test_every_kind_of_layer_and_every_axis_is_kept(keys):
    use_example("short_conv")
    use_example("dropout_mlp")
    config, program, wanted = cut(None, HYBRID + keys, 8)
    assert_alike(config, program)
    assert not wanted and dict(program.mesh.shape) == mesh_shape(config, 8, 1)
    assert program.config.model.layers < 48


def test_what_starts_far_into_a_document_or_a_model_is_within_the_cut_one():
    keys = [
        *("layers=30", "width=1024", "heads=32", "kv_heads=16", "global_kv_heads=4", "window=999"),
        *("window_pattern=LLLLG", "rope_pattern=RRN", "shared_kv_layers=10", "experts=256"),
        *("experts_per_token=8", "expert_groups=8", "groups_per_token=4", "dense_layers=[0]"),
        *("rope_scaling.type=dynamic", "query_temperature.strength=0.1"),
    ]
    config, program, _ = cut(None, [f"model.{key}" for key in keys], 1)
    assert_alike(config, program)
    small, length = program.config.model, program.config.data.seq_len
    assert small.layers < 12 and small.heads == 8 * small.global_kv_heads < 32
    assert small.query_temperature.period < length > small.rope_scaling.original_positions
    assert small.experts_per_token < small.experts // 8 * 4 < 32  # its groups leave it a choice


def test_a_block_that_splits_its_input_into_the_heads_gets_a_width_that_allows_it():
    def by_heads(x, layer):
        return x.reshape(*x.shape[:2], layer.model.heads, layer.model.head_dim).reshape(x.shape)

    register_block("by_heads", lambda model: {}, by_heads)
    small = cut("llama3-8b", ["model.mlp_block=by_heads"], 1)[1].config.model
    assert small.width == small.heads * 128 < 4096


def test_a_mesh_that_needs_more_devices_keeps_as_many_axes_as_fit():
    keys = ["mesh.ici.tensor=8", "mesh.ici.context=4", "mesh.slices=16"]
    _, program, wanted = cut("llama3-70b", keys, 8)
    assert math.prod(wanted.values()) == 512
    split = {axis: n for axis, n in program.mesh.shape.items() if n > 1}
    assert split == {"tensor": 2, "context": 2, "dcn_data": 2}


@pytest.mark.parametrize("devices", [1, 8])
def test_a_mesh_that_train_would_refuse_is_refused(devices):
    with pytest.raises(InputError, match="tensor=8 does not divide"):
        cut(None, ["mesh.ici.tensor=8"], devices)
