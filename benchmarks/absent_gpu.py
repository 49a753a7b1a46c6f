"""A stand-in for NVIDIA's driver, with which the real cuDNN takes part in compiling for a GPU.

`slicewise compile` leaves cuDNN out. With this, cuDNN checks each attention call, compiles its
kernels and asks XLA for its workspace. It needs gcc, and the packages of `make test-cuda`.
"""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

FLAGS = [
    "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS",
    "--xla_gpu_disable_gpuasm_optimizations",  # the machine code is never run
]
# All that cuDNN asks of a GPU while it compiles. Every other function does nothing, and succeeds.
DRIVER = {
    "cuInit": "() { return 100; }",  # no device, so nothing can be run by mistake
    "cuDriverGetVersion": "(int *version) { *version = 13000; return 0; }",
    "cuDeviceGetCount": "(int *count) { *count = 1; return 0; }",
    "cuGetErrorString": '(int code, char **text) { *text = ""; return 0; }',
    "cuLibraryLoadData": "(void **library) { *library = library; return 0; }",
    "cuLibraryGetKernel": "(void **kernel) { *kernel = kernel; return 0; }",
    "cuGetProcAddress_v2": """(char *name, void **found, int version, long flags, int *status) {
        *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
        if (status) *status = 0; return 0; }""",
    "cuGetProcAddress": """(char *name, void **found) {
        return cuGetProcAddress_v2(name, found, 0, 0, 0); }""",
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
