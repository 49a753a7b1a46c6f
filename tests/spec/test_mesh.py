import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicewise import InputError
from slicewise.spec.config_file import load_config
from slicewise.spec.mesh import mesh_shape


def shape(devices, slices, *keys):
    return mesh_shape(load_config(None, keys), devices, slices)


def test_the_default_is_fsdp_in_a_slice_and_data_parallel_across():
    assert shape(8, 2) == {"dcn_data": 2, "dcn_fsdp": 1, "data": 1, "fsdp": 4, "tensor": 1}


def test_another_axis_can_take_what_is_left():
    found = shape(8, 2, "mesh.ici.data=-1", "mesh.ici.tensor=2", "mesh.dcn.fsdp=-1")
    assert found == {"dcn_data": 1, "dcn_fsdp": 2, "data": 2, "fsdp": 1, "tensor": 2}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.batch_size=12"], "data.batch_size=12 does not divide over 8 devices; use 8 or 16"),
        (["optim.accumulate=3"], "optim.accumulate=3 microbatches; use 24"),
        (["mesh.ici.tensor=8"], "does not divide model.heads=4; use mesh.ici.tensor=4"),
        (["mesh.ici.data=-1", "mesh.ici.fsdp=-1"], "only one axis can be -1"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        shape(8, 1, *keys)


@given(
    st.integers(1, 4),
    st.integers(1, 16),
    st.dictionaries(
        st.sampled_from(["ici.data", "ici.fsdp", "ici.tensor", "dcn.data", "dcn.fsdp"]),
        st.integers(1, 9),
    ),
)
def test_following_the_refusals_leads_to_a_mesh_that_fits(slices, per_slice, degrees):
    keys = [f"mesh.{axis}={degree}" for axis, degree in degrees.items()]
    keys.append(f"data.batch_size={slices * per_slice}")
    for _ in range(3):  # one for each network, and one for the heads
        try:
            shape(slices * per_slice, slices, *keys)
        except InputError as error:
            keys += re.search("; use (.*)", str(error))[1].split()
    assert math.prod(shape(slices * per_slice, slices, *keys).values()) == slices * per_slice
