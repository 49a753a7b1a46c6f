"""The kernel table: how each platform does the heavy operations. Nothing else asks for one.

It needs no JAX, so the planner makes the very choices that the trainer does.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slicewise.spec.axes import degree
from slicewise.spec.blocks import blocks_of
from slicewise.spec.config import ComputeConfig
from slicewise.spec.context import split_context
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig

_QKV = ("query", "key", "value", "query_down", "kv_down")  # of latent attention, the narrow ones
# What each `compute.remat` keeps of a layer besides its input. The default, `matmuls`, keeps every
# product and the attention's result. It redoes only elementwise work, which is as cheap as storing.
KEPT = {"attention": (*_QKV, "attended", "attention_out"), "qkv": _QKV, "full": ()}
CUDNN_DOCUMENTS = 4  # of each row, the longest, go to cuDNN. Each takes a workspace of a whole row
# Bytes for each query element: their gradient in float32, and the keys' and values' by query head.
CUDNN_WORKSPACE = 8 * CUDNN_DOCUMENTS
# These attention kernels take values of another size than keys. For the others both are padded.
ANY_VALUE_SIZE = ("splash", "blocked", "reference")
MOST_UNROLLED = 4  # blocks in a row, in `blocked` attention. A short row is faster with no loop
GPU_POOL = 0.92  # of a GPU's memory is XLA's. The driver, NCCL and CUDA graphs need the rest


@dataclass(frozen=True)
class Kernels:
    """The defaults suit an accelerator."""

    attention: tuple[str, ...]  # the fastest first
    grouped_matmul: tuple[str, ...]  # the experts' products, likewise
    # In `tiled`, most rows go in large tiles, and the rest in small ones that waste little.
    tiles: tuple[int, int] = (4096, 512)
    attention_block: int = 1024  # tokens on each side of the scores that `blocked` holds
    chunk_logits: int = 2**28  # that a device holds at a time; larger products keep it busy
    prefill_tokens: int = 512  # of a prompt, read at a time
    prefill_run: int = 128  # of them in a row of the batch, without the native paged attention
    # Whether bf16 is fast in more than matmuls. If not, products, gradients, sums over devices,
    # frozen weights and the KV cache are in float32, and weights that are only read in uint16.
    native_bfloat16: bool = True
    matvec: bool = False  # without native kernels, decode by loops that read each weight once
    wide_side_right: bool = False  # transpose a long float32 product to have it there
    # Whether collectives run beside compute, so that it pays to cut work up and to peel loops.
    overlaps_collectives: bool = True
    # The most elements of the head that a device gathers at once. A larger head costs a second pass
    # over the logits, and a smaller one is not worth that.
    head_block: int = 2**26
    gathers_first_axis: bool = False  # its collectives join and split along no other
    overlaps_loop_turns: bool = False  # the compiler moves work into the turn before
    fast_fp8_sums: bool = (
        False  # whether fp8 is summed in fewer bits, unless a product asks for all
    )
    interprets_pallas: bool = False  # which is slow, but lets accelerators' kernels be tested
    has_host_memory: bool = True  # apart from the device's, to offload to
    checked_tokens: int = 2048  # in a row of the input on which attention is compared
    probe: tuple[int, str] = (4096, "bfloat16")  # the matmul that a straggler is timed by


KERNELS = {
    "cpu": Kernels(
        attention=("native", "blocked", "reference"),
        grouped_matmul=("tiled", "reference"),
        tiles=(512, 128),
        attention_block=128,
        chunk_logits=2**23,
        prefill_tokens=256,
        prefill_run=16,
        native_bfloat16=False,
        matvec=True,
        wide_side_right=True,
        overlaps_collectives=False,
        head_block=2**18,
        interprets_pallas=True,
        has_host_memory=False,
        checked_tokens=160,
        probe=(512, "float32"),
    ),
    "gpu": Kernels(
        attention=("cudnn", "triton", "blocked", "reference"),
        grouped_matmul=("triton", "tiled", "reference"),
        gathers_first_axis=True,
        overlaps_loop_turns=True,
        fast_fp8_sums=True,
    ),
    "tpu": Kernels(
        attention=("splash", "blocked", "reference"),
        grouped_matmul=("megablox", "tiled", "reference"),
    ),
}


class Hardware(NamedTuple):
    """All that a choice of kernels needs to know of a device, whether real or planned."""

    platform: str
    has_bfloat16: bool = True
    capability: float = 0.0  # NVIDIA's compute capability, or 0 for another maker's device
    has_native: bool = False  # whether our C++ kernels run on it

    @property
    def dtypes(self) -> list[str]:
        """Those that it has fast units for, the fastest first."""
        return ["int16"] * self.has_native + ["bfloat16"] * self.has_bfloat16 + ["float32"]

    @property
    def kernels(self) -> Kernels:
        return KERNELS[self.platform]


class Case(NamedTuple):
    """What is to be computed, and where. `compute` has its dtype chosen."""

    hardware: Hardware
    compute: ComputeConfig
    model: ModelConfig
    mesh: Mapping[str, int] = {}  # the axes' degrees

    @property
    def head_dims(self) -> set[int]:
        attending = [block.heads for block in blocks_of(self.model).values() if block.heads]
        return {max(heads.head_dim, heads.value_dim) for heads in attending}


class Kernel(NamedTuple):
    about: str
    needs: Mapping[str, Callable[[Case], bool]] = {}


def _fits_cudnn(case: Case) -> bool:
    # Only on Hopper does its backward pass take larger heads in every version.
    largest = 256 if case.hardware.capability == 9 else 128
    return all(size in range(8, largest + 1, 8) for size in case.head_dims)


def _has_whole_rows(case: Case) -> bool:
    degrees = degree(case.mesh, "context"), degree(case.mesh, "tensor")
    attending = [block.heads for block in blocks_of(case.model).values() if block.heads]
    return all(split_context(one.heads, one.kv_heads, *degrees).stripes == 1 for one in attending)


def _takes_triton(case: Case) -> bool:
    return case.hardware.platform == "cpu" or case.hardware.capability >= 8


def _has_operands(case: Case) -> bool:
    return case.compute.quantize != "fp8" or not 0 < case.hardware.capability < 8.9


_A_TPU = {"a TPU": lambda case: case.hardware.platform != "gpu"}
_AMPERE = {"an NVIDIA GPU from Ampere on": _takes_triton}
# By the key of `compute` that chooses among them. A CPU takes the Pallas kernels, to test them.
CHOICES: Mapping[str, Mapping[str, Kernel]] = {
    "attention": {
        "cudnn": Kernel(
            "NVIDIA's flash kernel",
            {
                "an NVIDIA GPU from Hopper on": lambda case: case.hardware.capability >= 9,
                "compute.dtype=bfloat16": lambda case: case.compute.dtype == "bfloat16",
                "a model.head_dim of 8, 16, ... 128, or on Hopper up to 256": _fits_cudnn,
                "no model.attention_softcap": lambda case: not case.model.attention_softcap,
                "no model.attention_sinks": lambda case: not case.model.attention_sinks,
                "context and tensor degrees whose product divides model.heads": _has_whole_rows,
                # It can be, with a workspace that grows with the square of the length.
                "compute.deterministic=false": lambda case: not case.compute.deterministic,
            },
        ),
        "triton": Kernel(
            "a flash kernel for GPUs",
            _AMPERE
            | {"a model.head_dim up to 256": lambda case: max(case.head_dims, default=0) <= 256},
        ),
        "splash": Kernel("the TPU's flash kernel", _A_TPU),
        "native": Kernel(
            "the CPU's flash kernel", {"the native kernels": lambda case: case.hardware.has_native}
        ),
        "blocked": Kernel("a block of scores at a time"),
        "reference": Kernel("in plain JAX"),
    },
    "grouped_matmul": {
        "triton": Kernel("a kernel for GPUs", _AMPERE | {"a GPU with fp8": _has_operands}),
        "megablox": Kernel(
            "the TPU's kernel",
            _A_TPU | {"compute.quantize=none": lambda case: case.compute.quantize == "none"},
        ),
        "tiled": Kernel("by loops over each expert's rows"),
        "reference": Kernel("in plain JAX"),
    },
}
IN_PLAIN_JAX = (("attention", "blocked"), ("grouped_matmul", "tiled"))
Failed = Collection[tuple[str, str]]  # keys of `compute`, with values that are wrong on the device


def choose_compute(
    compute: ComputeConfig,
    hardware: Hardware,
    model: ModelConfig,
    mesh: Mapping[str, int] = {},
    failed: Failed = (),
) -> ComputeConfig:
    """Replace each `auto` by the fastest that is right, and drop what has no effect there."""
    case = case_of(compute, hardware, model, mesh, failed)
    changes: dict[str, object] = {key: choose_kernel(key, case, failed)[0] for key in CHOICES}
    if not hardware.kernels.has_host_memory:
        changes |= {"remat": compute.remat.removesuffix("_offloaded"), "offload_optimizer": False}
    return case.compute.model_copy(update=changes)


def case_of(
    compute: ComputeConfig,
    hardware: Hardware,
    model: ModelConfig,
    mesh: Mapping[str, int] = {},
    failed: Failed = (),
) -> Case:
    changes = {}
    if compute.dtype == "int16" and hardware.platform != "cpu":
        raise InputError("compute.dtype=int16 is for CPUs; use auto, or compute.quantize=int8")
    if compute.dtype == "auto" or ("dtype", compute.dtype) in failed:
        changes["dtype"] = next(one for one in hardware.dtypes if ("dtype", one) not in failed)
    if ("quantize", compute.quantize) in failed:
        changes["quantize"] = "none"
    return Case(hardware, compute.model_copy(update=changes), model, mesh)


def choose_kernel(key: str, case: Case, failed: Failed = ()) -> tuple[str, str]:
    """The kernel for that key of `compute`, and the reason for it."""
    wanted, lacking = getattr(case.compute, key), ""
    for name in [wanted] * (wanted != "auto") + [*getattr(case.hardware.kernels, key)]:
        kernel = CHOICES[key][name]
        if unmet := [need for need, is_met in kernel.needs.items() if not is_met(case)]:
            lacking = f"{name} needs {unmet[0]}"
            if name == wanted:
                raise InputError(f"compute.{key}={wanted} can't be used: {lacking}; use auto")
        elif (key, name) in failed:
            lacking = f"{name} failed its check on this device"
        elif name == wanted:
            return name, f"as compute.{key} says"
        else:
            return name, f"since {lacking}" if lacking else kernel.about
    raise AssertionError("the reference needs nothing, and is not checked")
