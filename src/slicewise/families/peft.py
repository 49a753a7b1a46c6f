"""A LoRA run's adapters as PEFT stores them."""

import re
from collections.abc import Mapping

import numpy as np

from slicewise.families.family import Family, Json
from slicewise.spec.config import LoraConfig
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import parameter_table


def peft_adapter(
    family: Family, model: ModelConfig, lora: LoraConfig, adapters: Mapping[str, np.ndarray]
) -> tuple[Json, dict[str, np.ndarray]]:
    """Where they have one matrix for several of ours, its adapter has all their ranks."""
    table, tensors, ranks = parameter_table(model), {}, {}
    for tensor in family.tensors(model):
        if not (adapted := [path for path in tensor.paths if f"{path}_lora_a" in adapters]):
            continue
        a = np.concatenate([adapters[f"{path}_lora_a"][tensor.place] for path in adapted], axis=1)
        blocks = [
            [
                adapters[f"{path}_lora_b"][tensor.place]
                if path == other
                else np.zeros((lora.rank, table[other].shape[-1]), a.dtype)
                for other in tensor.paths
            ]
            for path in adapted
        ]
        module = tensor.name.removesuffix(".weight")
        tensors[f"base_model.model.{module}.lora_A.weight"] = a.T
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.block(blocks).T
        ranks[re.split(r"\.\d+\.", module)[-1]] = a.shape[1]
    wider = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted(ranks),
        "rank_pattern": wider,
        "alpha_pattern": {module: lora.scale * rank for module, rank in wider.items()},
        "fan_in_fan_out": not family.transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    return config, tensors
