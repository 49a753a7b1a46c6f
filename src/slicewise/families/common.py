"""The fields and module names that the families which descend from Llama share."""

from collections.abc import Sequence

from slicewise.families.family import Json
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig, RopeScaling, yarn_magnitude

MODULES = {
    "model.embed_tokens": "embedding",
    "model.layers.{}.input_layernorm": "attention_norm",
    "model.layers.{}.self_attn.q_proj": "query",
    "model.layers.{}.self_attn.k_proj": "key",
    "model.layers.{}.self_attn.v_proj": "value",
    "model.layers.{}.self_attn.o_proj": "attention_out",
    "model.layers.{}.self_attn.q_norm": "query_norm",
    "model.layers.{}.self_attn.k_norm": "key_norm",
    "model.layers.{}.post_attention_layernorm": "mlp_norm",
    "model.layers.{}.mlp.gate_proj": "gate",
    "model.layers.{}.mlp.up_proj": "up",
    "model.layers.{}.mlp.down_proj": "down",
    "model.norm": "final_norm",
    "lm_head": "head",
}
# Where a block's output is normed, the old name means what it says.
SANDWICH_MODULES = MODULES | {
    "model.layers.{}.post_attention_layernorm": "attention_out_norm",
    "model.layers.{}.pre_feedforward_layernorm": "mlp_norm",
    "model.layers.{}.post_feedforward_layernorm": "mlp_out_norm",
}
DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11_008,
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "attention_bias": False,
    "rope_theta": 10_000.0,
}
_FIELDS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_ACTIVATIONS = {  # of several names, the first is written
    "silu": ("silu", "swish"),
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"),
    "relu": ("relu",),
    "relu2": ("relu2",),
}
_LAYER_TYPES = {"sliding_attention": "L", "full_attention": "G"}

# RoPE has `rope_parameters` in transformers 5, and `rope_theta` and `rope_scaling` in 4.
_FACTOR = {"factor": "factor"}
_ORIGINAL = _FACTOR | {"original_positions": "original_max_position_embeddings"}
_ROPE_FIELDS = {
    "none": {},
    "linear": _FACTOR,
    "llama3": _ORIGINAL | {"slow_turns": "low_freq_factor", "fast_turns": "high_freq_factor"},
    "yarn": _ORIGINAL
    | {"slow_turns": "beta_slow", "fast_turns": "beta_fast"}
    | {"truncate": "truncate", "attention_factor": "attention_factor"},
}
_OTHER_KEYS = {"rope_type", "type", "rope_theta", "mscale", "mscale_all_dim", "finetuned"}
_ROPE_KEYS = _OTHER_KEYS.union(*(fields.values() for fields in _ROPE_FIELDS.values()))


def read_shape(config: Json, activation: str = "hidden_act") -> Json:
    keys = {ours: config[theirs] for ours, theirs in _FIELDS.items()}
    keys["head_dim"] = keys["head_dim"] or keys["width"] // keys["heads"]
    return keys | {"activation": read_activation(config, activation)} | read_rope(config)


def write_shape(model: ModelConfig, activation: str = "hidden_act") -> Json:
    config = {theirs: getattr(model, ours) for ours, theirs in _FIELDS.items()}
    return config | {activation: write_activation(model)} | write_rope(model)


def read_activation(config: Json, field: str) -> str:
    for ours, theirs in _ACTIVATIONS.items():
        if config[field] in theirs:
            return ours
    raise InputError(f"{field}={config[field]} is not supported")


def write_activation(model: ModelConfig) -> str:
    return _ACTIVATIONS[model.activation][0]


def attention_biases(config: Json) -> Json:
    return dict.fromkeys(("qkv_bias", "out_bias"), config["attention_bias"])


def read_routing(config: Json) -> Json:
    """Their balance loss is k when the load is even, and ours is 1."""
    k, weight = config["num_experts_per_tok"], config["router_aux_loss_coef"]
    return {"experts_per_token": k, "balance_loss": weight * k, "router_z_loss": 0}


def write_routing(model: ModelConfig) -> Json:
    k = model.experts_per_token
    return {"num_experts_per_tok": k, "router_aux_loss_coef": model.balance_loss / k}


def read_windows(config: Json, window: int | None, usual: Sequence[bool]) -> Json:
    """`usual` says which layers are local where the config has no `layer_types`."""
    letters = ["L" if local else "G" for local in usual]
    if types := config.get("layer_types"):
        if unknown := set(types) - _LAYER_TYPES.keys():
            raise InputError(f"the layer type {min(unknown)} is not supported")
        if len(types) != len(letters):
            raise InputError(f"layer_types names {len(types)} layers, of {len(letters)}")
        letters = [_LAYER_TYPES[kind] for kind in types]
    if not window or "L" not in letters:
        return {}
    text = "".join(letters)
    period = next(n for n in range(1, len(text) + 1) if (text[:n] * len(text)).startswith(text))
    return {"window": window, "window_pattern": text[:period]}


def layer_types(model: ModelConfig) -> list[str]:
    return ["sliding_attention" if window else "full_attention" for window in model.windows]


def require_whole_heads(model: ModelConfig) -> None:
    if model.width % model.heads:
        raise InputError("transformers wants model.heads to divide model.width")


def read_rope(config: Json) -> Json:
    new = config.get("rope_parameters") or {}
    given = config.get("rope_scaling") or new
    theta = given.get("rope_theta") or new.get("rope_theta") or config["rope_theta"]
    return {"rope_theta": theta, "rope_scaling": read_scaling(given, config)}


def read_scaling(given: Json, config: Json) -> Json:
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind != "default" and kind not in _ROPE_FIELDS:
        raise InputError(f"the RoPE type {kind} is not supported, only linear, llama3 and yarn")
    for key, value in given.items():
        if (
            key not in _ROPE_KEYS
            and value is not None
            and (key, value) != ("partial_rotary_factor", 1)
        ):
            raise InputError(f"RoPE's {key}={value} is not supported")
    if kind == "default":
        return {}
    positions = config["max_position_embeddings"]
    given = {"original_max_position_embeddings": positions} | given
    if outer := config.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = outer
    keys = {ours: given.get(theirs) for ours, theirs in _ROPE_FIELDS[kind].items()}
    if kind == "yarn":
        keys["factor"] = factor = keys["factor"] or positions / keys["original_positions"]
        if not keys["attention_factor"] and given.get("mscale") and given.get("mscale_all_dim"):
            top, bottom = (yarn_magnitude(factor, given[k]) for k in ("mscale", "mscale_all_dim"))
            keys["attention_factor"] = top / bottom
    elif missing := [_ROPE_FIELDS[kind][key] for key, value in keys.items() if value is None]:
        raise InputError(f"RoPE of type {kind} needs {missing[0]}")
    return {"type": kind} | {key: value for key, value in keys.items() if value is not None}


def write_rope(model: ModelConfig) -> Json:
    scaling = write_scaling(model.rope_scaling)
    return {
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling if model.rope_scaling.type != "none" else None,
        "rope_parameters": scaling | {"rope_theta": model.rope_theta},
    }


def write_scaling(scaling: RopeScaling) -> Json:
    fields = {theirs: getattr(scaling, ours) for ours, theirs in _ROPE_FIELDS[scaling.type].items()}
    if fields.get("truncate"):
        del fields["truncate"]  # the default, and unknown to transformers 4
    return {"rope_type": scaling.type.replace("none", "default")} | fields
