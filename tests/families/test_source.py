import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from model_support import LAYER, export, llama_tensors, write_model
from safetensors.numpy import load_file
from support import finish, mesh_of, start_command

import slicewise
from slicewise import InputError, load
from slicewise.families import tensor_files, values
from slicewise.families.catalogue import read_model
from slicewise.families.catalogue import write_model as express
from slicewise.families.source import open_source
from slicewise.inference.loading import read_weights
from slicewise.intake.resolve import resolve_config
from slicewise.parallel.padding import Padded
from slicewise.spec.model import ModelConfig

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_each_device_gets_its_own_part_of_any_float_type(dtype, monkeypatch):
    monkeypatch.setattr(values, "_CHUNK_BYTES", 300)
    tensors = llama_tensors(dtype)
    weights = read_weights(
        open_source(write_model(tensors=tensors)), mesh_of(data=2, fsdp=2, tensor=2)
    )
    assert weights["layers.up"].addressable_shards[0].data.shape == (2, 16, 24)
    for theirs, (ours, _) in LAYER.items():
        expected = [tensors[f"model.layers.{n}.{theirs}.weight"].T for n in range(2)]
        assert np.array_equal(weights[f"layers.{ours}"], np.array(expected, np.float32))
    assert np.array_equal(weights["head"], tensors["lm_head.weight"].astype(np.float32))


@pytest.mark.parametrize("rank", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2))])
def test_weights_are_read_with_the_padding_and_the_order_asked_for(rank):
    name = write_model()
    if rank is not None:
        keys = [f"model.load={name}", f"lora.rank={rank}", "data.train=synthetic", "run.steps=2"]
        slicewise.train(
            None, [*keys, "data.seq_len=16", "data.batch_size=2", "run.dir=run"], devices=1
        )
    source, mesh = open_source(name if rank is None else "run"), mesh_of(fsdp=4, tensor=2)
    sources = np.array([1, -1, -1, 0]), np.array([*range(32), *[-1] * 12]), np.arange(48)
    sharding = NamedSharding(mesh, P("tensor", "fsdp"))
    like = Padded(jax.ShapeDtypeStruct((4, 44, 48), np.float32, sharding=sharding), sources)
    found = read_weights(source, mesh, like={"layers.up": like})["layers.up"]
    plain = np.asarray(read_weights(source, mesh)["layers.up"])
    np.testing.assert_allclose(found, np.pad(plain, (0, 1))[np.ix_(*sources)], atol=1e-7)
    assert found.sharding.is_equivalent_to(sharding, 3)


def test_bfloat16_weights_stay_narrow_and_give_float32s_results():
    narrow = llama_tensors(ml_dtypes.bfloat16)
    wide = {name: tensor.astype(np.float32) for name, tensor in narrow.items()}
    models = [load(write_model(n, t), devices=1) for n, t in (("narrow", narrow), ("wide", wide))]
    assert [model._weights["layers.up"].itemsize for model in models] == [2, 4]
    np.testing.assert_allclose(*(model.logits([[1, 2, 3]]) for model in models), atol=1e-5)
    first, second = (model.generate("a", max_tokens=9, temperature=0) for model in models)
    assert first["token_ids"] == second["token_ids"]


def test_an_export_keeps_the_stored_bits_in_shards_and_overwrites_nothing():
    tensors = llama_tensors(ml_dtypes.bfloat16)
    assert export(write_model(tensors=tensors), "out", "--shard-gb", 2e-5)["dtype"] == "bfloat16"
    places = json.loads(Path("out", tensor_files.INDEX).read_text())["weight_map"]
    assert places.keys() == tensors.keys() and len(set(places.values())) > 3
    for name, file in places.items():
        assert load_file(Path("out", file))[name].tobytes() == tensors[name].tobytes()
    assert open_source("out").fingerprint == open_source("base").fingerprint
    assert "is not empty" in export("out", "base", code=2)
    Path("out", places[UP]).unlink()
    assert f"{places[UP]} is missing" in export("out", "again", code=2)
    assert sorted(path.name for path in Path().iterdir()) == ["base", "cache", "out"]


def test_an_export_that_does_not_reach_the_disk_leaves_nothing(monkeypatch):
    def fail(descriptor):
        if os.path.samestat(os.fstat(descriptor), next(Path().glob(".out*/*.safetensors")).stat()):
            raise OSError("no room")

    base = write_model(tensors=llama_tensors(np.float32))
    monkeypatch.setattr(os, "fsync", fail)
    assert "out was not written: no room" in export(base, "out", code=1)
    assert sorted(path.name for path in Path().iterdir()) == ["base", "cache"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"score.weight": np.zeros(3)}, "score.weight is not part of the model"),
        ({UP: np.zeros((32, 48))}, rf"{UP} is \[32, 48\], and config.json calls for \[48, 32\]"),
        ({UP: np.zeros((48, 32), np.int8)}, f"{UP} is I8"),
    ],
)
def test_a_wrong_tensor_is_named(change, message):
    write_model(tensors={k: v for k, v in (llama_tensors() | change).items() if v is not None})
    with pytest.raises(InputError, match=message):
        load("base")


def test_a_tied_head_may_be_stored_under_either_name_or_both_but_not_differ():
    tensors, names = llama_tensors(), ("lm_head.weight", "model.embed_tokens.weight")
    with pytest.raises(InputError, match="differs from"):
        load(write_model(tie_word_embeddings=True))
    table = tensors.pop(names[0]) + tensors.pop(names[1])
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.zeros(4)
    for stored in (names, names[:1], names[1:]):
        write_model(tensors=tensors | dict.fromkeys(stored, table), tie_word_embeddings=True)
        assert np.array_equal(jax.device_get(load("base", devices=1)._weights["embedding"]), table)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "the family mamba is unknown"),
        ({"rope_scaling": {"type": "axial", "factor": 2}}, "the RoPE type axial"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"hidden_act": "xielu"}, "hidden_act=xielu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"hidden_size": "wide"}, "wrong kind"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, message):
    with pytest.raises(InputError, match=message):
        open_source(write_model(**config))


def test_gpt2_takes_the_usual_names_of_its_fields_too():
    assert read_model({"model_type": "gpt2", "num_attention_heads": 6})[1].heads == 6


def test_an_export_says_where_transformers_would_take_another_tokenizer():
    tensors = llama_tensors()
    for name in [
        name
        for name in tensors
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        tensors[name.replace("weight", "bias")] = tensors[name][:, 0].copy()
    (note,) = export(write_model(tensors=tensors, model_type="qwen2"), "out")["notes"]
    assert "PreTrainedTokenizerFast" in note


def test_pickles_and_damaged_files_are_refused():
    file = Path(write_model(), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        load("base")
    file.rename("base/pytorch_model.bin")
    with pytest.raises(InputError, match="never opened"):
        load("base")


@pytest.mark.parametrize(
    ("keys", "family"),
    [
        ({"window": 8}, "mistral"),
        ({"qkv_bias": True, "window": 8, "window_pattern": "GL"}, "qwen2"),
        ({"qk_norm": "head"}, "qwen3"),
        ({"width": 30, "head_dim": 8}, "mistral"),
        ({"preset": "gpt2"}, "gpt2"),
        ({"gated_mlp": False}, "can't express model.gated_mlp=False"),
        ({"smear": True, "bigram_rows": 9}, "can't express model.smear=True, model.bigram_rows=9"),
        ({"logit_softcap": 9}, "can't express model.logit_softcap=9"),
    ],
)
def test_an_architecture_gets_a_family_that_expresses_it_or_the_reason(keys, family):
    try:
        assert express(ModelConfig(**keys), {})[0].model_type == family
    except InputError as error:
        assert family in str(error) and " " in family


def test_the_speedrun_recipe_is_refused_for_its_own_keys_and_not_for_a_far_familys():
    lacked = "qwen3, can't express model.scale_embeddings=True, model.smear=True, model.bigram_rows"
    with pytest.raises(InputError, match=lacked):
        express(resolve_config("speedrun", []).model, {})


def test_a_loaded_models_config_beats_the_defaults_and_its_shape_is_fixed():
    base = f"model.load={write_model(rope_theta=77)}"
    config = resolve_config(
        None, [base, "model.rope_scaling.type=yarn", "model.rope_scaling.factor=4"]
    )
    assert (config.model.kv_heads, config.model.rope_theta, config.data.seq_len) == (2, 77, 64)
    assert config.model.rope_scaling.attention_factor == pytest.approx(1.1386, abs=1e-4)
    assert config.model.rope_scaling.original_positions == 64
    write_model("long", rope_scaling={"type": "yarn", "factor": 2})
    longer = resolve_config(None, ["model.load=long", "model.rope_scaling.factor=4"])
    assert longer.model.rope_scaling == config.model.rope_scaling
    for key in ("model.layers=3", "model.tie_embeddings=True"):
        with pytest.raises(InputError, match=f"{key} does not fit the weights of base"):
            resolve_config(None, [base, key])
    with pytest.raises(InputError, match=r"has no tokenizer\.json; set data\.tokenizer"):
        resolve_config(None, [f"model.load={write_model(vocab_size=32_000)}"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [(401, "GatedRepo", "accept its terms"), (404, "RepoNotFound", "spelling"), (0, "", "network")],
)
def test_a_gated_or_absent_model_or_no_network_gets_its_remedy(status, kind, message, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", kind)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_OFFLINE", str(int(not status)))
        monkeypatch.setenv("HF_HOME", "hub")
        _, errors = finish(start_command("prepare", "model.load=acme/model"), 2)
        hub.shutdown()
    assert message in errors and errors.count("\n") == 1


def quantized_up(method, **tensors):
    kept = {name: one for name, one in llama_tensors().items() if name != UP}
    own = {UP + end.removeprefix("weight"): one for end, one in tensors.items()}
    write_model(tensors=kept | own, quantization_config=method)
    return next(one for tensor, one in open_source("base").tensors.items() if tensor.name == UP)


def test_quantized_blocks_may_be_cut_short_and_nibbles_start_at_the_lowest():
    codes = np.arange(48 * 32).reshape(48, 32) % 16
    scales = np.float32([[1, 2], [3, 4], [5, 6]])
    fp8 = {"quant_method": "fp8", "weight_block_size": [20, 24]}
    narrow = codes.astype(ml_dtypes.float8_e4m3fn)
    read = quantized_up(fp8, weight=narrow, weight_scale_inv=scales).read(15, 48)
    assert np.array_equal(read, (codes * np.kron(scales, np.ones((20, 24)))[:48, :32])[15:])
    whole = quantized_up(fp8, weight=narrow, weight_scale_inv=np.float32(3)[...]).whole()
    assert np.array_equal(whole, 3 * codes)
    with pytest.raises(InputError, match="its scales are missing"):
        quantized_up(fp8, weight=narrow)

    words = np.tile(np.uint32([0x76543210, 0xFEDCBA98]).view(np.int32), (48, 2))
    int4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    int4["config_groups"] = {"all": {"weights": {"num_bits": 4, "group_size": 16}}}
    scales, shape = np.tile(np.float32([1, 2]), (48, 1)), np.array([48, 32])
    read = quantized_up(int4, weight_packed=words, weight_scale=scales, weight_shape=shape).whole()
    assert np.array_equal(read, (codes - 8) * scales.repeat(16, axis=1))
    with pytest.raises(InputError, match="the format nvfp4-pack-quantized"):
        quantized_up(int4 | {"format": "nvfp4-pack-quantized"})


def test_fields_that_transformers_never_reads_change_nothing_and_are_named():
    stray = {"clip_qkv": 8, "partial_rotary_factor": 0.5, "rope_interleaved": True}
    source = open_source(write_model("odd", auto_map={"AutoModelForCausalLM": "a.Own"}, **stray))
    assert source.model == open_source(write_model()).model
    assert all(name in " ".join(source.cautions) for name in (*stray, "a.Own"))
