"""Gemma 3's text model: Gemma 2 with normed queries and keys, and a RoPE for the local layers."""

from slicewise.families import common, gemma2
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig

_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "final_logit_softcapping": None,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}


def _read(config: Json) -> Json:
    ropes = config.get("rope_parameters") or {}
    full, local = (ropes.get(kind) or {} for kind in ("full_attention", "sliding_attention"))
    outer = config | {"rope_parameters": full | (config.get("rope_scaling") or {})}
    return gemma2.read(outer | {"rope_scaling": None}, config["sliding_window_pattern"]) | {
        "qk_norm": "head",
        "attention_softcap": 0,  # the config has the field, and the model never applies it
        "local_rope_theta": local.get("rope_theta") or config["rope_local_base_freq"],
        "local_rope_scaling": common.read_scaling(local, config),
    }


def _write(model: ModelConfig) -> Json:
    config, (theta, scaling) = gemma2.write(model), model.rope(local=True)
    local = common.write_scaling(scaling) | {"rope_theta": theta}
    return config | {
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "rope_local_base_freq": theta,
        "sliding_window_pattern": [*model.windows, 0].index(0) + 1,
    }


GEMMA3 = Family(
    "gemma3_text", "Gemma3ForCausalLM", _read, _write, common.SANDWICH_MODULES, _DEFAULTS
)
