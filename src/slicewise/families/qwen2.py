"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window in the upper layers."""

from slicewise.families import common
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig

DEFAULTS = common.DEFAULTS | {
    "num_key_value_heads": 32,
    "intermediate_size": 22_016,
    "vocab_size": 151_936,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def read_windows(config: Json) -> Json:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    usual = [layer >= config["max_window_layers"] for layer in range(config["num_hidden_layers"])]
    return common.read_windows(config, window, usual)


def write(model: ModelConfig) -> Json:
    return common.write_shape(model) | {
        "use_sliding_window": any(model.windows),
        "sliding_window": max(model.windows) or None,
        "max_window_layers": model.windows.count(0),
        "layer_types": common.layer_types(model),
    }


def _read(config: Json) -> Json:
    return common.read_shape(config) | read_windows(config) | {"qkv_bias": True}


QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    _read,
    write,
    common.MODULES,
    DEFAULTS,
    tokenizer_class="Qwen2Tokenizer",
)
