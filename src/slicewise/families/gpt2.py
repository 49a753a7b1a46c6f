"""GPT-2: learned positions, LayerNorm, biases, and one matrix for queries, keys and values."""

from slicewise.families.common import read_activation, write_activation
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig

_FIELDS = {  # with their defaults
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "vocab_size": ("vocab_size", 50_257),
    "max_positions": ("n_positions", 1024),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
    "scale_attention_by_depth": ("scale_attn_by_inverse_layer_idx", False),
}
_ALIASES = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_MODULES: dict[str, str | tuple[str, ...]] = {
    "transformer.wte": "embedding",
    "transformer.wpe": "positions",
    "transformer.h.{}.ln_1": "attention_norm",
    "transformer.h.{}.attn.c_attn": ("query", "key", "value"),
    "transformer.h.{}.attn.c_proj": "attention_out",
    "transformer.h.{}.ln_2": "mlp_norm",
    "transformer.h.{}.mlp.c_fc": "up",
    "transformer.h.{}.mlp.c_proj": "down",
    "transformer.ln_f": "final_norm",
    "lm_head": "head",
}


def _read(config: Json) -> Json:
    config = config | {own: config[usual] for usual, own in _ALIASES.items() if usual in config}
    return {ours: config[theirs] for ours, (theirs, _) in _FIELDS.items()} | {
        "activation": read_activation(config, "activation_function"),
        "attention_scale": None if config["scale_attn_weights"] else 1.0,
        "positions": "learned",
        "norm": "layernorm",
        "gated_mlp": False,
        "bias": True,
    }


def _write(model: ModelConfig) -> Json:
    return {theirs: getattr(model, ours) for ours, (theirs, _) in _FIELDS.items()} | {
        "activation_function": write_activation(model).replace("gelu_pytorch_tanh", "gelu_new"),
        "scale_attn_weights": model.attention_scale != 1,
        "n_ctx": model.max_positions,  # an older name, and the one that llama.cpp reads
    }


_DEFAULTS = dict(_FIELDS.values()) | {"activation_function": "gelu_new", "scale_attn_weights": True}
GPT2 = Family("gpt2", "GPT2LMHeadModel", _read, _write, _MODULES, _DEFAULTS, transposed=False)
