"""On one GPU, with no network: the GPU tests, and training beside transformers under torch.compile.

The trainers run one after another, since each needs most of the GPU's memory.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from train_speed import Trainer, job, with_spread

WARM_UP = 2
_LLAMA = dict(layers=28, width=1536, heads=12, kv_heads=2, mlp_width=8960, tie_embeddings=True)
JOBS = {
    "GPT-2 124M": job(32, 1024, preset="gpt2", layers=12, width=768, heads=12, vocab_size=50_304),
    "Llama-style 1.5B": job(8, 1024, **_LLAMA, vocab_size=151_936),
}
_SMALL = {"layers": 2, "width": 192, "vocab_size": 512, "mlp_width": 768}


def measure(
    trainer: Trainer, data: dict, flops: float, peak: float | None, steps: int
) -> list[float]:
    seconds = [trainer.step(pause=0) for _ in range(WARM_UP + steps)][WARM_UP:]
    typical, memory = statistics.median(seconds), trainer.finish()
    speed = data["batch_size"] * data["seq_len"] / typical
    emfu = f", {flops / typical / peak:.1%} of the bf16 peak" if peak else ""
    print(f"  {trainer.name:40}{speed:10,.0f} tokens/s, {memory:.1f} GiB{emfu}", flush=True)
    return seconds


def compare(job: dict, mode: str, options: argparse.Namespace) -> None:
    ours = Trainer([sys.executable], "slicewise_worker.py", job, mode)
    if ours.facts["platform"] != "gpu" and not options.small:
        sys.exit("JAX finds no GPU; install the cuda extra, or try this with --small")
    given = (job["data"], ours.facts["flops"], ours.facts["peak"], options.steps)
    own = measure(ours, *given)
    precision = mode if mode != "none" else "float32" if options.small else "bfloat16"
    device = "cuda" if ours.facts["platform"] == "gpu" else "cpu"
    peer = Trainer([options.peer_python], "torch_worker.py", job, precision, device)
    if peer.runs(ours):
        ratios = [theirs / mine for theirs, mine in zip(measure(peer, *given), own, strict=True)]
        print(f"  Slicewise's speed over the peer's: {with_spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--small", action="store_true", help="tiny models, to try it on a CPU")
    options = parser.parse_args()

    os.environ["HF_HUB_OFFLINE"] = "1"
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/ops", "tests/training"]
    tests += ["--gpu"] * (not options.small)
    failed = subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode
    for name, shape in JOBS.items():
        print(name, flush=True)
        for mode in ("none", "fp8"):
            compare(
                job(2, 64, **shape["model"] | _SMALL) if options.small else shape, mode, options
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
