"""The time and the peak memory of a DPO step, in Slicewise and in TRL, on the same pairs.

Both sides run their whole trainer, as processes that take turns. Each is compared with the fastest
of TRL's ways that treats the reference as it does.
"""

import argparse
import statistics
import sys
from pathlib import Path

from train_speed import HUGE_PAGES, Trainer, cpu_name, with_spread

# TRL's ways to save time or memory on a CPU. Its default has checkpointing, in bf16.
WAYS = {
    "plain": {},
    "checkpointing": {"gradient_checkpointing": True},
    "compiled": {"torch_compile": True},
    "bfloat16": {"bf16": True},
    "compiled-bfloat16": {"torch_compile": True, "bf16": True},
}
REFERENCES = ("frozen", "precomputed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a JSON array of instruction, chosen and rejected")
    parser.add_argument("--peer-python", default=sys.executable, help="has TRL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--references", nargs="+", choices=REFERENCES, default=["frozen"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["plain", "checkpointing"])
    parser.add_argument("--also", action="append", default=[], help="such as compute.dtype=float32")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()

    print(f"{cpu_name()}\n{'':60}Seconds   GiB  Over TRL's best (quartiles)")
    for reference in options.references:
        job = {"model": options.model, "pairs": str(options.pairs), "reference": reference}
        job["batch_size"] = options.batch_size
        settings = [[], *([key] for key in options.also)]
        ours = [Trainer([sys.executable], "dpo_worker.py", job | {"keys": k}) for k in settings]
        peers = [
            Trainer([options.peer_python], "dpo_worker.py", job | {"trl": WAYS[way]}, **HUGE_PAGES)
            for way in options.ways
        ]
        trainers = ours + peers
        rounds = []
        for _ in range(options.rounds):
            rounds.append({one: one.step() for one in trainers})
            print("Seconds:", *(f"{x:.2f}" for x in rounds[-1].values()), file=sys.stderr)
        seconds = {one: statistics.median(turn[one] for turn in rounds) for one in trainers}
        best = min(peers, key=seconds.get)
        for one in trainers:
            ratio = with_spread([turn[best] / turn[one] for turn in rounds]) * (one is not best)
            print(f"{one.name:60}{seconds[one]:7.2f}{one.finish():6.2f}  {ratio}", flush=True)


if __name__ == "__main__":
    main()
