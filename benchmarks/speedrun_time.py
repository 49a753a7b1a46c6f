"""The wall time to a loss of 1.62 on Tiny Shakespeare: `speedrun`, beside AdamW on an older commit.

Each command is timed whole, with its start, evaluation and sample. The first round has empty
caches, so it tokenizes and compiles. They take turns, since a shared machine's speed drifts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from start_speed import ROOT, checkout_of
from train_speed import cpu_name

SPEEDRUN = "speedrun"
ADAMW = (
    "run.steps=2000 optim.lr=2e-3 data.seq_len=64 data.batch_size=12 model.layers=4 "
    "model.width=128 model.heads=4 model.mlp_width=336 model.tie_embeddings=true"
)


def timed(checkout: Path, settings: str, corpus: Path, cache: Path) -> tuple[float, str]:
    run = Path(tempfile.mkdtemp(dir=cache), "run")
    keys = [f"data.train={corpus / 'train.txt'}", f"data.eval={corpus / 'val.txt'}"]
    command = [sys.executable, "-m", "slicewise", "train", *settings.split(), *keys]
    env = os.environ | {"SLICEWISE_CACHE": str(cache), "PYTHONPATH": str(checkout / "src")}
    started = time.perf_counter()
    done = subprocess.run([*command, f"run.dir={run}"], env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return seconds, f"{seconds:.1f} s to {last['eval_loss']:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder of train.txt and val.txt")
    parser.add_argument("--beside", default="4ccffaf", help="a commit, or a checkout")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an install has its .pyc files

    print(cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        sides = [(ROOT, SPEEDRUN), (checkout_of(options.beside, Path(scratch)), ADAMW)]
        caches = [Path(tempfile.mkdtemp(dir=scratch)) for _ in sides]
        for checkout, _ in sides:
            subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "src"], check=True)
        for number in range(options.rounds):
            (ours, said), (theirs, also) = (
                timed(*side, options.corpus, cache)
                for side, cache in zip(sides, caches, strict=True)
            )
            print(
                f"{'warm' if number else 'cold'}: speedrun {said}, AdamW on {options.beside} "
                f"{also}; a ratio of {ours / theirs:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
