"""Gemma 2: norms on both sides of a block, soft-capping, and a window in every other layer."""

from slicewise.families import common
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig

DEFAULTS = common.DEFAULTS | {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}


def read(config: Json, period: int = 2) -> Json:
    usual = [(layer + 1) % period > 0 for layer in range(config["num_hidden_layers"])]
    return {
        **common.read_shape(config, "hidden_activation"),
        **common.read_windows(config, config["sliding_window"], usual),
        **common.attention_biases(config),
        "norm": "rmsnorm1p",
        "norm_placement": "both",
        "scale_embeddings": True,
        "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
        "attention_softcap": config["attn_logit_softcapping"],
        "logit_softcap": config["final_logit_softcapping"],
    }


def write(model: ModelConfig) -> Json:
    common.require_whole_heads(model)
    scale = model.attention_scale
    return common.write_shape(model, "hidden_activation") | {
        "attention_bias": model.qkv_bias,
        "sliding_window": model.window or model.max_positions,
        "layer_types": common.layer_types(model),
        "query_pre_attn_scalar": max(round(scale**-2), 1) if scale else model.head_dim,
        "attn_logit_softcapping": model.attention_softcap or None,
        "final_logit_softcapping": model.logit_softcap or None,
    }


GEMMA2 = Family("gemma2", "Gemma2ForCausalLM", read, write, common.SANDWICH_MODULES, DEFAULTS)
