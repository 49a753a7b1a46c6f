"""Builds the CPU's kernels. Where that fails, Slicewise is installed without them."""

import copy
import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("src/slicewise/native")
SOURCES = sorted([*FOLDER.glob("[a-z]*.h"), *FOLDER.glob("[a-z]*.cc")])
MARK = f"source {zlib.crc32(b''.join(map(Path.read_bytes, SOURCES)))}"
AVX512 = ["avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"]
INSTRUCTIONS = {"avx2": ["avx2", "fma"], "avx512": AVX512, "amx": [*AVX512, "amx-tile", "amx-int8"]}
# With the last, GCC keeps the matmul's instructions in their order, which is 4% faster.
OPTIONS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-fno-tree-ter"]


def library(name: str) -> Extension:
    import jaxlib

    return Extension(
        f"slicewise.native.{name}",
        [str(FOLDER / "kernels.cc")],
        include_dirs=[str(Path(jaxlib.__file__).with_name("include"))],
        define_macros=[("SOURCE", f'"{MARK}"')],
        extra_compile_args=OPTIONS + [f"-m{flag}" for flag in INSTRUCTIONS[name]],
        depends=list(map(str, SOURCES)),
        py_limited_api=True,  # it uses nothing of Python
        optional=True,
    )


class BuildOnce(build_ext):
    """A checkout's environments share its libraries, and each extra is another editable install."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if self.editable_mode:
            self.extensions = [one for one in self.extensions if not is_built(one)]
        self.parallel = len(INSTRUCTIONS)

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)  # since all would write one object file
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


def is_built(extension: Extension) -> bool:
    file = FOLDER / f"{extension.name.rpartition('.')[2]}.abi3.so"
    is_recent = file.exists() and file.stat().st_mtime > Path("setup.py").stat().st_mtime
    return is_recent and f"{MARK}\0".encode() in file.read_bytes()


if __name__ == "__main__":
    is_x86 = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    setup(
        ext_modules=list(map(library, INSTRUCTIONS)) if is_x86 else [],
        cmdclass={"build_ext": BuildOnce},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
