import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from model_support import export, write_model
from support import column, mesh_of, train, write_corpus

import slicewise
from slicewise.ops.grouped import grouped_matmul, reference_grouped_matmul
from slicewise.ops.matmul import matmul
from slicewise.ops.quantize import quantized, scaled_dot

SIZES = np.array([70, 0, 50])
# A rounding's relative error, in both operands: a 127th of three deviations, or 3 and 2 bits.
ERRORS = {"int8": 0.02, "fp8": 0.08}


def products(function, x, weight, dy):
    y, backward = jax.vjp(function, x, weight)
    return y, *backward(dy)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ERRORS)
@pytest.mark.parametrize("grouped", [None, "tiled", "triton"])
def test_all_three_products_have_8_bit_operands_and_are_close_to_exact(mode, grouped):
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    given = 1e3 * normal((128, 48)), normal((3, 48, 32)), 1e-9 * normal((128, 32))
    if grouped:
        ours = partial(grouped_matmul, sizes=SIZES, kernel=grouped, quantize=mode)
        plain = partial(reference_grouped_matmul, sizes=SIZES)
    else:
        ours, plain = lambda x, w: matmul(x[None], [w[0]], mode)[0][0], lambda x, w: x @ w[0]
    with jax.set_mesh(None if grouped else mesh_of()):  # experts are multiplied on each device
        lowered = jax.jit(partial(products, ours)).lower(*given)
        found = lowered.compile()(*given)
    operands = re.findall(
        r"dot_general.*: \(tensor<.*x(\w+)>, tensor<.*x(\w+)>\)", lowered.as_text()
    )
    narrow, wide = ("i8", "i8") if mode == "int8" else ("f8E4M3FN", "f8E5M2")
    if grouped != "triton":  # whose products are inside its kernel
        assert sorted(operands) == sorted([(narrow, narrow), (wide, narrow), (narrow, wide)])
    for actual, exact in zip(found, products(plain, *given), strict=True):
        assert np.linalg.norm(actual - exact) < ERRORS[mode] * np.linalg.norm(exact)


def test_operands_past_the_reach_of_tritons_offsets_stay_in_16_bits():
    def types(rows):
        given = (
            jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((rows, 2**14), (3, 2**14, 128))
        )
        return str(jax.make_jaxpr(lambda *x: grouped_matmul(*x, SIZES, "triton", "int8"))(*given))

    assert "i8[" in types(2**16) and "i8[" not in types(2**17)


def test_int8_gradients_are_rounded_without_bias_where_activations_go_to_the_nearest():
    x = np.tile(np.float32([127, 0.3, -0.3, 5.9, 0]), (20_000, 1))
    np.testing.assert_allclose(quantized(x, 1, "int8", True).values.mean(0), x[0], atol=0.01)
    np.testing.assert_array_equal(quantized(x, 1, "int8").values[0], [127, 0, 0, 6, 0])


def test_a_long_sum_does_not_overflow_and_zeros_stay_zeros():
    ones = quantized(jnp.ones((2, 200_000)).at[1].set(0), 1, "int8")
    np.testing.assert_allclose(scaled_dot(ones, ones, (1, 1), "float32"), [[2e5, 0], [0, 0]], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ERRORS)
def test_lora_learns_in_8_bits_goes_on_without_them_and_exports(mode):
    keys = [f"model.load={write_model()}", "data.tokenizer=bytes", f"data.train={write_corpus()}"]
    keys += ["lora.rank=2", "optim.lr=0.02", "run.dir=run"]
    train(*keys, f"compute.quantize={mode}", "run.steps=20")
    assert slicewise.analyze("run")["systems"][0]["precision"] == mode
    train(*keys, "compute.quantize=none", "run.steps=21")
    losses = column("run", "loss")
    assert max(losses[-2:]) < losses[0] - 0.5
    export("run", "exported")
