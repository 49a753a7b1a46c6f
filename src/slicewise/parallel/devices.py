"""Starting JAX: on this machine's devices, or on those of all hosts of a job."""

import os
from contextlib import suppress
from typing import Any

import jax
import psutil

from slicewise.parallel.backend import set_compiler_flags
from slicewise.parallel.compile_cache import keep_compiled_programs
from slicewise.parallel.garbage import collect_as_usual
from slicewise.parallel.joining import HostOptions, join_job
from slicewise.parallel.trace_cache import keep_traced_programs
from slicewise.spec import limits
from slicewise.spec.errors import InputError
from slicewise.spec.kernels import GPU_POOL

Device = Any  # `jax.Device` is not a type to a checker


def start_devices(
    simulated: int | None = None, join: bool = False, options: HostOptions | None = None
) -> list[Device]:
    """Every device of the default back end, or `simulated` devices on each host's CPU.

    With `join`, the devices of the job's other hosts too, if this process is part of one.
    """
    collect_as_usual()
    set_compiler_flags()
    _set_memory_limits()
    if simulated is not None:
        if simulated < 1:
            raise InputError(f"--devices {simulated} should be 1 or more")
        limits.check(simulated, limits.SIMULATED_DEVICES, f"--devices {simulated}")
        with suppress(RuntimeError):  # if JAX has started, its devices are fixed
            jax.config.update("jax_num_cpu_devices", simulated)
            jax.config.update("jax_platforms", "cpu")
    if join:
        join_job(simulated is not None, options)
    devices = list(jax.devices("cpu" if simulated else None))
    keep_compiled_programs(devices[0].platform)
    keep_traced_programs()
    if jax.process_count() > 1:
        return devices
    if len(devices) < (simulated or 0):
        raise InputError(
            f"JAX has already started with {len(devices)} CPU device(s); "
            f"ask for {simulated} before anything else in the process uses it"
        )
    return devices[:simulated]


def _set_memory_limits() -> None:
    """Give XLA what a plan counts on. Left alone, it takes 75% of a GPU before JAX 0.12, and pins
    at most 64 GiB of the host's memory for offloading. It pins only what it uses."""
    if not os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION"):  # the older name; JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_POOL))
    os.environ.setdefault(
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(psutil.virtual_memory().total >> 30)
    )


def device_memory(device: Device) -> int | None:
    """The bytes that one device can hold. A CPU's devices share the machine's memory."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    return psutil.virtual_memory().total
