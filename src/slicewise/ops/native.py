"""Calls into the C++ kernels of `slicewise/native`, which importing this registers with XLA."""

import ctypes
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np

from slicewise.parallel.native_build import native_build
from slicewise.parallel.sharding import device_kind
from slicewise.spec.errors import InputError

_KERNELS = (
    *("pack", "multiply", "softmax", "rotate"),
    *("attend", "attend_backward", "norm", "norm_backward"),
)

LANES = 0  # floats in one of its vectors
if path := native_build().library:
    _library = ctypes.CDLL(str(path))
    LANES = ctypes.c_int.in_dll(_library, "slicewise_lanes").value
    for _name in (f"slicewise_{kernel}" for kernel in _KERNELS):
        jax.ffi.register_ffi_target(_name, jax.ffi.pycapsule(_library[_name]), platform="cpu")


def is_available() -> bool:
    """For the program being traced."""
    return LANES > 0 and device_kind() == "cpu"


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def call(
    kernel: str, results: Any, *arrays: Any, overwrites: int | None = None, **options: Any
) -> Any:
    """On one device. The first result may take the memory of the argument `overwrites`."""
    shared = None if overwrites is None else {overwrites: 0}
    options = {name: np.float32(x) if isinstance(x, float) else x for name, x in options.items()}
    run = jax.ffi.ffi_call(
        f"slicewise_{kernel}", results, input_output_aliases=shared, vmap_method="sequential"
    )
    guarded = jax.custom_jvp(partial(run, **options))
    guarded.defjvp(_refuse_derivative)
    return guarded(*arrays)


def _refuse_derivative(*_: Any) -> NoReturn:
    raise InputError(
        "the CPU's native kernels have no second derivatives; "
        "set compute.dtype=float32 compute.attention=blocked"
    )
