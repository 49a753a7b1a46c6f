"""Settings of the process, most of them needed before JAX starts, which is not imported here."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_HUGE_PAGES = "glibc.malloc.hugetlb"


@cache
def cpu_features() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def set_compiler_flags() -> None:
    from importlib.metadata import version  # slow, and a restart comes first

    if "avx512f" in cpu_features():
        add_flags("XLA_FLAGS", {"xla_cpu_prefer_vector_width": "512"})
    if version("jaxlib").startswith("0.11."):
        # Or it aborts where an inner `shard_map` has an axis that comes before the outer one's.
        add_flags("XLA_FLAGS", {"xla_enable_hlo_sharding_v3": "false"})


def expect_slow_dcn() -> None:
    """For Streaming DiLoCo. A GPU's scheduler starts an exchange only as early as its estimate of
    the link needs, and takes that estimate from the process's flags alone."""
    add_flags("XLA_FLAGS", {"xla_gpu_analytical_latency_estimator_options": "nic_speed_gbps=0.001"})


def add_flags(variable: str, flags: dict[str, str]) -> None:
    """Add to an environment variable of flags. One that the user has set is left as it is."""
    present = os.environ.get(variable, "").strip()
    if present[:1] in ("", "-"):  # anything else names a file of flags
        added = [f"--{name}={flags[name]}" for name in flags if name not in flags_in(variable)]
        os.environ[variable] = " ".join([*added, present]).strip()


def flags_in(variable: str) -> set[str]:
    names = (flag.lstrip("-").partition("=")[0] for flag in os.environ.get(variable, "").split())
    return {name.removeprefix("no") for name in names}


def restart_with_huge_pages() -> None:
    """Replace this process by one whose allocator asks for huge pages.

    On a CPU, XLA maps its temporary buffer afresh for every step, and faulting that in by 4 KiB
    pages takes a quarter to a half of the step. glibc reads the setting only as a process starts.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and _HUGE_PAGES not in tunables and sys.gettrace() is None:
        os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, [tunables, f"{_HUGE_PAGES}=1"]))
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def return_free_memory() -> None:
    """glibc keeps what the compiler has freed, which is a tenth of a small run's peak."""
    with suppress(AttributeError, OSError, TypeError):  # other systems
        ctypes.CDLL(None).malloc_trim(0)
