import re
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import TINY, assert_close, change_kernels, mesh_of

from slicewise.parallel.collectives import find_collectives
from slicewise.spec import newton_schulz
from slicewise.spec.blocks import Parameter
from slicewise.spec.config import OptimConfig
from slicewise.spec.config_file import load_config
from slicewise.training.executables import compile_train_step
from slicewise.training.muon import _Method, _newton_schulz
from slicewise.training.optimizer import muon
from slicewise.training.program import Program

slow = pytest.mark.slow
# Each stack's own shape, the shape that it is stored in, and its layout.
WIDTH = ("fsdp", "expert", "dcn_fsdp")
STACKS = {
    "up": ((7, 14, 24), (8, 16, 24), P("pipeline", WIDTH, "tensor")),
    "down": ((7, 24, 14), (8, 24, 16), P("pipeline", "tensor", WIDTH)),
    "key": ((2, 14, 4), (2, 16, 4), P("pipeline", WIDTH[::-1], None)),
    "experts": ((2, 6, 8, 12), (2, 6, 8, 12), P("pipeline", "expert", "fsdp", "tensor")),
}
TABLE = {path: Parameter(own, (None,) * len(own), "matrix") for path, (own, _, _) in STACKS.items()}


def stored(arrays, mesh):
    found = {}
    for path, (own, shape, layout) in STACKS.items():
        x = np.pad(arrays[path], [(0, more) for more in np.subtract(shape, own)])
        axes = [(entry,) if isinstance(entry, str) else entry or () for entry in layout]
        used = [tuple(axis for axis in entry if mesh.shape[axis] > 1) or None for entry in axes]
        found[path] = jax.device_put(x, NamedSharding(mesh, P(*used)))
    return found


def directions(mesh, dtype="float32"):
    """Of two steps: ours on the mesh, and Optax's on one device, padded afterwards."""
    stacked = dict.fromkeys(TABLE, optax.contrib.MuonDimensionNumbers(-2, -1))
    theirs = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=stacked)
    ours, random = muon(OptimConfig(momentum=0.9), TABLE), np.random.default_rng(0)
    steps = [{p: random.standard_normal(TABLE[p].shape, np.float32) for p in TABLE} for _ in "12"]
    state, update = theirs.init(steps[0]), jax.jit(theirs.update)
    for gradients in steps:
        expected, state = update(gradients, state)
    expected = {p: np.asarray(x) * 0.2 * max(x.shape[-2:]) ** 0.5 for p, x in expected.items()}
    with jax.set_mesh(mesh):
        update = jax.jit(lambda *given: ours.update(*given, dtype=dtype))
        state = jax.jit(ours.init)(stored(steps[0], mesh))
        for gradients in steps:
            found, state = update(stored(gradients, mesh), state)
    return found, stored(expected, mesh)


@pytest.mark.parametrize(
    "degrees",
    [
        {"data": 2, "fsdp": 2, "tensor": 2},
        pytest.param({}, marks=slow),
        pytest.param({"fsdp": 8}, marks=slow),
        pytest.param({"data": 8}, marks=slow),
        pytest.param({"pipeline": 2, "expert": 2, "dcn_fsdp": 2}, marks=slow),
    ],
    ids=str,
)
def test_padded_stacks_in_any_layout_get_optaxs_direction(degrees):
    assert_close(*directions(mesh_of(**degrees)))


@slow
@pytest.mark.parametrize(
    ("dtype", "least", "most"), [("bfloat16", 1e-3, 0.05), ("int16", 1e-5, 0.01)]
)
def test_in_half_precision_the_direction_differs_by_rounding_alone(monkeypatch, dtype, least, most):
    change_kernels(monkeypatch, native_bfloat16=True)
    found, expected = jax.device_get(directions(mesh_of(fsdp=2), dtype))
    for path, x in expected.items():
        assert least < np.linalg.norm(found[path] - x) / np.linalg.norm(x) < most


def with_spectrum(values, columns):
    random, rows = np.random.default_rng(0), len(values)
    left, right = (np.linalg.qr(random.normal(size=(n, rows)))[0] for n in (rows, columns))
    return left, right, np.float32(left * values @ right.T)


@pytest.mark.parametrize(
    ("steps", "columns", "least", "error"),
    [(3, 96, 0.013, 0.4), pytest.param(6, 32, 0.002, 0.01, marks=slow)],
)
def test_polar_express_keeps_the_singular_vectors_and_brings_their_values_near_one(
    steps, columns, least, error
):
    left, right, matrix = with_spectrum(7 * np.geomspace(1, least, 32), columns)
    orthogonalize = jax.jit(partial(_newton_schulz, _Method(steps, "float32")))
    found = left.T @ np.asarray(orthogonalize(matrix)) @ right
    assert np.abs(np.diag(found) - 1).max() < error
    assert np.abs(found - np.diag(np.diag(found))).max() < 1e-3
    assert not orthogonalize(0 * matrix).any()  # as LoRA's A has in its first step


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_in_half_precision_a_gradient_of_low_rank_does_not_blow_up(dtype):
    matrix = with_spectrum(np.arange(128) < 8, 512)[2]
    for steps in (0, 3):
        found = jax.jit(partial(_newton_schulz, _Method(steps, dtype)))(matrix)
        assert np.linalg.norm(np.float32(found), 2) < 1.25


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("steps", "columns"), [(0, 16), (0, 64), (3, 64)])
def test_the_planners_flops_are_those_of_the_products(steps, columns, dtype):
    traced = jax.make_jaxpr(partial(_newton_schulz, _Method(steps, dtype)))(
        jax.ShapeDtypeStruct((16, columns), dtype)
    )
    products = [one for one in traced.eqns if one.primitive.name == "dot_general"]
    flops = sum(2 * one.outvars[0].aval.size * one.invars[0].aval.shape[1] for one in products)
    assert flops == newton_schulz.flops(steps, columns, 16, dtype)


@slow
def test_a_step_sends_little_more_than_adamws_and_holds_no_whole_stack():
    def compiled(name):
        keys = [*TINY, "model.layers=6", "model.mlp_width=88", f"optim.name={name}"]
        text = compile_train_step(Program(load_config(None, keys), mesh)).as_text()
        sent = {"ici": 0, "dcn": 0}
        for one in find_collectives(text, 4):
            sent[one.network] += one.bytes * one.times_per_step
        return text, *sent.values()

    mesh = mesh_of(dcn_data=2, fsdp=4)
    (text, ici, dcn), (_, adamw_ici, adamw_dcn) = compiled("muon"), compiled("adamw")
    assert adamw_ici < ici < 1.3 * adamw_ici and dcn == adamw_dcn
    assert "f32[6,8,88]" in text  # a shard of the MLP's
    assert all(int(count) == 1 for count in re.findall(r"f32\[(\d+),(?:32,88|88,32)\]", text))
