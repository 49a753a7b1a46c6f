import zlib
from functools import cache, partial

import jax
import numpy as np
import plain_model
import pytest
from jax.extend.core import jaxprs_in_params
from jax.extend.random import threefry_2x32
from support import (
    as_in_files,
    assert_close,
    gradients_of,
    held_as,
    mesh_of,
    on_mesh,
    packed_batch,
    random_weights,
    stored_on,
)

from slicewise.data.packing import pack
from slicewise.model.weights import initial_weights
from slicewise.parallel.padding import Padded
from slicewise.parallel.sharding import described
from slicewise.spec.blocks import Parameter
from slicewise.spec.config import ComputeConfig, LoraConfig
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import parameter_table, trained_table

SMALL = {"layers": 2, "width": 24, "heads": 4, "mlp_width": 20, "vocab_size": 37}
LLAMA = ModelConfig(**SMALL, kv_heads=2, head_dim=10, rope_theta=50.0, z_loss=0.01)
GPT = ModelConfig(**SMALL, preset="gpt2", max_positions=16)
MODELS = {
    "llama": LLAMA,
    "gpt": GPT,
    "geglu": ModelConfig(**SMALL, activation="gelu", kv_heads=1, bias=True, tie_embeddings=True),
    "relu": ModelConfig(**SMALL, activation="relu", gated_mlp=False, norm="layernorm"),
    "pairs": ModelConfig(**SMALL, smear=True, bigram_rows=11),
    "relu2": ModelConfig(**SMALL, activation="relu2", gated_mlp=False, positions="learned"),
}
BATCH = packed_batch(16, 12, 37)


def fast(model, batch=BATCH, parts=1, dtype="float32", remat="matmuls", **degrees):
    compute = ComputeConfig(dtype=dtype, remat=remat, attention="blocked", grouped_matmul="tiled")
    mesh = mesh_of(**degrees)
    with jax.set_mesh(mesh):
        weights, batch = on_mesh(mesh, model, random_weights(model), batch)
        sums, gradients, _ = jax.device_get(gradients_of(model, compute, parts)(weights, batch))
    return sums.terms["loss"].value, as_in_files(
        gradients, stored_on(mesh, parameter_table(model), model.layers)
    )


@cache
def one_device(model):
    return fast(model)


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_match_the_plain_model(name):
    model, batch = MODELS[name], pack([(np.arange(13) * 2, np.arange(13) == 7), None], 14)
    expected = plain_model.loss_and_gradients(random_weights(model), batch, model)
    assert_close(fast(model, batch), expected)


@pytest.mark.parametrize("remat", ["none", "attention", "qkv", "full"])
def test_remat_changes_no_gradient(remat):
    assert_close(fast(LLAMA, remat=remat), one_device(LLAMA))


@pytest.mark.parametrize(
    ("experts", "rank", "degrees"),
    [(0, 2, {}), pytest.param(4, 0, {"expert": 2}, marks=pytest.mark.slow)],
    ids=["lora", "experts"],
)
def test_the_default_remat_redoes_no_product_and_no_sort(experts, rank, degrees):
    model, lora = ModelConfig(**SMALL, experts=experts), LoraConfig(rank=rank)
    mesh, table = mesh_of(**degrees), trained_table(model, lora)

    def redone(**remat):
        compute = ComputeConfig(
            dtype="float32", attention="blocked", grouped_matmul="tiled", **remat
        )
        with jax.set_mesh(mesh):
            base, batch = on_mesh(mesh, model, random_weights(model), BATCH)
            zeros = {path: np.zeros(one.shape, np.float32) for path, one in table.items()}
            weights = held_as(zeros, stored_on(mesh, table, model.layers))
            traced = gradients_of(model, compute, lora=lora).trace(
                weights, batch, base if rank else {}
            )
        return set(rematerialized(traced.jaxpr.jaxpr)) & {"dot_general", "sort"}

    def rematerialized(jaxpr, inside=False):
        for one in jaxpr.eqns:
            if within := inside or "rematted_computation" in str(one.source_info.name_stack):
                yield one.primitive.name
            for inner in jaxprs_in_params(one.params):
                yield from rematerialized(inner, within)

    assert not redone()
    assert redone(remat="full") == {"dot_general"}


def test_bfloat16_is_close_to_float32():
    assert_close(fast(LLAMA, dtype="bfloat16"), one_device(LLAMA), 5e-2)


@pytest.mark.parametrize("model", [LLAMA, GPT], ids=["llama", "gpt"])
@pytest.mark.parametrize(
    "layout",
    [
        {"fsdp": 8},
        {"data": 2, "fsdp": 2, "tensor": 2},
        {"dcn_data": 2, "fsdp": 2, "tensor": 2, "parts": 2, "remat": "full"},
        {"dcn_fsdp": 2, "data": 2, "fsdp": 2, "parts": 2},
    ],
    ids=str,
)
def test_the_layout_changes_no_gradient(model, layout):
    assert_close(fast(model, **layout), one_device(model))


@pytest.mark.parametrize("qk_norm", ["head", "full"])
def test_windows_caps_and_more_norms_change_no_gradient_when_sharded(qk_norm):
    keys = {"window": 5, "window_pattern": "LG", "local_rope_theta": 7, "qk_norm": qk_norm}
    keys |= {"norm_placement": "both", "attention_softcap": 2, "logit_softcap": 2}
    model = ModelConfig(**SMALL, **keys)
    assert_close(fast(model, fsdp=2, tensor=2, remat="full"), fast(model))


def test_the_program_does_not_grow_with_depth_where_layers_differ():
    def size(layers):
        model = ModelConfig(**SMALL | {"layers": layers}, window=5, window_pattern="GGLGL")
        compute, mesh = (
            ComputeConfig(dtype="float32", attention="blocked", grouped_matmul="tiled"),
            mesh_of(),
        )
        with jax.set_mesh(mesh):
            return (
                gradients_of(model, compute)
                .lower(random_weights(model), BATCH)
                .as_text()
                .count("\n")
            )

    assert size(40) == size(5)


def test_weights_that_do_not_divide_over_the_devices_still_train():
    batch = packed_batch(5, 12, 37)
    assert_close(fast(LLAMA, batch, fsdp=5), fast(LLAMA, batch))


def test_accumulation_takes_one_mean_over_all_counted_tokens():
    batch = pack([(np.arange(n), np.zeros(n, bool)) for n in (2, 8, 1)], 8)
    assert batch.loss_mask.sum(1).tolist() == [1, 7, 0]
    assert_close(fast(LLAMA, batch, parts=3), fast(LLAMA, batch))


def test_a_batch_with_no_counted_token_gives_zeros():
    assert not any(leaf.any() for leaf in jax.tree.leaves(fast(LLAMA, pack([None] * 16, 12))))


def test_weights_are_born_sharded_and_the_same_on_any_mesh():
    table = parameter_table(LLAMA)

    def made(seed, interleave=1, **degrees):
        with jax.set_mesh(mesh := mesh_of(**degrees)):
            like = stored_on(mesh, table, LLAMA.layers, interleave)
            weights = jax.jit(partial(initial_weights, table, like))(np.uint32(seed))
        return weights["layers.up"].addressable_shards[0].data.shape, as_in_files(weights, like)

    (shard, sharded), (_, whole) = made(1, fsdp=4, tensor=2), made(1)
    assert shard == (2, 6, 10)
    for other in (sharded, made(1, fsdp=7)[1], made(1, 2, pipeline=2)[1]):
        assert all(np.array_equal(other[path], whole[path]) for path in whole)
    assert not np.array_equal(whole["layers.up"], whole["layers.gate"])
    assert not np.array_equal(whole["layers.up"], made(2)[1]["layers.up"])
    key, up = (
        jax.random.fold_in(jax.random.key(1), zlib.crc32(b"layers.up") >> 1),
        table["layers.up"],
    )
    assert_close(whole["layers.up"], up.std * jax.random.normal(key, up.shape), 1e-6)


def test_the_initial_values_past_four_billion_elements_are_those_of_jax():
    # Only a corner of each array is made.
    one = Parameter((3, 2**16, 2**16 - 1), (None,) * 3, "scale", std=1)
    places = np.array([0, 1, 2]), np.array([1, 2**16 - 1]), np.array([1, 2, 2**16 - 2])
    key = jax.random.fold_in(jax.random.key(0), zlib.crc32(b"x") >> 1)
    with jax.set_mesh(mesh := mesh_of()):
        like = Padded(described(mesh, one.axes, (3, 2, 3), np.float32), places)
        made = initial_weights({"x": one}, {"x": like}, np.uint32(0))["x"]
    flat = np.ravel_multi_index(np.ix_(*places), one.shape).ravel()
    words = threefry_2x32(
        jax.random.key_data(key), np.uint32(np.concatenate(np.divmod(flat, 2**32)))
    )
    bits = np.bitwise_xor(*np.split(np.asarray(words), 2))
    uniform = np.float32(bits >> 9) / 2**23 * 2 - 1
    assert_close(np.ravel(made), np.sqrt(2) * jax.lax.erf_inv(uniform), 1e-4)
