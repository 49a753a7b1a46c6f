"""Weights as they are published, against what transformers and PEFT make of the same files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from family_support import SHAPE, logits_of, oracles, save_random, theirs
from model_support import export
from safetensors.numpy import load_file, save_file

import slicewise
from slicewise import InputError, load
from slicewise.families.catalogue import read_model
from slicewise.families.peft import peft_adapter
from slicewise.families.source import open_source
from slicewise.intake.resolve import resolve_config
from slicewise.spec.config import LoraConfig
from slicewise.spec.parameters import adapter_table

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(257, size=(1, 12))
SMALL = SHAPE | {"num_hidden_layers": 2, "hidden_size": 64, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "intermediate_size": 96}
SPARSE = SMALL | {"num_experts_per_tok": 2, "num_local_experts": 3}
QWEN = SPARSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "mlp_only_layers": [0]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}


@pytest.fixture(autouse=True)
def libraries():
    global torch, transformers, peft
    (torch, transformers), peft = oracles(), pytest.importorskip("peft")


def assert_same_weights(folder, model, tolerance=0.0):
    """As we read them, they are those of a model that transformers has in memory."""
    shutil.rmtree("plain", ignore_errors=True)
    plain = type(model)(
        type(model.config).from_dict(model.config.to_dict() | {"quantization_config": None})
    )
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    plain.save_pretrained("plain")
    ours, expected = (open_source(name).tensors for name in (folder, "plain"))
    assert ours.keys() == expected.keys()
    for tensor, values in ours.items():
        read = np.concatenate([rows for _, rows in values.chunks()]).astype(np.float32)
        wanted = expected[tensor].whole().reshape(read.shape)
        np.testing.assert_allclose(read, wanted, rtol=0, atol=tolerance, err_msg=tensor.name)


def rewrite(folder, change, **fields):
    """`change(name, tensor)` gives the tensors that take one's place, or None to keep it."""
    import safetensors.torch as files

    tensors = {}
    for file in [*Path(folder).glob("model*.safetensors*")]:
        for name, tensor in files.load_file(file).items() if file.suffix == ".safetensors" else ():
            tensors |= change(name, tensor.clone()) or {name: tensor.clone()}
        file.unlink()
    files.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def widened(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def test_fp8_in_blocks_is_what_transformers_dequantizes():
    def blocks(name, weight):
        if "_proj" not in name:
            return None
        scales = torch.rand(len(weight) // 16, weight.shape[1] // 32) / 100
        return {name: (100 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
    rewrite(save_random(QWEN), blocks, quantization_config=method)
    model = widened(
        "theirs", quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert_same_weights("theirs", model)
    export("theirs", "out")
    assert "quantization_config" not in Path("out/config.json").read_text()
    np.testing.assert_allclose(logits_of(theirs("out"), IDS), logits_of(model, IDS), atol=1e-5)


def test_mxfp4_experts_are_what_transformers_dequantizes():
    def packed(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return None
        shape = (3, weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(119, 124, shape, dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    config = SPARSE | {"model_type": "gpt_oss"}
    rewrite(save_random(config), packed, quantization_config={"quant_method": "mxfp4"})
    model = widened("theirs", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_same_weights("theirs", model)
    expected = logits_of(model.float(), IDS)
    np.testing.assert_allclose(load("theirs", devices=2).logits(IDS), expected, atol=1e-4)


@pytest.mark.parametrize("symmetric", [True, False])
def test_packed_int4_is_what_transformers_dequantizes(symmetric):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import pack_to_int32

    def packed(name, weight):
        if "_proj" not in name:
            return None
        codes = torch.randint(-8, 8, weight.shape, dtype=torch.int8)
        scales = (torch.rand(len(weight), weight.shape[1] // 32) / 20).bfloat16()
        zeros = pack_to_int32(torch.randint(-3, 3, scales.shape, dtype=torch.int8), 4, packed_dim=0)
        own = {
            "packed": pack_to_int32(codes, 4),
            "scale": scales,
            "shape": torch.tensor(weight.shape),
        }
        own |= {} if symmetric else {"zero_point": zeros}
        return {f"{name}_{part}": tensor for part, tensor in own.items()}

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": symmetric}}
    method = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head"],
    }
    method |= {"config_groups": {"group_0": group}, "quantization_status": "compressed"}
    config = QWEN if symmetric else SMALL | {"model_type": "llama"}
    rewrite(save_random(config), packed, quantization_config=method)
    options = transformers.CompressedTensorsConfig(dequantize=True)
    assert_same_weights("theirs", widened("theirs", quantization_config=options))


@pytest.mark.parametrize("config", [QWEN, SPARSE | {"model_type": "mixtral"}])
def test_fused_experts_are_the_same_model(config):
    theirs(save_random(config)).save_pretrained("fused", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file("fused/model.safetensors")
    assert_same_weights("fused", theirs("theirs"))


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LLAMA, TIED = SMALL | {"model_type": "llama"}, {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
        (LLAMA, {"target_modules": [*TABLES, "up_proj"], "alpha_pattern": {"up_proj": 3}}),
        (
            LLAMA | TIED,
            {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "model.norm"]},
        ),
        (LLAMA | TIED, {"target_modules": ["q_proj"], "trainable_token_indices": [9, 4]}),
        (LLAMA | TIED, {"target_modules": ["embed_tokens"]}),
        (LLAMA | TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (QWEN, {"target_modules": ["v_proj"], "target_parameters": EXPERTS}),
        (
            SPARSE | {"model_type": "gpt_oss"},
            {"target_parameters": EXPERTS[1:], "target_modules": []},
        ),
        ({"model_type": "gpt2", "n_layer": 1, "n_embd": 24, "vocab_size": 259}, {}),
    ],
)
def test_a_peft_adapter_is_a_model(config, options):
    base = theirs(save_random(config))
    if options.get("target_modules") == [*TABLES, "up_proj"]:
        base.resize_token_embeddings(262, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained("adapter")
    export("adapter", "merged")
    np.testing.assert_allclose(logits_of(theirs("merged"), IDS), logits_of(model, IDS), atol=1e-4)

    Path("theirs").rename("moved")
    with pytest.raises(InputError, match="base_model_name_or_path"):
        load("adapter")


def tune(*keys):
    usual = ["model.load=theirs", "data.train=synthetic", "data.seq_len=16", "data.batch_size=2"]
    usual += ["compute.dtype=float32", "run.steps=2", "optim.lr=0.02", "run.dir=run"]
    slicewise.train(None, [*usual, *keys], devices=1, quiet=True)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (QWEN | TIED, ["lora.targets=all,experts,head", "model.vocab_size=261"]),
        (SPARSE | {"model_type": "gpt_oss", "num_hidden_layers": 1}, ["lora.targets=experts,head"]),
    ],
)
def test_adapters_on_experts_and_tables_and_trained_rows_export_for_peft(config, keys):
    save_random(config)
    tune("lora.rank=2", "lora.tokens=" + ",".join(map(str, IDS[0, :3])), *keys)
    export("run", "merged"), export("run", "adapter", "--adapter"), export("adapter", "again")
    merged, base = theirs("merged"), theirs("theirs")
    expected = logits_of(merged, IDS)
    assert np.abs(expected[..., :259] - logits_of(base, IDS)).max() > 0.1
    base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    for model in (peft.PeftModel.from_pretrained(base, "adapter"), theirs("again")):
        np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-4)


def test_a_vision_tower_is_not_trained_and_an_export_carries_it_through(capsys):
    text = SMALL | {"num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=1
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained("theirs")
    Path("theirs/preprocessor_config.json").write_text("{}")
    np.testing.assert_allclose(
        load("theirs", devices=1).logits(IDS), logits_of(model, IDS), atol=1e-4
    )
    assert "vision tower is left out" in capsys.readouterr().err

    tune()
    assert "carried through" in export("run", "out")["notes"][0]
    before, after = (load_file(f"{name}/model.safetensors") for name in ("theirs", "out"))
    assert before.keys() == after.keys() and Path("out/preprocessor_config.json").exists()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name}
    whole = theirs("out")
    assert type(whole) is type(model)

    shutil.rmtree("theirs")
    assert "vision tower is left out" in export("run", "text")["notes"][0]
    np.testing.assert_allclose(logits_of(theirs("text"), IDS), logits_of(whole, IDS), atol=1e-5)


@pytest.mark.parametrize("kind", ["llama4", "gpt_neox"])
def test_peft_takes_adapters_beside_a_tower_and_on_heads_that_are_joined_in_turn(kind):
    config = transformers.GPTNeoXConfig(**{k: v for k, v in SMALL.items() if k != "head_dim"})
    build = transformers.GPTNeoXForCausalLM
    if kind == "llama4":
        sizes = dict.fromkeys(
            ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8
        )
        text = SPARSE | {"intermediate_size_mlp": 40}
        config = transformers.Llama4Config(text_config=text, vision_config=VISION | sizes)
        build = transformers.Llama4ForConditionalGeneration
    base = build(config).eval()
    base.save_pretrained("theirs")
    source = open_source("theirs")
    lora = LoraConfig(rank=2, targets=["all", "head", *["experts"] * (kind == "llama4")])
    random, table = np.random.default_rng(0), adapter_table(source.model, lora)
    factors = {path: random.normal(0, 0.1, one.shape).astype("f4") for path, one in table.items()}
    fields, arrays = peft_adapter(
        source.family, source.model, lora, factors, None, False, bool(source.outer)
    )
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(
        json.dumps(fields | {"base_model_name_or_path": "theirs"})
    )
    save_file(
        {name: x.copy(order="C") for name, x in arrays.items()}, "adapter/adapter_model.safetensors"
    )

    export("adapter", "merged")
    expected = logits_of(peft.PeftModel.from_pretrained(base, "adapter"), IDS)
    np.testing.assert_allclose(logits_of(build.from_pretrained("merged"), IDS), expected, atol=1e-4)
    path = "layers.expert_up" if kind == "llama4" else "layers.key"
    change = 2 * factors[f"{path}_lora_a"] @ factors[f"{path}_lora_b"]
    before, after = np.zeros((2, *change.shape), np.float32)
    for name, weight in (("theirs", before), ("merged", after)):
        open_source(name).fill(weight, path, [slice(0, size) for size in change.shape])
    np.testing.assert_allclose(after - before, change, atol=1e-6)


def test_a_text_model_that_was_saved_with_nested_names_loads():
    model = theirs(save_random(LLAMA))
    rewrite("theirs", lambda name, x: {name.replace("model.", "model.language_model.", 1): x})
    assert_same_weights("theirs", model)


def test_llama4_with_a_module_for_each_expert_is_the_same_model():
    def single(name, stack):
        if ".experts." not in name:
            return None
        module, _, own = name.rpartition(".")
        names = own.removesuffix("_proj").split("_")
        return {
            f"{module}.{number}.{part}_proj.weight": matrix.T.contiguous()
            for number, expert in enumerate(stack)
            for part, matrix in zip(names, expert.chunk(len(names), -1), strict=True)
        }

    config = SPARSE | {"model_type": "llama4_text", "intermediate_size_mlp": 40}
    expected = logits_of(theirs(save_random(config)), IDS)
    rewrite("theirs", single)
    export("theirs", "again")
    np.testing.assert_allclose(logits_of(theirs("again"), IDS), expected, atol=1e-5)

    keys = ["model.load=theirs", "data.train=synthetic", "lora.rank=2", "lora.targets=up_proj"]
    assert resolve_config(None, keys).lora.targets == ("shared_up",)


def test_gpt_oss_trains_without_the_balance_loss_that_its_config_leaves_off():
    config = SPARSE | {"model_type": "gpt_oss", "router_aux_loss_coef": 0.9}
    assert read_model(config)[1].balance_loss == 0
    assert read_model(config | {"output_router_logits": True})[1].balance_loss == 1.8
