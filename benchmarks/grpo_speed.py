"""The time and the peak memory of a GRPO step, in Slicewise and in TRL, on GSM8K's questions.

A step samples, rewards and trains. Each side runs its whole trainer, and they take turns.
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
    "continuous": {
        "use_transformers_continuous_batching": True,
        # Left to itself, its cache takes half of the machine's memory.
        "transformers_continuous_batching_config": {
            "page_size": 32,
            "num_blocks": 128,
            "max_batch_tokens": 256,
        },
    },
    "compiled": {"torch_compile": True},
    "bfloat16": {"bf16": True},
    "compiled-bfloat16": {"torch_compile": True, "bf16": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="its train.jsonl")
    parser.add_argument("--peer-python", default=sys.executable, help="has TRL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["plain"])
    parser.add_argument("--also", action="append", default=[], help="such as compute.dtype=float32")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()

    job = {key: vars(options)[key] for key in ("model", "prompts", "generations", "max_tokens")}
    job["gsm8k"] = str(options.gsm8k)
    settings = [[], *([key] for key in options.also)]
    ours = [Trainer([sys.executable], "grpo_worker.py", job | {"keys": keys}) for keys in settings]
    peers = [
        Trainer([options.peer_python], "grpo_worker.py", job | own, **HUGE_PAGES)
        for own in ({"way": way, "trl": WAYS[way]} for way in options.ways)
    ]
    trainers = ours + peers
    for trainer in trainers:
        trainer.step()  # which makes the optimizer's state, and compiles
    rounds, tokens = [], dict.fromkeys(trainers, 0)
    for _ in range(options.rounds):
        rounds.append({trainer: trainer.step() for trainer in trainers})
        print("Seconds:", *(f"{x:.1f}" for x in rounds[-1].values()), file=sys.stderr, flush=True)
        tokens = {t: tokens[t] + t.facts["tokens"] / options.rounds for t in trainers}
    seconds = {t: statistics.median(turn[t] for turn in rounds) for t in trainers}
    best = min(peers, key=seconds.get)
    print(f"{cpu_name()}\n{'':60}Seconds  Tokens   GiB  Over TRL's best (quartiles)")
    for t in trainers:
        ratio = with_spread([turn[best] / turn[t] for turn in rounds]) * (t is not best)
        print(f"{t.name:60}{seconds[t]:7.1f}{tokens[t]:8,.0f}{t.finish():6.2f}  {ratio}")


if __name__ == "__main__":
    main()
