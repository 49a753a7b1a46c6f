"""What a real device offers: its row of the kernel table, fast types, and compiler options."""

import os

import jax

from slicewise.parallel.backend import cpu_features, flags_in
from slicewise.parallel.devices import Device
from slicewise.parallel.native_build import native_build
from slicewise.spec.config import ComputeConfig
from slicewise.spec.hardware import find_device_kind
from slicewise.spec.kernels import Hardware

# For the train step. Most overlap collectives with compute.
# Keyed by platform or by accelerator. A chip gets those of both.
OPTIONS: dict[str, tuple[str, ...]] = {
    "tpu": (
        "xla_enable_async_all_gather",
        # Send one layer's gradients over DCN while the layer below is computed.
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        "xla_tpu_data_parallel_opt_different_sized_ops",
    ),
    # Weave each all-gather into the matmuls before it. The compiler allows this only for v5e.
    "tpu-v5e": (
        "xla_tpu_enable_async_collective_fusion",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
        "xla_tpu_enable_async_collective_fusion_multiple_steps",
        "xla_tpu_overlap_compute_collective_tc",
    ),
    # Or the optimizer's moments are copied before they are updated in place.
    "cpu": ("xla_cpu_copy_insertion_use_region_analysis",),
    "gpu": ("xla_gpu_enable_latency_hiding_scheduler",),
}


def hardware_of(device: Device) -> Hardware:
    if device.platform == "cpu":
        has_bfloat16 = bool(cpu_features() & {"amx_bf16", "avx512_bf16"})
        return Hardware("cpu", has_bfloat16, has_native=bool(native_build().library))
    capability = _capability(device)
    return Hardware(device.platform, not 0 < capability < 8, capability)


def compiler_options(
    platform: str,
    accelerator: str,
    compute: ComputeConfig,
    one_host: bool = False,
    streams: bool = False,
    recurs: bool = False,
) -> dict[str, object]:
    """An option beats the environment, so one that the user has set there is left out.
    `recurs` says that a block has a state, and so perhaps a loop over tokens."""
    users = flags_in("XLA_FLAGS") | flags_in("LIBTPU_INIT_ARGS")
    names = (*OPTIONS.get(platform, ()), *OPTIONS.get(accelerator, ()))
    options: dict[str, object] = dict.fromkeys(names, True)
    if platform == "gpu" and "JAX_OPTIMIZATION_LEVEL" not in os.environ:
        # Gathers the next layer's weights, and sends the last one's gradients, during this layer.
        # The flags that it stands for have other names in each version.
        options["optimization_level"] = 19  # O1, which JAX 0.10 takes only as its number
    if platform == "gpu":
        # Products go to cuBLASLt. Otherwise fp8 never gets there, and every start first times
        # other kernels for each shape.
        options["xla_gpu_enable_triton_gemm"] = False
        # It would redo work that compute.remat keeps, on too high an estimate of memory.
        options["xla_disable_hlo_passes"] = "rematerialization"
    if platform == "gpu" and (recurs or compute.attention == "blocked"):
        # XLA can abort after it has unrolled a loop over layers that has another loop inside.
        options["xla_gpu_enable_while_loop_unrolling"] = "WHILE_LOOP_UNROLLING_NO_UNROLL"
    if platform == "gpu" and compute.deterministic:
        # No atomic sums, and no timing of kernels, which could pick others at the next start.
        options["xla_gpu_deterministic_ops"] = True
    if platform == "gpu" and one_host:
        options["xla_gpu_shard_autotuning"] = False  # or it waits for the other hosts' shares
    if platform == "gpu" and streams and jax.version.__version_info__ >= (0, 11, 2):
        # Streaming DiLoCo's exchange gets a queue of its own, or NVLink's would wait behind it.
        options["xla_gpu_collective_domain_assignment"] = "scale_up_fabric"
    return {name: on for name, on in options.items() if name not in users}


def speeds_up(quantize: str, device: Device) -> bool:
    """Whether the device multiplies 8 bits faster than 16."""
    if device.platform == "cpu":
        # XLA's int8 gains less than the native int16 does.
        has_units = bool(cpu_features() & {"amx_int8", "avx512_vnni", "avx_vnni"})
        return quantize == "int8" and has_units and not native_build().library
    if chip := find_device_kind(device.device_kind):
        return chip.peak_flops.get(quantize, 0) > chip.peak_flops["bfloat16"]
    return _capability(device) >= {"int8": 7.5, "fp8": 8.9}[quantize]


def _capability(device: Device) -> float:
    """NVIDIA's compute capability, or 0 for another maker's device."""
    text = str(getattr(device, "compute_capability", ""))
    return float(text) if text.replace(".", "", 1).isdecimal() else 0.0
