"""The precision and the attention kernel that suit a device, each with its reason."""

from slicewise.parallel.backend import cpu_features
from slicewise.parallel.devices import Device
from slicewise.spec.config import ComputeConfig
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import find_device_kind
from slicewise.spec.model import ModelConfig


def choose_compute(
    compute: ComputeConfig, device: Device, model: ModelConfig, stripes: int = 1
) -> ComputeConfig:
    """Replace each `auto` by the fastest that is right. `stripes` is the context degree."""
    if compute.dtype == "auto":
        dtype = "bfloat16" if _has_bfloat16(device) else "float32"
        compute = compute.model_copy(update={"dtype": dtype})
    changes: dict[str, object] = {"attention": choose_attention(compute, device, model, stripes)[0]}
    if device.platform == "cpu":  # whose memory is the host's
        changes |= {"remat": compute.remat.removesuffix("_offloaded"), "offload_optimizer": False}
    return compute.model_copy(update=changes)


def choose_attention(
    compute: ComputeConfig, device: Device, model: ModelConfig, stripes: int
) -> tuple[str, str]:
    wanted, on_gpu = compute.attention, device.platform == "gpu"
    needs = {
        "an NVIDIA GPU from Hopper on": on_gpu and _capability(device) >= 9,
        "compute.dtype=bfloat16": compute.dtype == "bfloat16",
        "a model.head_dim of 8, 16, ... 256": model.head_dim in range(8, 257, 8),
        "no model.attention_softcap": not model.attention_softcap,
        "whole sequences (mesh.ici.context=1)": stripes == 1,
    }
    lacking = next((f"cuDNN needs {need}" for need, met in needs.items() if not met), None)
    if wanted == "cudnn" and lacking:
        raise InputError(f"compute.attention=cudnn can't be used: {lacking}; use auto")
    if wanted == "splash" and on_gpu:
        raise InputError("compute.attention=splash is a TPU kernel; on a GPU use auto")
    if wanted != "auto":
        return wanted, "as compute.attention says"
    if on_gpu:
        return ("blocked", f"since {lacking}") if lacking else ("cudnn", "the GPU's flash kernel")
    if device.platform == "tpu":
        return "splash", "the TPU's flash kernel"
    return "blocked", "since a CPU has no flash kernel"


def speeds_up(quantize: str, device: Device) -> bool:
    """Whether the device multiplies 8 bits faster than 16."""
    if device.platform == "cpu":
        return quantize == "int8" and bool(cpu_features() & {"avx512_vnni", "avx_vnni", "amx_int8"})
    if chip := find_device_kind(device.device_kind):
        return chip.peak_flops.get(quantize, 0) > chip.peak_flops["bfloat16"]
    return _capability(device) >= {"int8": 7.5, "fp8": 8.9}[quantize]


def _has_bfloat16(device: Device) -> bool:
    if device.platform == "cpu":
        return bool(cpu_features() & {"avx512_bf16", "amx_bf16"})
    return not 0 < _capability(device) < 8


def _capability(device: Device) -> float:
    """NVIDIA's compute capability, or 0 for another maker's device."""
    text = str(getattr(device, "compute_capability", ""))
    return float(text) if text.replace(".", "", 1).isdecimal() else 0.0
