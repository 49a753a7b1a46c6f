import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from slicewise.parallel import platforms
from slicewise.parallel.backend import add_flags
from slicewise.parallel.devices import start_devices
from slicewise.parallel.native_build import Build
from slicewise.planning.clusters import Catalogue
from slicewise.planning.search import USABLE
from slicewise.spec.config import ComputeConfig
from slicewise.spec.kernels import choose_compute
from slicewise.spec.model import ModelConfig


def test_a_users_own_flag_wins(monkeypatch):
    monkeypatch.setenv("SOME_FLAGS", "--width=128")
    add_flags("SOME_FLAGS", {"width": "512", "overlap": "true"})
    assert os.environ["SOME_FLAGS"] == "--overlap=true --width=128"


@pytest.mark.parametrize(
    "given", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"]
)
def test_xla_is_given_the_memory_that_a_plan_counts_on_unless_the_user_says(monkeypatch, given):
    monkeypatch.setattr(os, "environ", {given: "0.5"} if given else {})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1800 * 2**30))
    start_devices()
    fraction = generate_pjrt_gpu_plugin_options()["memory_fraction"]
    assert fraction == 0.5 if given else USABLE < fraction < 0.95
    pinned = int(os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"]) * 2**30
    assert pinned >= 8 * Catalogue().cluster("h100-8", 1).host_memory


@pytest.mark.skipif(sys.platform != "linux", reason="the setting is glibc's")
@pytest.mark.parametrize(
    ("given", "expected"),
    [("", "glibc.malloc.hugetlb=1"), ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0")],
)
def test_the_process_restarts_once_with_huge_pages(given, expected):
    code = (
        "import os; from slicewise.parallel.backend import restart_with_huge_pages as restart;"
        "before = os.environ['GLIBC_TUNABLES']; restart(); print(before)"
    )
    out = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"GLIBC_TUNABLES": given}
    )
    assert out.decode().split() == [expected]


@pytest.mark.parametrize(
    ("device", "features", "dtype"),
    [
        ({"platform": "cpu"}, {"avx2"}, "float32"),
        ({"platform": "cpu"}, {"avx512_bf16"}, "bfloat16"),
        ({"platform": "cpu"}, {"avx2", "built"}, "int16"),
        ({"platform": "cpu"}, {"avx512_bf16", "built"}, "int16"),
        ({"platform": "cpu"}, {"amx_bf16", "built"}, "int16"),
        ({"platform": "cpu"}, {"amx_bf16"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, set(), "float32"),
        ({"platform": "gpu", "compute_capability": "10.0"}, set(), "bfloat16"),
        ({"platform": "tpu"}, set(), "bfloat16"),
    ],
)
def test_the_hardwares_own_half_precision_is_chosen(monkeypatch, device, features, dtype):
    monkeypatch.setattr(platforms, "cpu_features", lambda: features)
    monkeypatch.setattr(platforms, "native_build", lambda: Build("built" in features, ""))
    hardware = platforms.hardware_of(SimpleNamespace(**device))
    assert choose_compute(ComputeConfig(), hardware, ModelConfig()).dtype == dtype
    assert (
        choose_compute(ComputeConfig(dtype="float32"), hardware, ModelConfig()).dtype == "float32"
    )
