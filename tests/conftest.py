import gc
import os
import sys
import tempfile
from importlib.metadata import version

# Before JAX starts. Tests never look for a cluster or a metadata server, nor unasked for a GPU.
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if "--gpu" in sys.argv else "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_DATASETS_OFFLINE"] = "1"
# Most of the tests' time is compiling, and many compile the same small programs.
_compiled, _verdicts, _traced = (tempfile.TemporaryDirectory() for _ in range(3))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _compiled.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
gc.set_threshold(50_000, 20, 100)  # tracing makes millions of objects that JAX's caches keep
# This skips LLVM's passes, and none of XLA's. `support.full_speed` is for long runs.
if "--gpu" not in sys.argv:
    # JAX 0.10 still has XLA's older code generator, which takes much less time.
    _older = " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
    _flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", _flags + _older)

import jax  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.devices()  # from here on, a run that asks for fewer devices takes the first of these
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPU, with -m gpu")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("SLICEWISE_CACHE", str(tmp_path / "cache"))
    # The kernels' verdicts and the traced steps are shared, or every run would make them again.
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(_verdicts.name)
    (tmp_path / "cache/traced").symlink_to(_traced.name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def own_plugins(monkeypatch):
    """What a test registers is gone after it."""
    from slicewise.families.catalogue import FAMILIES
    from slicewise.spec import plugins
    from slicewise.spec.objectives import REGISTRIES

    registries = (FAMILIES, *REGISTRIES.values())
    for registry in registries:
        monkeypatch.setattr(registry, "_added", {})
    monkeypatch.setattr(plugins, "_files", {})
    monkeypatch.setattr(plugins, "_task_folders", {})
    monkeypatch.setattr(plugins, "_packages", set())
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    if any(registry._added for registry in registries):
        plugins._import_packages.cache_clear()
        jax.clear_caches()
