"""LoRA on few chips: narrow bases, adapters on experts and tables, new tokens and bf16 moments."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from model_support import export, llama_tensors, write_chats, write_model
from safetensors.numpy import load_file
from support import assert_close, column, mesh_of, saved_weights, write_corpus

import slicewise
from slicewise.data.tokenizer import load_tokenizer
from slicewise.families.catalogue import read_model
from slicewise.families.source import open_source
from slicewise.families.tensor_files import Planned, write_tensors
from slicewise.inference import loading
from slicewise.inference.frozen import Holding
from slicewise.intake.request import new_request
from slicewise.model.low_bit import NF4, quantize, rounded
from slicewise.model.weights import describe_stored
from slicewise.spec.blocks import Parameter
from slicewise.spec.config import OptimConfig
from slicewise.spec.parameters import parameter_table
from slicewise.spec.stored import Stages
from slicewise.training.optimizer import make_optimizer
from slicewise.training.program import Program
from slicewise.training.state import bytes_on_device

EVERYWHERE = ["lora.rank=3", "lora.targets=all,experts,embedding,head", "lora.tokens=5,200"]


def tune(*keys, devices=1):
    usual = ["model.load=base", "data.seq_len=32", "compute.dtype=float32", "data.batch_size=4"]
    keys = [*usual, "optim.schedule=constant", "optim.warmup_steps=0", *keys]
    return slicewise.train(None, keys, devices=devices, quiet=True)


def with_tokens(folder, *tokens):
    tokenizer = load_tokenizer("bytes").portable
    Path(folder).mkdir(exist_ok=True)
    for name, content in tokenizer.files.items():
        Path(folder, name).write_bytes(content)
    model = tokenizer.model.from_str(tokenizer.model.to_str())
    model.add_special_tokens(list(tokens))
    model.save(f"{folder}/tokenizer.json")
    return folder


def sparse_model(layers=1):
    """Mixtral, with rows that fill two groups of scales and a part of a third."""
    config = {
        "model_type": "mixtral",
        "num_hidden_layers": layers,
        "hidden_size": 134,
        "head_dim": 8,
    }
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}
    config |= {"num_local_experts": 4, "vocab_size": 257, "max_position_embeddings": 64}
    family, model = read_model(config)
    random, tensors = np.random.default_rng(0), {}
    for one in family.tensors(model):
        x = (random.normal(len(one.shape) == 1, 0.08, one.shape)).astype(ml_dtypes.bfloat16)
        tensors[one.name] = Planned(x.shape, x.dtype, [x])
    Path("base").mkdir()
    write_tensors(Path("base/model.safetensors"), tensors)
    Path("base/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("kind", "rows"), [("int8", 256), ("nf4", 256), ("nf4", 134), ("nf4", 67)])
def test_a_low_bit_matrix_has_the_nearest_level_of_its_group_on_any_mesh(kind, rows):
    # The ends of QLoRA's table, and the two levels beside zero (its appendix E).
    assert NF4[[0, 1, 6, 7, 8, 14, 15]] == pytest.approx(
        [-1, -0.6961928, -0.0910500, 0, 0.0795803, 0.7229568, 1], abs=1e-6
    )
    weight = np.random.default_rng(0).normal(size=(2, rows, 6)).astype(np.float32)
    weight[0, :64, 0], expected = 0, []
    levels = NF4 if kind == "nf4" else np.arange(-127, 128) / 127
    for group in np.split(weight, range(64, rows, 64), axis=1):
        scale = np.abs(group).max(1, keepdims=True).astype(ml_dtypes.bfloat16).astype(np.float32)
        nearest = np.abs(group[..., None] - scale[..., None] * levels).argmin(-1)
        expected.append(levels[nearest] * scale)
    mesh = mesh_of(fsdp=2, tensor=2)
    with jax.set_mesh(mesh):
        spec = P(None, None if rows % 2 else "fsdp", "tensor")
        held = jax.device_put(weight, NamedSharding(mesh, spec))
        np.testing.assert_allclose(rounded(held, kind), np.concatenate(expected, 1), atol=1e-6)
        codes, _ = jax.eval_shape(lambda x: quantize(x, kind), held)
    assert codes.size * codes.dtype.itemsize == 12 * (rows if kind == "int8" else -(-rows // 2))


def test_a_frozen_base_takes_its_bits_on_the_devices_and_in_the_plan():
    write_model(tensors=llama_tensors(ml_dtypes.bfloat16))
    keys = ["model.load=base", "lora.rank=1", "data.train=synthetic"]
    assert new_request(None, keys).running.lora.base_dtype == "bfloat16"
    large = ["model.preset=llama3-8b", "lora.rank=1", "data.train=synthetic", "data.batch_size=1"]
    tables, matrices = 2 * 128_256 * 4096, 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336)
    planned = {}
    for kind, bits in {"bfloat16": 16, "int8": 8.25, "nf4": 4.25}.items():
        keys, expected = [*large, f"lora.base_dtype={kind}"], 2 * tables + matrices * bits / 8
        program = Program.on(new_request(None, keys).running, jax.devices()[:1])
        assert bytes_on_device(program) == pytest.approx(expected, rel=0.01)
        plan = slicewise.plan(None, [*keys, "compute.remat=full"], on="h100-1")
        planned[kind] = plan["layouts"][0]["hbm_gib"] - expected / 2**30
    assert max(planned.values()) - min(planned.values()) < 0.5


@pytest.mark.slow
def test_a_low_bit_base_is_read_a_layer_at_a_time_in_a_pipelines_order():
    sparse_model(layers=3)
    source, mesh, path = open_source("base"), mesh_of(pipeline=2, fsdp=2), "layers.expert_down"
    stages, table = Stages(2, 1, 3), {path: parameter_table(source.model)[path]}
    holding = Holding(source.model, "int8", mesh, stages, jnp.uint16)
    held = holding.read(loading.weight_reader(source, mesh), describe_stored(table, mesh, stages))
    codes, scales = (np.float32(held[name]) for name in (path, f"{path}_absmax"))
    expected = np.zeros((4, 4, 128, 134), np.float32)  # the last stage has an empty slot
    source.fill(expected[:3], path, [slice(0, size) for size in table[path].shape])
    step = scales.repeat(64, axis=2) / 127
    assert (np.abs(codes * step - expected) <= 0.501 * step).all()


def test_second_moments_in_bfloat16_follow_float32s_through_steps_below_their_precision():
    def second_moment(dtype):
        optim = OptimConfig(beta2=0.999, moments_dtype=dtype)
        optimizer = make_optimizer(optim, {"w": Parameter((512,), (None,), "matrix")})
        weights = {"w": jnp.linspace(1, 2, 512)}

        def step(state, size):
            return optimizer.update({"w": size * weights["w"]}, state, weights)[1], None

        sizes = jnp.repeat(jnp.array([1.0, 0.1]), 1500)
        state = jax.lax.scan(step, optimizer.init(weights), sizes)[0][0]
        return getattr(state, "inner", state).nu["w"]

    narrow, wide = second_moment("bfloat16"), second_moment("float32")
    assert narrow.dtype == jnp.bfloat16
    assert np.mean(narrow / wide) == pytest.approx(1, abs=0.02)  # to the nearest, it is 1.4 or more


def test_bad_keys_for_a_frozen_model_are_named():
    write_model()
    for keys, message in {
        "lora.base_dtype=nf4": "set lora.rank",
        "lora.rank=2 lora.targets=experts": "lora.targets has experts",
        "lora.rank=2 lora.tokens=257": "ids end at 256",
        "model.vocab_size=200": "model.vocab_size=200 does not fit",
    }.items():
        with pytest.raises(slicewise.InputError, match=message):
            tune("data.train=synthetic", *keys.split())


@pytest.mark.slow
def test_a_4_bit_base_with_adapters_everywhere_trains_alike_on_a_mesh_and_merges(monkeypatch):
    sparse_model()
    keys = [*EVERYWHERE, "lora.base_dtype=nf4", f"data.train={write_corpus()}", "run.steps=2"]
    keys += ["optim.name=sgd", "optim.lr=0.3"]
    tune(*keys, "run.dir=one", "data.batch_size=8")
    mesh = ["mesh.ici.tensor=2", "mesh.ici.expert=2"]
    tune(*keys, "run.dir=many", "data.batch_size=8", *mesh, devices=4)
    assert column("many", "grad_norm") == pytest.approx(column("one", "grad_norm"), rel=1e-4)
    assert_close(saved_weights("many"), saved_weights("one"), 1e-4)

    assert export("one", "narrow")["dtype"] == "bfloat16"
    export("one", "wide", "--dtype", "float32")
    ids = np.arange(190, 210)[None]
    merged = slicewise.load("wide", devices=1).logits(ids)
    monkeypatch.setattr(loading, "device_memory", lambda device: 10**6)
    small = slicewise.load("one", devices=1)  # which computes as training did
    assert small._weights["layers.expert_up"].dtype == jnp.uint8
    np.testing.assert_allclose(small.logits(ids), merged, atol=1e-4)
    first = small.generate(ids[0].tolist(), temperature=0, max_tokens=2)["token_ids"]
    assert first[0] == merged[0, -1].argmax()


@pytest.mark.slow
def test_lora_learns_to_stop_at_a_token_that_its_base_never_learnt_or_had():
    tensors = llama_tensors(ml_dtypes.bfloat16)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.concatenate([tensors[name], np.zeros_like(tensors[name][:2])])
    with_tokens(write_model(tensors=tensors, vocab_size=259), "<stop>", "<spare>", "<turn>")
    turn = "<turn>{{ m.content }}<stop>"
    Path("base/chat_template.jinja").write_text(
        "{% for m in messages %}" + turn + "{% endfor %}{{ '<turn>' if add_generation_prompt }}"
    )
    write_chats("a.jsonl", [("Hi", "Ahoy")] * 20)
    keys = ["lora.rank=4", "data.train=a.jsonl", "data.field=messages", "optim.lr=1e-2"]
    keys += ["data.seq_len=16", "optim.moments_dtype=bfloat16", "run.dir=run"]
    tune(*keys, "run.steps=30")
    tune(*keys, "run.steps=60")
    config = json.loads(Path("run/run.json").read_text())["config"]
    assert (config["lora"]["tokens"], config["model"]["vocab_size"]) == ([257, 259], 260)
    said = slicewise.load("run", devices=1).generate(
        [{"role": "user", "content": "Hi"}], temperature=0, max_tokens=9
    )
    assert (said["text"], said["stopped"]) == ("Ahoy", "end")


@pytest.mark.slow
def test_a_larger_tokenizer_gets_rows_that_start_at_the_mean_and_train():
    write_model()
    Path("a.txt").write_text("ab<new> " * 300)
    keys = [f"data.tokenizer={with_tokens('larger', '<new>', '<pad>')}", "data.train=a.txt"]
    tune(*keys, "run.dir=run", "run.steps=1", "optim.lr=1e-3", "optim.weight_decay=0", devices=2)
    export("run", "out")
    name = "model.embed_tokens.weight"
    before, after = llama_tensors()[name], load_file("out/model.safetensors")[name]
    assert len(after) == json.loads(Path("out/config.json").read_text())["vocab_size"] == 259
    np.testing.assert_allclose(after[258], before.mean(0), atol=1e-6)
    np.testing.assert_allclose(np.abs(after[257] - before.mean(0)), 1e-3, rtol=0.01)
