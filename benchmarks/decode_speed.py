"""Greedy decoding beside transformers, each in a process of its own, taking turns."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, in a land far away, there lived"
TOKENS = 64
PEERS = ("float32", "bfloat16")


def slicewise_decoder() -> Callable[[], int]:
    import slicewise

    model = slicewise.load(MODEL)
    return lambda: len(model.generate(PROMPT, max_tokens=TOKENS, temperature=0)["token_ids"])


def transformers_decoder(setting: str) -> Callable[[], int]:
    import torch
    import transformers

    dtype, _, compiled = setting.partition(" ")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    options = {"max_new_tokens": TOKENS, "do_sample": False}
    if compiled:
        model.forward = torch.compile(model.forward)
        options["cache_implementation"] = "static"
    return lambda: model.generate(**ids, **options).shape[1] - ids.input_ids.shape[1]


def work(setting: str) -> None:
    decode = slicewise_decoder() if setting == "slicewise" else transformers_decoder(setting)
    for _ in sys.stdin:
        started = time.perf_counter()
        print(decode() / (time.perf_counter() - started), flush=True)


def compare(peer_python: str, peers: list[str], turns: int) -> None:
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    workers, speeds = {}, {}
    for name in ("slicewise", *peers):
        python = sys.executable if name == "slicewise" else peer_python
        workers[name] = subprocess.Popen(
            [python, __file__, "--work", name], env=environment, **pipes
        )
    for _ in range(turns + 2):
        for name, worker in workers.items():
            worker.stdin.write("\n")
            speeds.setdefault(name, []).append(float(worker.stdout.readline()))
    ours = speeds["slicewise"][2:]  # the first turns compile
    for name, worker in workers.items():
        worker.communicate()
        own = speeds[name][2:]
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, own, strict=True)])
        print(
            f"{name}: {statistics.median(own):.1f} tokens/s; {ratio:.2f}x ({low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--compiled", action="store_true", help="also under torch.compile")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        work(given.work)
    else:
        compiled = [f"{dtype} compiled" for dtype in PEERS] * given.compiled
        compare(given.peer_python, [*PEERS, *compiled], given.turns)
