import jax
import numpy as np
import pytest
from support import assert_close, mesh_of, random_weights

from slicewise.data.tokenizer import Bytes
from slicewise.inference.trained import Model
from slicewise.spec.config import ComputeConfig, Config, ModelConfig

pytestmark = pytest.mark.slow
SHAPE = {"layers": 2, "width": 24, "heads": 4, "mlp_width": 20, "vocab_size": 37}


def llama(transformers, w):
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=24, num_attention_heads=4, num_key_value_heads=2,
        intermediate_size=20, vocab_size=37, rms_norm_eps=1e-5,
    )  # fmt: skip
    names = {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "self_attn.o_proj": "attention_out",
        **{f"self_attn.{name[0]}_proj": name for name in ("query", "key", "value")},
        **{f"mlp.{name}_proj": name for name in ("gate", "up", "down")},
    }
    state = {
        f"model.layers.{layer}.{theirs}.weight": w[f"layers.{ours}"][layer].T
        for theirs, ours in names.items()
        for layer in range(2)
    }
    state |= {"model.embed_tokens.weight": w["embedding"], "model.norm.weight": w["final_norm"]}
    return transformers.LlamaForCausalLM(config), state | {"lm_head.weight": w["head"]}


def gpt2(transformers, w):
    config = transformers.GPT2Config(n_layer=2, n_embd=24, n_head=4, n_inner=20, vocab_size=37)
    names = {
        "ln_1": ["attention_norm"],
        "ln_2": ["mlp_norm"],
        "attn.c_attn": ["query", "key", "value"],
        "attn.c_proj": ["attention_out"],
        "mlp.c_fc": ["up"],
        "mlp.c_proj": ["down"],
    }
    state = {"wte.weight": w["embedding"], "wpe.weight": w["positions"]}
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        state[f"ln_f.{kind}"] = w[f"final_norm{suffix}"]
        for theirs, ours in names.items():
            joined = np.concatenate([w[f"layers.{name}{suffix}"] for name in ours], axis=-1)
            state |= {f"h.{layer}.{theirs}.{kind}": joined[layer] for layer in range(2)}
    state = {f"transformer.{name}": array for name, array in state.items()}
    return transformers.GPT2LMHeadModel(config), state | {"lm_head.weight": w["embedding"]}


@pytest.mark.parametrize(("family", "keys"), [(llama, {"kv_heads": 2}), (gpt2, {"preset": "gpt2"})])
def test_logits_match_transformers(family, keys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = ModelConfig(**SHAPE, **keys)
    weights, tokens = random_weights(model), np.random.default_rng(0).integers(37, size=(2, 150))
    theirs, state = family(transformers, weights)
    theirs.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    expected = theirs.eval()(torch.tensor(tokens)).logits.detach().numpy()
    compute = ComputeConfig(dtype="float32", attention="blocked")
    ours = Model(jax.device_put(weights), Config(model=model), compute, Bytes(), mesh_of())
    assert_close(ours.logits(tokens), expected)
