"""The kernel table: how each platform does the heavy operations. Nothing else asks for one.

It needs no JAX, so the planner makes the very choices that the trainer does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slicewise.spec.blocks import blocks_of
from slicewise.spec.config import ComputeConfig
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig

_QKV = ("query", "key", "value")
# What each `compute.remat` keeps of a layer besides its input. The default, `matmuls`, keeps every
# product and the attention's result. It redoes only elementwise work, which is as cheap as storing.
KEPT = {"attention": (*_QKV, "attended", "attention_out"), "qkv": _QKV, "full": ()}
ATTENTION_BLOCKS = 8  # of queries, in `blocked`. Each is its own code, which bounds compile time


@dataclass(frozen=True)
class Kernels:
    """The defaults suit an accelerator."""

    attention: tuple[str, ...]  # the fastest first
    # Experts' products. Most rows go in large tiles, and the rest in small ones that waste little.
    grouped_matmul: str = "tiled"
    tiles: tuple[int, int] = (4096, 512)
    chunk_logits: int = 2**28  # that a device holds at a time; larger products keep it busy
    prefill_tokens: int = 512  # of a prompt, read at a time
    # Whether bf16 is fast in more than matmuls. If not, products, gradients, sums over devices,
    # frozen weights and the KV cache are in float32, and weights that are only read in uint16.
    native_bfloat16: bool = True
    matvec: bool = False  # decode by loops that read each weight once, and not by a library
    wide_side_right: bool = False  # transpose a long float32 product to have it there
    per_device_gradients: bool = False  # so that a large slice reduce-scatters them
    interprets_pallas: bool = False  # which is slow, but lets a TPU's kernels be tested
    has_host_memory: bool = True  # apart from the device's, to offload to
    probe: tuple[int, str] = (4096, "bfloat16")  # the matmul that a straggler is timed by


KERNELS = {
    "cpu": Kernels(
        attention=("blocked",),
        tiles=(512, 128),
        chunk_logits=2**23,
        prefill_tokens=64,
        native_bfloat16=False,
        matvec=True,
        wide_side_right=True,
        interprets_pallas=True,
        has_host_memory=False,
        probe=(512, "float32"),
    ),
    "gpu": Kernels(attention=("cudnn", "blocked")),
    "tpu": Kernels(attention=("splash",), grouped_matmul="megablox", per_device_gradients=True),
}


class Hardware(NamedTuple):
    """All that a choice of kernels needs to know of a device, whether real or planned."""

    platform: str
    has_bfloat16: bool = True
    capability: float = 0.0  # NVIDIA's compute capability, or 0 for another maker's device

    @property
    def kernels(self) -> Kernels:
        return KERNELS[self.platform]


class Case(NamedTuple):
    hardware: Hardware
    dtype: str
    model: ModelConfig
    context: int  # the degree of that mesh axis


def _fits_cudnn(case: Case) -> bool:
    sizes = [block.heads.head_dim for block in blocks_of(case.model).values() if block.heads]
    return all(size in range(8, 257, 8) for size in sizes)


# For each attention kernel: why it is chosen, and all that it needs.
_ATTENTION: Mapping[str, tuple[str, Mapping[str, Callable[[Case], bool]]]] = {
    "cudnn": (
        "the GPU's flash kernel",
        {
            "an NVIDIA GPU from Hopper on": lambda case: case.hardware.capability >= 9,
            "compute.dtype=bfloat16": lambda case: case.dtype == "bfloat16",
            "a model.head_dim of 8, 16, ... 256": _fits_cudnn,
            "no model.attention_softcap": lambda case: not case.model.attention_softcap,
            "whole sequences (mesh.ici.context=1)": lambda case: case.context == 1,
        },
    ),
    "splash": ("the TPU's flash kernel", {"a TPU": lambda case: case.hardware.platform != "gpu"}),
    "blocked": ("since a CPU has no flash kernel", {}),
    "reference": ("", {}),
}


def choose_compute(
    compute: ComputeConfig, hardware: Hardware, model: ModelConfig, context: int = 1
) -> ComputeConfig:
    """Replace each `auto` by the fastest that is right, and drop what has no effect there."""
    dtype = compute.dtype
    if dtype == "auto":
        dtype = "bfloat16" if hardware.has_bfloat16 else "float32"
    attention, _ = choose_attention(compute.attention, Case(hardware, dtype, model, context))
    changes: dict[str, object] = {"dtype": dtype, "attention": attention}
    if not hardware.kernels.has_host_memory:
        changes |= {"remat": compute.remat.removesuffix("_offloaded"), "offload_optimizer": False}
    return compute.model_copy(update=changes)


def choose_attention(wanted: str, case: Case) -> tuple[str, str]:
    """The kernel, and the reason for it."""
    lacking = ""
    for name in case.hardware.kernels.attention if wanted == "auto" else [wanted]:
        reason, needs = _ATTENTION[name]
        if unmet := [need for need, is_met in needs.items() if not is_met(case)]:
            lacking = f"{name} needs {unmet[0]}"
        elif wanted != "auto":
            return name, "as compute.attention says"
        else:
            return name, f"since {lacking}" if lacking else reason
    raise InputError(f"compute.attention={wanted} can't be used: {lacking}; use auto")
