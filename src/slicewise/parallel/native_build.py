"""Which build of the native kernels this machine runs, or why it has none."""

import ctypes
import os
import zlib
from collections.abc import Set
from functools import cache
from pathlib import Path
from typing import NamedTuple

from slicewise.parallel.backend import cpu_features
from slicewise.spec.errors import InputError

FOLDER = Path(__file__).parents[1] / "native"
_AVX512 = {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
# The libraries that `setup.py` builds, the fastest first, with what each needs of the CPU.
NEEDS = {
    "amx": _AVX512 | {"amx_tile", "amx_int8"},
    "avx512": _AVX512,
    "avx2": {"avx2", "fma"},
}


class Build(NamedTuple):
    library: Path | None
    about: str


@cache
def native_build() -> Build:
    """`SLICEWISE_NATIVE` can name a library to use in its place, or `none`."""
    if (named := os.getenv("SLICEWISE_NATIVE")) == "none":
        return Build(None, "no native kernels, as SLICEWISE_NATIVE says")
    if named and not Path(named).is_file():
        raise InputError(f"SLICEWISE_NATIVE={named} should be none, or a library's path")
    features = usable_features()  # which a named library needs too
    if named:
        return _loaded(Path(named).absolute(), f"native kernels from {named}")
    if not (suited := [name for name, needs in NEEDS.items() if needs <= features]):
        return Build(None, "no native kernels, which need Linux and an x86 CPU with AVX2")
    sources = b"".join(map(Path.read_bytes, sources_in(FOLDER)))
    why = "they were not built. They are much faster: install a C++ compiler, then Slicewise again"
    for name in suited:
        if (library := FOLDER / f"{name}.abi3.so").exists():
            if b"source %d\0" % zlib.crc32(sources) in library.read_bytes():
                return _loaded(library, f"native kernels for {name}")
            why = "their source has changed. Install Slicewise again, to build them"
    return Build(None, f"no native kernels, since {why}")


def usable_features() -> Set[str]:
    """A process must ask Linux for AMX's registers. An old kernel or a sandbox may refuse."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    features = cpu_features()
    if "amx_tile" in features and _syscall(arch_prctl, request_permission, tile_data):
        return features - {"amx_tile"}
    return features


def _syscall(*numbers: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers)))


def sources_in(folder: Path) -> list[Path]:
    """As `setup.py` lists them."""
    return sorted([*folder.glob("[a-z]*.h"), *folder.glob("[a-z]*.cc")])


def _loaded(library: Path, about: str) -> Build:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:  # as where conda's C++ library is older than the compiler's
        return Build(None, f"no native kernels, since they could not be loaded: {error}")
    return Build(library, about)
