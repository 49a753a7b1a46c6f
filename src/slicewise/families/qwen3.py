"""Qwen3: each head's queries and keys are normed."""

from slicewise.families import common, qwen2
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig


def _read(config: Json) -> Json:
    shape = common.read_shape(config) | qwen2.read_windows(config)
    return shape | common.attention_biases(config) | {"qk_norm": "head"}


def _write(model: ModelConfig) -> Json:
    return qwen2.write(model) | {"attention_bias": model.qkv_bias}


_DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
QWEN3 = Family("qwen3", "Qwen3ForCausalLM", _read, _write, common.MODULES, _DEFAULTS)
