"""The devices at hand: starting them, and their memory."""

import importlib
import os
from contextlib import suppress
from typing import Any

import jax

from slicewise.parallel.backend import set_compiler_flags
from slicewise.parallel.hosts import join_job
from slicewise.spec import limits
from slicewise.spec.cache import cache_root
from slicewise.spec.errors import InputError

Device = Any  # `jax.Device` is not a type to a checker
_CACHE_BYTES = 2**32


def start_devices(simulated: int | None = None, join: bool = False) -> list[Device]:
    """Every device of the default back end, or so many simulated ones on each host's CPU.

    With `join`, the devices of the job's other hosts too, if this process is part of one.
    """
    set_compiler_flags()
    if simulated is not None:
        if simulated < 1:
            raise InputError(f"--devices {simulated} should be 1 or more")
        limits.check(simulated, limits.SIMULATED_DEVICES, f"--devices {simulated}")
        with suppress(RuntimeError):  # if JAX has started, its devices are fixed
            jax.config.update("jax_num_cpu_devices", simulated)
            jax.config.update("jax_platforms", "cpu")
    keep_compiled_programs()
    if join:
        join_job(simulated is not None)
    devices = list(jax.devices("cpu" if simulated else None))
    if jax.process_count() > 1:
        # A save's barrier is Orbax's. If that is first imported while the step is being compiled,
        # several CPU processes often hang in an early collective.
        importlib.import_module("orbax.checkpoint")
        if devices[0].platform == "cpu":
            # With several CPU processes, a step that is loaded from this cache hangs.
            jax.config.update("jax_enable_compilation_cache", False)
        return devices
    if len(devices) < (simulated or 0):
        raise InputError(
            f"JAX has already started with {len(devices)} CPU device(s); "
            f"ask for {simulated} before anything else in the process uses it"
        )
    return devices[:simulated]


def keep_compiled_programs() -> None:
    """JAX's persistent cache, unless the user has placed it. Rates and seeds are arguments of the
    programs, so a run that differs only in those compiles nothing."""
    folder = cache_root() / "compiled"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError):  # as in a read-only home
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def device_memory(device: Device) -> int | None:
    """The bytes that one device can hold. A CPU's devices share the machine's memory."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
