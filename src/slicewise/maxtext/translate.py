"""A MaxText command line, as a config of ours."""

import math
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from slicewise.maxtext.checkpoint import address_of
from slicewise.maxtext.data import data_keys, hub_name
from slicewise.maxtext.line import Keys, Line, read_line
from slicewise.maxtext.mesh import devices_in, mesh_keys, slice_name, slices_of, spare_devices
from slicewise.maxtext.model import model_keys, training_keys
from slicewise.maxtext.posttraining import lora_keys, objective_keys, rl_steps
from slicewise.spec.config_file import flatten, given_keys, is_key, make_config
from slicewise.spec.errors import InputError

_REMAT = {
    "": "none",
    **dict.fromkeys(("minimal", "minimal_flash", "minimal_with_context"), "matmuls"),
    **dict.fromkeys(
        ("minimal_with_quantization", "minimal_with_context_and_quantization"), "matmuls"
    ),
    **dict.fromkeys(("save_dot_except_mlp", "save_dot_except_mlpwi"), "attention"),
    "save_dot_with_context_except_mlp": "attention",
    **dict.fromkeys(("save_qkv_proj", "proj"), "qkv"),
    **dict.fromkeys(("save_out_proj", "full"), "full"),
    "minimal_offloaded": "matmuls_offloaded",
    "qkv_proj_offloaded": "qkv_offloaded",
    "custom": None,
}
# For remat_policy=custom: the first of ours that keeps one of the tensors that are asked for. The
# MLP's output is as small as the layer's input, and `matmuls` would keep its wide ones too.
_KEPT = {
    "matmuls": "mlpwi mlpwi_0 mlpwi_1 moe_mlpwi_0 moe_mlpwi_1",
    "attention": "context out_proj attention_out",
    "qkv": "query_proj key_proj value_proj kv_proj qkv_proj",
    "full": "decoder_layer_input mlpwo moe_mlpwo",
}
_FP8 = (
    *("fp8", "fp8_e4m3", "fp8_full", "fp8_gpu", "fp8_nanoo", "nanoo_fp8"),
    *("te_fp8_currentscaling", "te_fp8_delayedscaling"),
)
_QUANTIZE = {"": None, "te_no_quant": None, "int8": "int8", **dict.fromkeys(_FP8, "fp8")}
# Parameters as adamw_mask sees them: first those that always decay here.
_MATRICES = (
    "token_embedder/embedding",
    "decoder/logits_dense/kernel",
    *(f"decoder/layers/mlp/{name}/kernel" for name in ("wi_0", "wi_1", "wo")),
    *(f"decoder/layers/self_attention/{name}/kernel" for name in ("query", "key", "value", "out")),
)
_VECTORS = ("decoder/decoder_norm/scale", "decoder/layers/pre_self_attention_layer_norm/scale")


@dataclass(frozen=True)
class Translation:
    keys: Keys  # dotted
    notes: list[str]
    on: str | None  # the slice


def translate(
    words: Sequence[str],
    devices: int | None = None,
    on: str | None = None,
    slices: int | None = None,
    fit: bool = True,
) -> Translation:
    """For N devices in all, or for these slices. Words that set our own keys come last. Without
    `fit`, the mesh has only what the line says."""
    ours = [word for word in words if is_key(word.partition("=")[0])]
    line = read_line([word for word in words if word not in ours], os.environ)
    on, slices = slice_name(on or line.compile_topology), slices or slices_of(line)
    if on and not devices:
        devices = devices_in(on) * (slices or 1)
    if line.is_rl:
        line.keys |= {"steps": rl_steps(line), "eval_interval": 0}
    elif not devices:
        line.notes.append("The batch is for one device: give --devices, or --on and --slices.")
    sections = {
        **_run(line),
        "objective": objective_keys(line),
        "model": _weights(line, any(word.startswith("model.load=") for word in ours))
        | training_keys(line),
        "lora": lora_keys(line),
        "data": data_keys(line, devices or 1),
        "optim": _optimizer(line, devices or 1) | _schedule(line),
        "mesh": mesh_keys(line, slices),
        "compute": _compute(line),
    }
    keys = given_keys(flatten(sections), ours)
    if "lora.rank" in keys and "model.load" not in keys:
        line.differs("lora.enable_lora", "to train adapters, name a base as load_parameters_path")
    try:
        config = make_config(keys)
    except InputError as error:
        raise InputError(f"once translated, {error}") from None
    if fit and devices and "model.layers" in keys:
        keys |= spare_devices(line, config, devices, slices or 1)
    notes = line.notes
    if "model.load" not in keys:
        notes.append("The first weights are Slicewise's own, so the losses will not be MaxText's.")
    for title, reasons in (("Differs", line.differences), ("No effect", line.no_effect)):
        for why, names in reasons.items():
            notes.append(f"{title}: {textwrap.shorten(' '.join(names), 2000)} ({why}).")
    return Translation(keys, notes, on or None)


def _weights(line: Line, is_given: bool) -> Keys:
    """A Hugging Face model says its own shape. `is_given` if a word sets `model.load`."""
    layouts = {"orbax": False, "safetensors": True, "safetensors_dynamic": True}
    is_folder, path = line.choice("source_checkpoint_layout", layouts), line.load_parameters_path
    if path:
        return {"load": path} if is_folder else {"load": address_of(line)} | model_keys(line)
    if not (is_folder or line.convert_checkpoint_if_possible):
        return model_keys(line)
    if not (name := hub_name(line)) and not is_given:
        raise line.refusal("model_name", "its weights are not known; set load_parameters_path")
    return {"load": name}


def _run(line: Line) -> dict[str, Keys]:
    name = line.run_name or os.getenv("JOBSET_NAME") or line.model_name
    period = line.checkpoint_period if line.enable_checkpointing else 0
    most = line.max_num_checkpoints_to_keep
    kept = {"keep": most} if most else {"keep_every": period or None}
    sections = {
        "run": {
            "dir": os.path.join(line.base_output_directory or "maxtext_output", name),
            "steps": line.steps,
            "seed": line.init_weights_seed or None,
            "mllog": line.enable_mllog or None,
            "wandb": line.wandb_project_name if line.enable_wandb else None,
        },
        "checkpoint": {"every": period, "seconds": 0, **kept},
        "eval": {"every": max(line.eval_interval, 0)},
    }
    if not period:
        line.differs("enable_checkpointing", "the last step is saved all the same")
    if line.eval_interval > 0 and line.target_eval_loss:
        sections["eval"]["target_loss"] = line.target_eval_loss
    if line.profiler:
        first = line.skip_first_n_steps_for_profiler + 1
        sections["profile"] = {"start": first, "steps": line.profiler_steps}
    if line.skip_step_on_spikes:
        sections["faults"] = {"spikes": "skip", "spike_sigmas": line.skip_step_scaling_factor}
        line.differs("skip_step_on_spikes", "a spike is measured as faults.spikes does it")
    if line.enable_diloco:
        outer = {"lr": line.diloco_outer_lr, "momentum": line.diloco_outer_momentum}
        sections["diloco"] = {"sync_every": line.diloco_sync_period, **outer, **_streaming(line)}
    return sections


def _streaming(line: Line) -> Keys:
    """MaxText makes a round a whole number of steps for each fragment."""
    if not line.enable_streaming_diloco:
        return {}
    if (fragments := line.num_diloco_fragments) < 2:
        raise line.refusal("num_diloco_fragments", "enable_streaming_diloco needs 2 or more")
    how = "a fragment is a part of every layer, and comes back after one step"
    line.differs("enable_streaming_diloco", how)
    return {
        "sync_every": fragments * max(round(line.diloco_sync_period / fragments), 1),
        "fragments": fragments,
        "alpha": line.communication_overlapping_alpha,
    }


def _optimizer(line: Line, devices: int) -> Keys:
    names = {"adamw": "adamw", "adam_pax": "adamw", "sgd": "sgd", "muon": "muon"}
    name, parts = line.choice("opt_type", names), line.gradient_accumulation_steps
    if line.is_rl and line.train_micro_batch_size > 0:  # though each device needs a prompt
        whole = line.batch_size // math.gcd(line.batch_size, devices)
        parts = math.gcd(whole, max(line.batch_size // line.train_micro_batch_size, 1))
    keys = {
        "name": name,
        "clip_norm": max(line.gradient_clipping_threshold, 0),
        "accumulate": parts if parts > 1 else None,
    }
    if name == "sgd":
        return keys | {"weight_decay": 0}
    moments = line.choice("mu_dtype", {"": None, "float32": None, "bfloat16": "bfloat16"})
    if moments:
        line.differs("mu_dtype", "both of Adam's moments are in bf16, and are rounded at random")
    keys["moments_dtype"] = moments
    biased = line.attention_bias or line.decoder_block == "gpt3"
    vectors = [*_VECTORS, "decoder/layers/self_attention/query/bias"] if biased else [*_VECTORS]
    try:
        spared = [
            n for n in (*_MATRICES, *vectors) if any(re.search(p, n) for p in line.adamw_mask)
        ]
    except re.error:
        spared = []
    if line.adamw_mask and spared != vectors:
        raise line.refusal("adamw_mask", "all decays, or all but norms and biases: [norm,bias]")
    if offsets := line.decoder_block == "gpt3" and not spared:
        line.differs("decoder_block", "norms and biases don't decay, where MaxText's norms go to 1")
    betas = {"beta1": line.adam_b1, "beta2": line.adam_b2, "eps": line.adam_eps}
    decay = {"weight_decay": line.adam_weight_decay, "decay_all": not (spared or offsets)}
    return keys | betas | decay | (_muon(line) if name == "muon" else {})


def _muon(line: Line) -> Keys:
    if line.muon_consistent_rms != 0.2:
        why = "Muon's updates always have the size of AdamW's; set muon_consistent_rms=0.2"
        raise line.refusal("opt_type", why)
    line.differs("opt_type", "routers are left to AdamW, and muon_weight_decay is for all weights")
    return {"momentum": line.muon_beta, "weight_decay": line.muon_weight_decay}


def _schedule(line: Line) -> Keys:
    """MaxText counts from 0, at a rate of 0, and so reaches the peak a step later than we count."""
    length = (
        line.steps if line.learning_rate_schedule_steps < 0 else line.learning_rate_schedule_steps
    )
    warmup, floor = int(length * line.warmup_steps_fraction), line.learning_rate_final_fraction
    if line.is_rl:  # its own cosine reaches 0 a step after the last
        length, floor = length + 1, 0.0
    keys = {
        "lr": line.learning_rate,
        "schedule": line.choice("lr_schedule_type", {"cosine": "cosine", "wsd": "wsd"}),
        "warmup_steps": warmup + 1 if warmup else 0,
        "warmup_from_zero": bool(warmup),
        "final_lr_fraction": floor,
        "schedule_steps": length if length != line.steps else None,
    }
    if keys["schedule"] == "wsd":
        decay_steps = max(int(length * line.wsd_decay_steps_fraction) - 1, 0)
        keys["decay_fraction"] = decay_steps / (length or 1)
    elif length == 1 and not warmup:  # its only step is its last
        keys["lr"] *= line.learning_rate_final_fraction
    elif length == warmup + 1:
        line.differs("warmup_steps_fraction", "the step after the warm-up is at the peak")
    return keys


def _compute(line: Line) -> Keys:
    if not (remat := line.choice("remat_policy", _REMAT)):
        places = {ours: {line.keys[k] for k in names.split()} for ours, names in _KEPT.items()}
        remat = next((ours for ours, own in places.items() if own != {"remat"}), "full")
        if any("offload" in own for own in places.values()):
            remat += "_offloaded"
    if line.remat_policy in ("custom", "save_out_proj", "save_dot_except_mlpwi"):
        line.differs("remat_policy", f"compute.remat={remat} is the nearest, and computes the same")
    quantize = line.choice("quantization", _QUANTIZE) or ("int8" if line.int8_training else None)
    if quantize == "fp8":
        line.differs("quantization", "the scales are those of compute.quantize=fp8")
    stages = max(line.ici_pipeline_parallelism, 1) * max(line.dcn_pipeline_parallelism, 1)
    interleave = model_keys(line)["layers"] // (stages * max(line.num_layers_per_pipeline_stage, 1))
    return {
        "dtype": line.choice("dtype", {"bfloat16": "bfloat16", "float32": "float32"}),
        "remat": remat,
        "quantize": quantize,
        "offload_optimizer": line.optimizer_memory_host_offload or None,
        "shard_optimizer": line.shard_optimizer_over_data or None,
        "microbatches": max(line.num_pipeline_microbatches, 0) or (stages if stages > 1 else None),
        "interleave": interleave if stages > 1 else None,
    }
