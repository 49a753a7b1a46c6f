from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import TINY, mesh_of, packed_batch

from slicewise import InputError
from slicewise.data.batch import empty_row
from slicewise.parallel.collectives import find_collectives
from slicewise.parallel.mesh import batch_reader, count_slices, describe_batch
from slicewise.parallel.platforms import compiler_options
from slicewise.spec.config import ComputeConfig, MeshConfig
from slicewise.spec.config_file import load_config
from slicewise.spec.parameters import parameter_count
from slicewise.training.executables import compile_train_step
from slicewise.training.program import Program


def gpus(*slices):
    return [SimpleNamespace(platform="gpu", slice_index=index) for index in slices]


def test_slices_are_the_hardwares():
    assert count_slices(MeshConfig(), gpus(0, 0, 1, 1)) == 2
    with pytest.raises(InputError, match=r"use mesh\.slices=2"):
        count_slices(MeshConfig(slices=4), gpus(0, 0, 1, 1))
    with pytest.raises(InputError, match="the same number"):
        count_slices(MeshConfig(), gpus(0, 0, 1))


def test_a_users_own_flag_beats_the_overlap_options(monkeypatch):
    assert "xla_enable_async_all_gather" in compiler_options("tpu", "tpu-v6e", ComputeConfig())
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_enable_async_all_gather=false")
    assert "xla_enable_async_all_gather" not in compiler_options("tpu", "tpu-v6e", ComputeConfig())


def test_this_version_of_xla_has_each_gpu_option():
    # All back ends share one list of options. test_compile_for_gpus.py has their effects.
    options = compiler_options("gpu", "h100-sxm", ComputeConfig(deterministic=True), one_host=True)
    lowered = jax.jit(abs).lower(-1)
    lowered.compile(options)
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        jax.jit(abs).lower(-1.0).compile(options | {"xla_gpu_no_longer_there": True})


def test_a_batch_is_read_once_and_laid_over_the_batch_axes():
    whole, asked = packed_batch(8, 4, 99), []
    like = describe_batch(mesh_of(dcn_data=2, fsdp=2, tensor=2), 8, empty_row(4))
    batch = batch_reader(lambda rows: asked.append(rows) or whole, like)(100)
    assert asked == [list(range(100, 108))]
    assert np.array_equal(batch.tokens, whole.tokens)
    assert batch.tokens.addressable_shards[0].data.shape == (2, 4)


@pytest.mark.parametrize(("axis", "weight_copies"), [("dcn_data", 0), ("dcn_fsdp", 1)])
def test_gradients_cross_dcn_once_a_step_with_accumulation(axis, weight_copies):
    # With one device in each slice, every collective is between slices.
    config = load_config(None, [*TINY, "optim.accumulate=4"])
    found = find_collectives(compile_train_step(Program(config, mesh_of(**{axis: 2}))).as_text())
    assert {one.times_per_step for one in found} == {1}
    model_bytes = 4 * parameter_count(config.model)
    gathered = sum(one.bytes for one in found if one.kind == "all-gather")
    reduced = sum(one.bytes for one in found if "reduce" in one.kind)
    assert gathered + reduced == sum(one.bytes for one in found)
    assert (gathered / model_bytes, reduced / model_bytes) == pytest.approx(
        (weight_copies, 1), abs=0.01
    )


def test_collectives_in_loops_are_counted_for_each_turn():
    config = load_config(None, [*TINY, "optim.accumulate=4", "model.layers=3"])
    found = find_collectives(compile_train_step(Program(config, mesh_of(fsdp=2))).as_text())
    gathers = {one.times_per_step: one.bytes for one in found if one.kind == "all-gather"}
    layer_bytes = 4 * (4 * 32 * 32 + 3 * 32 * 128)
    assert gathers[4 * 3] == 2 * layer_bytes  # once forward and once backward
