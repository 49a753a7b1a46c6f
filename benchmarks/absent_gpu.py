"""Compile a step for GPUs that are not there, with the real cuDNN taking part.

    python benchmarks/absent_gpu.py llama3-8b data.batch_size=8 --on h100-8

`slicewise compile` leaves cuDNN out. With a stand-in for the driver, cuDNN checks each attention
call, compiles its kernels and asks XLA for its workspace. It needs gcc and `make test-cuda`'s packages.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

# All that cuDNN asks of a GPU while it compiles. Every other function does nothing, and succeeds.
DRIVER = {
    "cuInit": "() { return 100; }",  # no device, so nothing can be run by mistake
    "cuDriverGetVersion": "(int *version) { *version = 13000; return 0; }",
    "cuDeviceGetCount": "(int *count) { *count = 1; return 0; }",
    "cuGetErrorString": '(int code, char **text) { *text = ""; return 0; }',
    "cuLibraryLoadData": "(void **library) { *library = library; return 0; }",
    "cuLibraryGetKernel": "(void **kernel) { *kernel = kernel; return 0; }",
    "cuGetProcAddress_v2": """(char *name, void **found, int version, long flags, int *status) {
        *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); if (status) *status = 0; return 0; }""",
    "cuGetProcAddress": "(char *name, void **found) { return cuGetProcAddress_v2(name, found, 0, 0, 0); }",
}
RUNTIME = """
#include <cuda_runtime_api.h>
cudaError_t cudaGetDevice(int *device) { *device = 0; return 0; }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){.major = 9, .multiProcessorCount = 132}; return 0; }
"""


def stand_in(folder):
    """The variables under which a process finds it."""
    nvidia = Path(next(iter(find_spec("nvidia").submodule_search_locations)))
    headers = nvidia / "cu13/include"
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text())))
    functions = DRIVER | {name: "() { return 0; }" for name in names if name not in DRIVER}
    driver = "#include <dlfcn.h>\n" + "".join(f"int {n}{body}\n" for n, body in functions.items())
    libraries = {"libcuda.so.1": driver, "libcudart.so.13": RUNTIME}
    for name, source in libraries.items():
        command = ["gcc", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{name}", "-xc", "-"]
        subprocess.run([*command, "-o", folder / name], input=source, text=True, check=True)
    return {
        "LD_PRELOAD": " ".join(str(folder / name) for name in libraries),
        "LD_LIBRARY_PATH": f"{nvidia}/cudnn/lib:{nvidia}/cu13/lib",
    }


def compile_for_gpus(*arguments):
    """What `slicewise compile` reports, and the compiled program's text."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS",
            f"--xla_dump_to={folder} --xla_dump_hlo_module_re=_step --xla_dump_hlo_as_text",
        ]
        variables = os.environ | stand_in(Path(folder)) | {"XLA_FLAGS": " ".join(flags)}
        command = [sys.executable, "-m", "slicewise", "compile", *map(str, arguments), "--json"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-4000:])
        result, dumps = json.loads(done.stdout), Path(folder).glob("*after_optimizations.txt")
        return result, "".join(dump.read_text() for dump in dumps)


if __name__ == "__main__":
    print(json.dumps(compile_for_gpus(*sys.argv[1:])[0], indent=2))
