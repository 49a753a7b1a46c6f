"""The libraries: that they are built, chosen and left out as they should be, and are sound."""

import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import jaxlib
import numpy as np
import pytest
import yaml
from support import ROOT, TINY, write_corpus

from slicewise.intake.request import resolve_run
from slicewise.parallel import native_build as builds
from slicewise.parallel.backend import cpu_features
from slicewise.spec.errors import InputError

can_build = pytest.mark.skipif(
    not (shutil.which("g++") and builds.NEEDS["avx2"] <= cpu_features()),
    reason="needs g++, and Linux on a CPU with AVX2",
)


@can_build
def test_a_machine_with_a_compiler_has_the_kernels():
    assert builds.native_build().library, builds.native_build().about


@pytest.mark.parametrize(
    ("features", "built", "source", "said"),
    [
        (builds.NEEDS["amx"], ["avx2", "avx512", "amx"], b"now", "kernels for amx"),
        (builds.NEEDS["amx"], ["avx2", "avx512"], b"now", "kernels for avx512"),
        (builds.NEEDS["avx512"], ["avx2", "avx512", "amx"], b"now", "kernels for avx512"),
        (builds.NEEDS["avx512"], ["avx2"], b"now", "kernels for avx2"),
        (builds.NEEDS["avx512"] - {"avx512_vnni"}, ["avx2", "avx512"], b"now", "kernels for avx2"),
        ({"sse2"}, ["avx2", "avx512"], b"now", "x86 CPU with AVX2"),
        (builds.NEEDS["avx2"], [], b"now", "install a C++ compiler"),
        (builds.NEEDS["avx2"], ["avx2"], b"before", "source has changed"),
    ],
)
def test_the_build_suits_the_cpu_and_the_source(
    monkeypatch, tmp_path, features, built, source, said
):
    monkeypatch.delenv("SLICEWISE_NATIVE", raising=False)
    monkeypatch.setattr(builds, "usable_features", lambda: features)
    monkeypatch.setattr(builds, "FOLDER", tmp_path)
    monkeypatch.setattr(builds.ctypes, "CDLL", str)
    for name in ("kernels.cc", "kernels.cc~", ".kernels.cc.swp", ".#simd.h"):
        Path(name).write_bytes(b"now")
    for name in built:
        Path(f"{name}.abi3.so").write_bytes(b"source %d\0" % zlib.crc32(source))
    library, about = builds.native_build.__wrapped__()
    assert said in about and bool(library) == said.startswith("kernels for")


@pytest.mark.parametrize(("answer", "usable"), [(0, True), (-1, False)])
def test_amx_is_used_only_where_linux_grants_its_registers(monkeypatch, answer, usable):
    monkeypatch.setattr(builds, "cpu_features", lambda: builds.NEEDS["amx"])
    monkeypatch.setattr(builds, "_syscall", lambda *_: answer)
    assert (builds.NEEDS["amx"] <= builds.usable_features()) == usable
    assert builds.NEEDS["avx512"] <= builds.usable_features()


def test_a_library_that_is_named_must_exist(monkeypatch):
    monkeypatch.setenv("SLICEWISE_NATIVE", "off")
    with pytest.raises(InputError, match="should be none"):
        builds.native_build.__wrapped__()


def test_a_library_that_does_not_load_is_done_without(monkeypatch):
    Path("broken.so").write_bytes(b"not a library")
    monkeypatch.setenv("SLICEWISE_NATIVE", "broken.so")
    library, about = builds.native_build.__wrapped__()
    assert library is None and "could not be loaded" in about and "broken.so" in about


@can_build
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang_takes_the_source_too():
    headers = f"-isystem{Path(jaxlib.__file__).with_name('include')}"
    options = ["-std=c++17", "-fsyntax-only", "-mavx2", "-mfma", '-DSOURCE=""', headers]
    assert subprocess.run(["clang++", *options, builds.FOLDER / "kernels.cc"]).returncode == 0


def train(folder, steps, **env):
    keys = [key for key in TINY if "dtype" not in key] + ["checkpoint.every=2"]
    command = ["train", *keys, f"data.train={write_corpus(documents=400)}", f"run.steps={steps}"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "slicewise",
            *command,
            "optim.schedule=constant",
            "optim.warmup_steps=0",
            f"run.dir={folder}",
        ],
        env=os.environ | env,
        capture_output=True,
        text=True,
        check=True,
    )
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    dtype = json.loads(Path(folder, "run.json").read_text())["compute"]["dtype"]
    return dtype, [row["loss"] for row in rows], " ".join(done.stdout.split())


@can_build
@pytest.mark.slow
def test_a_run_keeps_its_arithmetic_with_and_without_the_kernels():
    dtype, losses, said = train("run", 4)
    assert re.search("native kernels for (avx|amx)", said)
    shutil.rmtree("run/checkpoints/4")
    without = train("run", 4, SLICEWISE_NATIVE="none")
    assert without[0] == dtype and without[1] == pytest.approx(losses, rel=1e-4)
    assert "no native kernels" in without[2] and "blocked attention" in without[2]
    began = train("gained", 1, SLICEWISE_NATIVE="none")[0]
    assert train("gained", 2)[0] == began != "int16"


@can_build
@pytest.mark.slow
def test_any_number_of_threads_gives_the_same_bits():
    def run(threads):
        env = os.environ | {"PJRT_NPROC": str(threads)}
        return subprocess.check_output(
            [sys.executable, Path(__file__).with_name("digest.py")], env=env
        ).split()

    threads, digests = zip(*map(run, (1, 3, 16)), strict=True)
    assert len(set(threads)) == 3 and len(set(digests)) == 1


def sanitized(build):
    """The compiler's options. AMX is emulated, and so is AVX-512 on a CPU without it."""
    options = ["-std=c++17", "-O1", "-fsanitize=address", "-Wno-psabi"]
    needs = builds.NEEDS["avx2" if build == "avx2" else "avx512"]
    if not needs <= cpu_features():
        needs = builds.NEEDS["avx2"]
        options.append(f"-include{ROOT}/tests/native/avx512_emulated.h")
    if build == "amx":
        options.append(f"-include{ROOT}/tests/native/amx_emulated.h")
    return options + [f"-m{flag.replace('_', '')}" for flag in needs]


@can_build
@pytest.mark.slow
def test_every_build_makes_the_same_exact_products():
    Path("xla/ffi/api").mkdir(parents=True)
    pool = "struct ThreadPool { long num_threads() { return 1; } void Schedule(...) {} };"
    Path("xla/ffi/api/ffi.h").write_text(f"namespace xla::ffi {{ {pool} }}")
    shapes = [(1, 1, 1), (50, 640, 33), (37, 1281, 49), (270, 65, 530), (48, 136, 64)]
    found = set()
    for build in builds.NEEDS:
        source = ROOT / "tests/native/products.cc"
        subprocess.run(["g++", *sanitized(build), "-I.", f"-I{builds.FOLDER}", source], check=True)
        found.add(subprocess.check_output(["./a.out", *map(str, np.ravel(shapes))]))
    assert len(found) == 1

    def values(lines, summed, side):
        line, k = np.ogrid[:lines, :summed]
        return ((line * 37 + k * k * (11 + side) + line * k) % 201 - 100) * (line // 16 != 1)

    exact = np.concatenate([2 * values(m, k, 0) @ values(n, k, 1).T for m, k, n in shapes], None)
    assert np.linalg.norm(np.frombuffer(found.pop(), "f") - exact) < 1e-3 * np.linalg.norm(exact)


@can_build
@pytest.mark.slow
@pytest.mark.parametrize("build", ["avx2", "avx512"])  # amx differs only in its product
def test_the_kernels_pass_their_tests_under_address_sanitizer(build, tmp_path):
    options = [*sanitized(build), "-fPIC", "-shared", '-DSOURCE=""']
    headers = Path(jaxlib.__file__).with_name("include")
    source, library = builds.FOLDER / "kernels.cc", tmp_path / "checked.so"
    subprocess.run(["g++", *options, f"-isystem{headers}", source, "-o", library], check=True)
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    )
    env = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "-pno:cacheprovider",
        ROOT / "tests/native/test_kernels.py",
    ]
    env = os.environ | env | {"SLICEWISE_NATIVE": str(library)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("asked", "used", "keys", "platform", "kept"),
    [
        ("auto", ("bfloat16", "blocked"), [], "cpu", ("bfloat16", "blocked")),
        ("bfloat16", ("bfloat16", "blocked"), [], "cpu", ("bfloat16", "blocked")),
        ("auto", ("float32", "blocked"), [], "cpu", ("float32", "auto")),
        ("auto", ("bfloat16", "blocked"), ["compute.dtype=int16"], "cpu", ("int16", "auto")),
        ("float32", ("float32", "native"), ["compute.dtype=auto"], "cpu", ("auto", "auto")),
        ("auto", ("int16", "native"), [], "gpu", ("auto", "auto")),
    ],
)
def test_a_resume_on_a_cpu_rounds_as_before_unless_it_is_told(asked, used, keys, platform, kept):
    shutil.unpack_archive(ROOT / "tests/releases/release1.zip")
    config, file = Path("dense/config.yaml"), Path("dense/run.json")
    saved, info = yaml.safe_load(config.read_text()), json.loads(file.read_text())
    saved["compute"] |= {"dtype": asked, "attention": "auto"}
    info["compute"] |= dict(zip(("dtype", "attention"), used, strict=True))
    config.write_text(yaml.safe_dump(saved))
    file.write_text(json.dumps(info))
    request = resolve_run(None, ["run.dir=dense", *keys]).in_its_arithmetic(platform)
    assert (request.running.compute.dtype, request.running.compute.attention) == kept
    assert request.config.compute.attention == "auto"  # so that an accelerator chooses its own
