"""All families: the one that a config.json belongs to, and one that can express a model."""

import math
from collections.abc import Collection

from slicewise.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    llama4,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from slicewise.families.family import Family, Json
from slicewise.families.ropes import with_image_rope, write_scaling
from slicewise.spec.blocks import BLOCKS, block_names, blocks_of, with_block_options
from slicewise.spec.config_file import flatten, make_config
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig
from slicewise.spec.plugins import Registry

BUILT_IN = {
    family.model_type: family
    for family in (
        llama.LLAMA,
        mistral.MISTRAL,
        mistral.MINISTRAL,
        qwen2.QWEN2,
        qwen3.QWEN3,
        gemma2.GEMMA2,
        gemma3.GEMMA3,
        olmo2.OLMO2,
        gpt2.GPT2,
        mixtral.MIXTRAL,
        qwen3_moe.QWEN3_MOE,
        phi3.PHI3,
        smollm3.SMOLLM3,
        olmo3.OLMO3,
        granite.GRANITE,
        gpt_neox.GPT_NEOX,
        ministral3.MINISTRAL3,
        glm4_moe.GLM4_MOE,
        minimax_m2.MINIMAX_M2,
        deepseek_v3.DEEPSEEK_V3,
        deepseek_v3.KIMI_K2,
        glm4_moe_lite.GLM4_MOE_LITE,
        gpt_oss.GPT_OSS,
        llama4.LLAMA4,
        qwen3_5.QWEN3_5,
        qwen3_5_moe.QWEN3_5_MOE,
        qwen3_next.QWEN3_NEXT,
        gemma4.GEMMA4,
        gemma4.GEMMA4_UNIFIED,
    )
}
FAMILIES = Registry("family", BUILT_IN)
# Fields that change the arithmetic in any family, with the one value that is supported. A family
# that has one of them among its defaults deals with it itself.
_ONLY = {
    "quantization_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "add_cross_attention": False,
    "clip_qkv": None,
    "per_layer_config": None,
}
_NOT_ARITHMETIC = {
    *("preset", "load", "init_std", "mup_base_width", "bias"),
    *("z_loss", "balance_loss", "router_z_loss", "balance_rate", "mtp_layers", "mtp_loss"),
    *("dropout", "capacity_factor", "random_routing"),
}
_EXPERTS = {
    *("experts", "experts_per_token", "expert_width", "expert_bias", "expert_norms"),
    *("router", "router_bias", "balance_bias", "normalize_gates", "gate_scale", "gate_inputs"),
}
_LATENT = {"latent_rank", "query_rank", "latent_rope_dim", "value_dim"}


def read_model(config: Json) -> tuple[Family, ModelConfig]:
    if not (kind := str(config.get("model_type") or "")):
        raise InputError("model_type is missing")
    family = FAMILIES[kind]
    # Many families were released with their code, which transformers now has under the same name.
    own = str((config.get("auto_map") or {}).get("AutoModelForCausalLM", family.architecture))
    if not FAMILIES.code(kind) and own.rpartition(".")[2] != family.architecture:
        raise InputError("auto_map names the model's own code, which is never run")
    for field, supported in _ONLY.items():
        if field not in family.defaults and config.get(field) not in (None, {}, supported):
            raise InputError(f"{field}={str(config[field])[:80]} is not supported")
    try:
        keys = flatten({"model": family.read(dict(family.defaults) | config)})
    except KeyError as error:
        raise InputError(f"{error.args[0]} is missing") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"a field has a value of the wrong kind ({error})") from None
    partial = keys.get("model.rope_fraction", 1)
    if partial != 1 and not FAMILIES.code(kind) and "partial_rotary_factor" not in family.defaults:
        raise InputError(f"partial_rotary_factor={partial} is not supported in a {kind} model")
    return family, with_block_options(make_config(keys | {"data.seq_len": 1}).model)


def write_model(model: ModelConfig, origin: Json) -> tuple[Family, Json]:
    """A family expresses a model if what it writes reads back as the same arithmetic.

    The family that the model came from is tried first, and keeps its other fields.
    """
    misses: list[tuple[float, str]] = []
    first = str(origin.get("model_type")).lower()
    replaced = [
        name for name in block_names(model) if name in BLOCKS.built_in and BLOCKS.code(name)
    ]
    for name, family in sorted(FAMILIES.all().items(), key=lambda one: one[0] != first):
        if replaced and not FAMILIES.code(name):
            misses.append((1, f"{name}, can't express a plugin's block {replaced[0]}"))
            continue
        # No file of code is exported for an `auto_map` to name.
        kept = {key: origin[key] for key in origin if key != "auto_map"} if name == first else {}
        named = {"model_type": family.model_type, "architectures": [family.architecture]}
        if "partial_rotary_factor" in family.defaults:  # which may not be 1
            kept = kept | {"partial_rotary_factor": 1.0}
        try:
            config = with_image_rope(kept | named | family.write(model), kept)
            lost = differences(model, read_model(config)[1], but=())
        except InputError as error:
            # A refusal doesn't say how far off a family is, unless the model came from that one.
            distance = 2 if name == first else math.inf
            misses.append((distance, f"{family.model_type}, does not fit: {error}"))
            continue
        if not lost:
            return family, config
        misses.append((len(lost), f"{family.model_type}, can't express {', '.join(lost)}"))
    nearest = min(misses, key=lambda miss: miss[0])[1]
    raise InputError(
        f"no Hugging Face family has this architecture. The nearest, {nearest}. "
        "Use the run folder itself, or register a family"
    )


def differences(
    model: ModelConfig, other: ModelConfig, but: Collection[str] = ("max_positions",)
) -> list[str]:
    """The settings of `model` that give other logits than `other`'s."""
    ours, theirs = _arithmetic(model), _arithmetic(other)
    if model.kinds == other.kinds:  # however they are spelled
        but = {*but, "attention_block", "mlp_block", "layer_kinds"}
    return [f"model.{k}={v}" for k, v in ours.items() if k not in but and theirs.get(k) != v]


def _arithmetic(model: ModelConfig) -> Json:
    """The keys that decide the logits, each in one spelling."""
    sparse = model.sparse_layers
    unused: set[str] = set()
    if not sparse:
        unused |= _EXPERTS
    if len(sparse) == model.layers:
        unused.add("mlp_width")
    if "latent" not in block_names(model):
        unused |= _LATENT
    keys = model.model_dump(exclude=_NOT_ARITHMETIC | unused | {"experts_every"})
    if not sparse or model.groups_per_token == model.expert_groups:
        keys |= {"expert_groups": 1, "groups_per_token": 1}
    if all(kind.attention == "latent" for kind in model.kinds):  # which has no use for these
        keys |= {"kv_heads": model.heads, "qk_norm": "none"}
    keys["shared_width"] *= keys.pop("shared_experts")
    keys["dense_layers"] = [layer for layer in range(model.layers) if layer not in sparse]
    keys = {key: value for key, value in keys.items() if not key.startswith(("rope", "local_rope"))}
    sizes = {one.heads.head_dim for one in blocks_of(model).values() if one.heads}
    scales = {float(f"{model.attention_scale or size**-0.5:.10g}") for size in sizes}
    keys["attention_scale"] = ", ".join(map(str, sorted(scales)))
    keys["window"] = max(model.windows)
    keys["window_pattern"] = "".join("L" if window else "G" for window in model.windows)
    keys["logit_multiplier"] = float(f"{model.logit_multiplier:.10g}")
    keys["window_kind"] = model.window_kind if any(model.windows) else "sliding"
    if not model.query_temperature.strength:
        keys["query_temperature"] = None
    if model.positions == "rope":
        keys["rope_pattern"] = "".join("R" if rotates else "N" for rotates in model.rotates)
        keys |= {"rope_fraction": model.rope_fraction, "rope_interleaved": model.rope_interleaved}
        for prefix, local in (("", False), ("local_", any(model.windows))):
            theta, scaling = model.rope(local)
            fields = write_scaling(scaling) | {"attention_factor": scaling.attention_factor}
            if scaling.type == "dynamic":  # of which transformers stores no other context
                fields["original_positions"], keys["max_positions"] = scaling.original_positions, 0
            keys[f"{prefix}rope_theta"], keys[f"{prefix}rope_scaling"] = theta, fields
    return keys
