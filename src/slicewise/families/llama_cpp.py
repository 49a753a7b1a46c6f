"""llama.cpp's architectures: what each computes, and its GGUF keys and tensor names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from slicewise.families.catalogue import differences, write_model
from slicewise.families.family import Json
from slicewise.families.llama import LLAMA
from slicewise.spec.blocks import BLOCKS, block_names
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig
from slicewise.spec.positions import RopeScaling

_LAYER = {
    "attn_norm": "attention_norm",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "attention_out",
    "post_attention_norm": "attention_out_norm",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "ffn_gate_inp": "router",
    "ffn_gate_exps": "expert_gate",
    "ffn_up_exps": "expert_up",
    "ffn_down_exps": "expert_down",
    "post_ffw_norm": "mlp_out_norm",
}
_MODULES = {"token_embd": "embedding", "output_norm": "final_norm", "output": "head"}
# All of these architectures name their tensors alike.
TENSOR_NAMES = replace(LLAMA, modules=_MODULES | {f"blk.{{}}.{k}": v for k, v in _LAYER.items()})
_SHAPE = (
    *("layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "vocab_size"),
    *("norm_eps", "rope_theta", "tie_embeddings"),
)


class Architecture(NamedTuple):
    """One of llama.cpp's, as near to a model as it can be set."""

    name: str
    computes: Json  # the keys of `model` that it then has, besides the shape and the defaults
    metadata: Json  # its own GGUF keys, without its name in front
    interleaved: bool = False  # whether its RoPE pairs each feature with its neighbour
    takes_frequencies: bool = False  # whether a tensor can slow each of RoPE's frequencies


def _kept(model: ModelConfig, *keys: str) -> Json:
    return {key: getattr(model, key) for key in keys}


def _experts(model: ModelConfig) -> tuple[Json, Json]:
    metadata = {
        "expert_count": model.experts,
        "expert_used_count": model.experts_per_token,
        "expert_feed_forward_length": model.expert_width,
        "feed_forward_length": model.expert_width,
    }
    return _kept(model, "experts", "experts_per_token", "expert_width"), metadata


def _windows(model: ModelConfig) -> tuple[Json, Json]:
    """Every n-th layer is global, and the others have the window."""
    if not any(model.windows):
        return {}, {}
    period = max([*model.windows, 0].index(0) + 1, 2)
    computes = {"window": model.window, "window_pattern": "L" * (period - 1) + "G"}
    return computes, {
        "attention.sliding_window": model.window,
        "attention.sliding_window_pattern": period,
    }


def _whole_heads(model: ModelConfig) -> Json:
    return {"head_dim": model.width // model.heads}


def _llama(model: ModelConfig) -> Architecture:
    biases = _kept(model, "qkv_bias", "out_bias", "mlp_bias")
    computes, metadata = _experts(model) if model.experts else (biases, {})
    return Architecture("llama", computes, metadata, interleaved=True, takes_frequencies=True)


def _qwen2(model: ModelConfig) -> Architecture:
    return Architecture("qwen2", _whole_heads(model) | {"qkv_bias": True}, {})


def _qwen3(model: ModelConfig) -> Architecture:
    if not model.experts:
        return Architecture("qwen3", {"qk_norm": "head"}, {})
    computes, metadata = _experts(model)
    return Architecture("qwen3moe", computes | {"qk_norm": "head"}, metadata)


def _gemma(model: ModelConfig, layers_of_27b: int) -> tuple[Json, Json]:
    """The scale of the scores is not in the file. llama.cpp knows the 27B model by its depth."""
    size = model.width // model.heads if model.layers == layers_of_27b else model.head_dim
    computes, metadata = _windows(model)
    computes |= {"norm": "rmsnorm1p", "norm_placement": "both", "scale_embeddings": True}
    return computes | {"activation": "gelu_tanh", "attention_scale": size**-0.5}, metadata


def _gemma2(model: ModelConfig) -> Architecture:
    computes, metadata = _gemma(model, 46)
    scores, logits = model.attention_softcap or 50.0, model.logit_softcap or 30.0  # never off
    always = {"window": 4096, "window_pattern": "LG", "tie_embeddings": True}
    return Architecture(
        "gemma2",
        always | computes | {"attention_softcap": scores, "logit_softcap": logits},
        metadata | {"attn_logit_softcapping": scores, "final_logit_softcapping": logits},
    )


def _gemma3(model: ModelConfig) -> Architecture:
    computes, metadata = _gemma(model, 62)
    theta, cap = model.rope(local=True)[0], model.logit_softcap
    return Architecture(
        "gemma3",
        computes | {"qk_norm": "head", "local_rope_theta": theta, "logit_softcap": cap},
        metadata | {"rope.freq_base_swa": theta, "final_logit_softcapping": cap},
    )


def _olmo2(model: ModelConfig) -> Architecture:
    """With windows it is OLMo 3, whose local layers have the same RoPE, unscaled."""
    computes, metadata = _windows(model)
    computes |= {"norm_placement": "post", "qk_norm": "full", "tie_embeddings": False}
    computes |= _whole_heads(model) | {"local_rope_theta": model.rope_theta}
    return Architecture("olmo2", computes, metadata)


def _granite(model: ModelConfig) -> Architecture:
    scales = ("embedding_multiplier", "residual_multiplier", "logit_multiplier", "attention_scale")
    metadata = {
        "embedding_scale": model.embedding_multiplier,
        "residual_scale": model.residual_multiplier,
        "logit_scale": 1 / model.logit_multiplier,
        "attention.scale": model.attention_scale or model.head_dim**-0.5,
    }
    return Architecture("granite", _kept(model, *scales), metadata, True, True)


def _smollm3(model: ModelConfig) -> Architecture:
    return Architecture("smollm3", {"rope_pattern": "RRRN"}, {}, True)


# The first that computes a model is taken.
_ARCHITECTURES: tuple[Callable[[ModelConfig], Architecture], ...] = (
    *(_qwen2, _llama, _qwen3, _gemma2, _gemma3),
    *(_olmo2, _granite, _smollm3),
)


def choose_architecture(model: ModelConfig, context: int, kind: str) -> tuple[Architecture, int]:
    """With all its metadata, and the context in which it gives the model's logits. `kind` is what
    a refusal calls the model."""
    for name in block_names(model):
        if BLOCKS.code(name):
            raise InputError(f"llama.cpp can't run the plugin's block {name}; use slicewise serve")
    misses = []
    for fit in _ARCHITECTURES:
        architecture, own, limit = fit(model), model, context
        if any(model.windows) and "window" not in architecture.computes:
            # No token is out of reach in a context that the window covers.
            own, limit = model.model_copy(update={"window": 0}), min(context, model.window)
        scaling = _scaling(model.rope_scaling, architecture)
        keys: Json = _kept(model, *_SHAPE) | {"rope_scaling": scaling} | architecture.computes
        if not (lost := differences(own, ModelConfig.model_construct(**keys))):
            metadata = _shape(model, limit) | _rope(scaling) | architecture.metadata
            return architecture._replace(metadata=metadata), limit
        misses.append((architecture.name, lost))
    namesakes = [miss for miss in misses if kind.replace("_", "").startswith(miss[0])]
    nearest, lost = min(namesakes or misses, key=lambda miss: len(miss[1]))
    lost = [key for key in lost if model.local_rope_theta or "local_rope" not in key]
    try:
        write_model(model, {})
        advice = "Export it to a folder, or use slicewise serve"
    except InputError:
        advice = "Use slicewise serve"
    raise InputError(
        f"this {kind} model can't be written as GGUF. The nearest architecture of llama.cpp's that "
        f"Slicewise writes, {nearest}, lacks {', '.join(lost)}. {advice}"
    )


def _scaling(own: RopeScaling, architecture: Architecture) -> RopeScaling:
    """As much of it as llama.cpp takes from a file."""
    keys: dict[str, Any] = {}
    if own.type in ("linear", "yarn"):
        keys = own.model_dump(include={"type", "factor", "original_positions"})
    elif own.type == "llama3" and architecture.takes_frequencies:
        keys = own.model_dump(exclude={"attention_factor"})
    return RopeScaling(**keys)


def _shape(model: ModelConfig, context: int) -> Json:
    return {
        "context_length": context,
        "vocab_size": model.vocab_size,
        "block_count": model.layers,
        "embedding_length": model.width,
        "feed_forward_length": model.mlp_width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        "attention.layer_norm_rms_epsilon": model.norm_eps,
        "rope.dimension_count": model.head_dim,
        "rope.freq_base": model.rope_theta,
    }


def _rope(scaling: RopeScaling) -> Json:
    if scaling.type not in ("linear", "yarn"):
        return {}
    keys: Json = {"rope.scaling.type": scaling.type, "rope.scaling.factor": scaling.factor}
    if scaling.type == "yarn":
        keys["rope.scaling.original_context_length"] = scaling.original_positions
    return keys
