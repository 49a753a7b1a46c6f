"""Mistral, whose layers all have the window, and Ministral, where some do."""

from slicewise.families import common
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig

DEFAULTS = common.DEFAULTS | {
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}


def read(config: Json) -> Json:
    usual = [True] * config["num_hidden_layers"]
    return common.read_shape(config) | common.read_windows(config, config["sliding_window"], usual)


def write(model: ModelConfig) -> Json:
    return common.write_shape(model) | {"sliding_window": max(model.windows) or None}


def _write_mixed(model: ModelConfig) -> Json:
    return write(model) | {"layer_types": common.layer_types(model)}


MISTRAL = Family("mistral", "MistralForCausalLM", read, write, common.MODULES, DEFAULTS)
MINISTRAL = Family(
    "ministral", "MinistralForCausalLM", read, _write_mixed, common.MODULES, DEFAULTS
)
