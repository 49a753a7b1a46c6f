"""On one GPU, with no network: `slicewise check`, then training beside `torch.compile`.

The most telling runs come first, and each is profiled and written down as it ends. A trainer that
fails or hangs costs only its own run. The same command goes on with the runs that are missing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from train_speed import Trainer, job, with_spread

WARM_UP = 3
_DENSE = dict(layers=28, width=1536, heads=12, kv_heads=2, mlp_width=8960, tie_embeddings=True)
_SPARSE = dict(layers=12, width=1024, heads=8, kv_heads=2, mlp_width=1024, experts=32)
_BY_LAYER = {"compile_by_layer": True}
JOBS = {
    "gpt2-124m": job(32, 1024, preset="gpt2", layers=12, width=768, heads=12, vocab_size=50_304),
    "dense-1.5b": job(8, 1024, **_DENSE, vocab_size=151_936) | _BY_LAYER,
    "experts-1.3b": job(8, 2048, **_SPARSE, experts_per_token=4, vocab_size=32_768) | _BY_LAYER,
    "dense-1.5b-8k": job(1, 8192, **_DENSE, vocab_size=151_936) | _BY_LAYER,
}
_SMALL = {"layers": 2, "width": 192, "vocab_size": 512, "mlp_width": 128}
OURS, PEER = "slicewise_worker.py", "torch_worker.py"
# A job, a worker, and its arguments. A peer's first is its precision, and its last its attention.
RUNS = [
    *((name, *run) for name in JOBS for run in [(OURS, "none"), (PEER, "bfloat16", "sdpa")]),
    ("dense-1.5b-8k", PEER, "bfloat16", "flex_attention"),
    ("dense-1.5b", OURS, "fp8"),
    ("dense-1.5b", PEER, "fp8", "sdpa"),
    ("gpt2-124m", OURS, "none", "compute.attention=triton"),
    ("gpt2-124m", OURS, "none", "compute.remat=none"),
]


def shape_of(name: str, small: bool) -> dict:
    shape = JOBS[name] | {"packed": True}
    return shape | job(2, 64, **shape["model"] | _SMALL) if small else shape


def require_gpus(peer_python: str) -> None:
    """Both at once, and before anything long."""
    asked = {
        "JAX finds no GPU; install the cuda extra": [
            sys.executable,
            "import jax; jax.devices('gpu')",
        ],
        "the peer needs transformers, and a CUDA build of PyTorch; see --peer-python": [
            peer_python,
            "import torch, transformers; assert torch.cuda.is_available()",
        ],
    }
    quiet = {
        "stderr": subprocess.DEVNULL,
        "env": os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "0"},
    }
    started = {text: subprocess.Popen([a, "-c", b], **quiet) for text, (a, b) in asked.items()}
    if lacking := [text for text, process in started.items() if process.wait()]:
        sys.exit("; ".join(lacking) + ". --small tries the benchmark on a CPU")


def check(options: argparse.Namespace) -> bool:
    """The expert model has every kernel that the others do."""
    file, shape = options.out / "check.json", shape_of("experts-1.3b", options.small)
    if not (file.exists() and json.loads(file.read_text() or "{}").get("passed")):
        keys = [f"model.{key}={value}" for key, value in shape["model"].items()]
        command = [
            sys.executable,
            "-m",
            "slicewise",
            "check",
            *keys,
            f"run.dir={options.out}/probe",
        ]
        with file.open("w") as output:
            return not subprocess.run([*command, "--json"], stdout=output).returncode
    return True


def measure(run: tuple[str, ...], options: argparse.Namespace) -> dict:
    (name, worker, *arguments), python = run, sys.executable
    if worker == PEER:
        precision, attention = arguments
        if options.small:
            precision = precision.replace("bfloat16", "float32")
        python, arguments = (
            options.peer_python,
            [precision, "cpu" if options.small else "cuda", attention],
        )
    trainer = Trainer([python], worker, shape_of(name, options.small), *arguments)
    if "skipped" not in trainer.facts:
        seconds = [trainer.step(pause=0) for _ in range(WARM_UP + options.steps)][WARM_UP:]
        trainer.facts["step_seconds"] = seconds
        try:
            trainer.step(pause=0, profile=options.out / "profiles" / "-".join(run))
        except (ChildProcessError, BrokenPipeError):  # as where a profiler has no permission
            return trainer.facts | {"gib": (trainer.facts["device_bytes"] or 0) / 2**30}
        trainer.facts["kernels"] = dict(Counter(trainer.facts["kernels"]).most_common(25))
    return trainer.facts | {"gib": trainer.finish()}


def show(run: tuple[str, ...], results: dict, small: bool) -> None:
    result, ours = results[run], results.get((run[0], OURS, "fp8" if "fp8" in run else "none"), {})
    title = f"{run[0]}: {result.get('name', run[1])} {' '.join(run[3:]) * (run[1] == OURS)}"
    if "step_seconds" not in result:
        print(f"{title}\n  {result.get('skipped') or result['failed']}", flush=True)
        return
    typical, data = statistics.median(result["step_seconds"]), shape_of(run[0], small)["data"]
    line = (
        f"{data['batch_size'] * data['seq_len'] / typical:,.0f} tokens/s, {result['gib']:.1f} GiB"
    )
    line += f", loss {result['loss']:.2f}"
    if ours.get("peak"):
        line += f", {ours['flops'] / typical / ours['peak']:.1%} of the bf16 peak"
    if "step_seconds" in ours and result is not ours:
        if result["parameters"] != ours["parameters"]:
            line += f", with {result['parameters']:,} parameters for {ours['parameters']:,}"
        pairs = zip(result["step_seconds"], ours["step_seconds"], strict=False)
        line += f"; Slicewise's default is {with_spread([a / b for a, b in pairs])} times as fast"
    print(f"{title}\n  {line}")
    for kernel, seconds in list(result.get("kernels", {}).items())[:5]:
        print(f"  {seconds * 1e3:8.2f} ms  {kernel[:80]}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-benchmark"))
    parser.add_argument("--job", action="append", choices=JOBS, help="only these")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=25, help="after which no run is started")
    parser.add_argument("--small", action="store_true", help="tiny models, to try it on a CPU")
    options, began = parser.parse_args(), time.monotonic()

    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    if not options.small:
        require_gpus(options.peer_python)
    options.out = options.out.absolute() / ("small" * options.small)
    options.out.mkdir(parents=True, exist_ok=True)
    # A wrong kernel is replaced, as in any run, so the figures are still worth having.
    passed = check(options)
    (file := options.out / "results.jsonl").touch()
    results = {tuple(row["run"]): row for row in map(json.loads, file.read_text().splitlines())}
    # flex_attention has no backward pass on a CPU.
    wanted = [run for run in RUNS if not (options.small and "flex_attention" in run)]
    for run in (run for run in wanted if run[0] in (options.job or JOBS)):
        if run not in results or "failed" in results[run]:
            if time.monotonic() - began > 60 * options.minutes:
                print("Out of time. The same command goes on from here")
                break
            try:
                results[run] = measure(run, options)
            except (ChildProcessError, BrokenPipeError) as error:
                results[run], passed = {"failed": str(error)}, False
            with file.open("a") as output:
                print(json.dumps(results[run] | {"run": run}), file=output)
        show(run, results, options.small)
    print(f"Results and profiles are in {options.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
