"""Mixtral: Mistral, with experts in place of every MLP."""

from slicewise.families import common, mistral
from slicewise.families.family import Family, Json
from slicewise.spec.model import ModelConfig

_DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}
_MODULES = common.MODULES | {
    "model.layers.{}.block_sparse_moe.gate": "router",
    "model.layers.{}.block_sparse_moe.experts.{}.w1": "expert_gate",
    "model.layers.{}.block_sparse_moe.experts.{}.w3": "expert_up",
    "model.layers.{}.block_sparse_moe.experts.{}.w2": "expert_down",
}


def _read(config: Json) -> Json:
    shape = mistral.read(config | {"layer_types": None})
    return shape | common.read_routing(config) | {"experts": config["num_local_experts"]}


def _write(model: ModelConfig) -> Json:
    experts = {"num_local_experts": model.experts, "intermediate_size": model.expert_width}
    return mistral.write(model) | common.write_routing(model) | experts


MIXTRAL = Family("mixtral", "MixtralForCausalLM", _read, _write, _MODULES, _DEFAULTS)
