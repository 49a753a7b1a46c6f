"""Calls into the C++ kernels of `slicewise/native`, which importing this registers with XLA."""

import ctypes
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from slicewise.parallel.native_build import native_build
from slicewise.parallel.sharding import device_kind
from slicewise.spec.errors import InputError

_KERNELS = (
    *("pack", "multiply", "softmax", "rotate"),
    *("linear", "table", "coded_table", "attend_paged", "summarize", "keep_best"),
    *("attend", "attend_backward", "norm", "norm_backward"),
    *("grouped_forward", "grouped_to_input", "grouped_to_weights"),
    *("convolve", "convolve_backward", "delta_rule", "delta_rule_backward"),
)


class Packing(NamedTuple):
    """The lines in a strip of each side of an int16 product, and the step of its depth."""

    left: int = 0
    right: int = 0
    step: int = 0


LANES, PACKING = 0, Packing()  # the first is the floats in one of its vectors
if path := native_build().library:
    _library = ctypes.CDLL(str(path))
    LANES = ctypes.c_int.in_dll(_library, "slicewise_lanes").value
    PACKING = Packing(*(ctypes.c_int * 3).in_dll(_library, "slicewise_packing"))
    for _name in (f"slicewise_{kernel}" for kernel in _KERNELS):
        jax.ffi.register_ffi_target(_name, jax.ffi.pycapsule(_library[_name]), platform="cpu")


class InStack(NamedTuple):
    """A matrix that a kernel reads where it lies. XLA would copy it out first."""

    stack: Float[Array, "layers rows columns"]
    place: Int[Array, ""]

    @classmethod
    def of(cls, x: "Array | InStack") -> "InStack":
        """In a type that kernels read: float32, or uint16 with the bits of bf16."""
        stack, place = x if isinstance(x, InStack) else (x[None], 0)
        return cls(
            stack if stack.dtype == np.uint16 else stack.astype(np.float32), jnp.int32(place)
        )


def is_alone() -> bool:
    """Whether kernels can be called on whole arrays: there are some, and one device."""
    return is_available() and jax.sharding.get_abstract_mesh().size == 1


def is_available() -> bool:
    """For the program being traced."""
    return LANES > 0 and device_kind() == "cpu"


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def call(
    kernel: str,
    results: Any,
    *arrays: Any,
    overwrites: dict[int, int] | None = None,
    **options: Any,
) -> Any:
    """On one device. `overwrites` names arguments, each with the result that takes its memory."""
    options = {name: np.float32(x) if isinstance(x, float) else x for name, x in options.items()}
    run = jax.ffi.ffi_call(
        f"slicewise_{kernel}", results, input_output_aliases=overwrites, vmap_method="sequential"
    )
    guarded = jax.custom_jvp(partial(run, **options))
    guarded.defjvp(_refuse_derivative)
    return guarded(*arrays)


def _refuse_derivative(*_: Any) -> NoReturn:
    raise InputError(
        "the CPU's native kernels have no second derivatives; "
        "set compute.dtype=float32 compute.attention=blocked"
    )
