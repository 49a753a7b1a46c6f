"""Training speed and peak memory of Slicewise, beside transformers under torch.compile.

Each trainer is a process of its own, and they take turns step by step. A shared machine's speed
drifts by tens of percent within a minute, so only neighbouring steps can be compared.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

JOB = {
    "model": {"layers": 6, "width": 512, "heads": 8, "mlp_width": 1408, "vocab_size": 16_384},
    "data": {"batch_size": 4, "seq_len": 512},
}
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}


class Trainer:
    """A worker says what it is in a line of JSON. Then it takes a step for each line it reads."""

    def __init__(self, python: str, script: str, *arguments: str, huge_pages: bool = False):
        self.process = subprocess.Popen(
            [python, "-u", Path(__file__).with_name(script), json.dumps(JOB), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (HUGE_PAGES if huge_pages else {}),
            text=True,
        )
        self.facts = self._reply()
        self.name = self.facts["name"] + ", huge pages" * huge_pages

    def step(self) -> float:
        time.sleep(0.2)  # until the threads of the trainer before have stopped spinning
        print(file=self.process.stdin, flush=True)
        return self._reply()["seconds"]

    def finish(self) -> float:
        """The peak resident memory, in GiB."""
        self.process.stdin.close()
        _, _, usage = os.wait4(self.process.pid, 0)
        return usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)

    def _reply(self) -> dict:
        return json.loads(self.process.stdout.readline() or sys.exit("A trainer failed"))


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return f"{facts.get('model name', platform.processor())}{family}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    print(f"{cpu_name()}; Slicewise on Python {platform.python_version()}")
    trainers = [ours := Trainer(sys.executable, "slicewise_worker.py")]
    for dtype in ("float32", "bfloat16"):
        for huge_pages in (False, True):
            peer = Trainer(options.peer_python, "torch_worker.py", dtype, huge_pages=huge_pages)
            if "skipped" in peer.facts:
                print(f"{peer.name} is left out: {peer.facts['skipped']}")
                peer.finish()
            elif peer.facts["parameters"] != ours.facts["parameters"]:
                sys.exit(f"These are not the same model: {ours.facts} and {peer.facts}")
            else:
                trainers.append(peer)

    rounds = [{t: t.step() for t in trainers} for _ in range(2 + options.rounds)][2:]
    seconds = {t: statistics.median(turn[t] for turn in rounds) for t in trainers}
    memory = {t: t.finish() for t in trainers}
    tokens = JOB["data"]["batch_size"] * JOB["data"]["seq_len"]
    for t in trainers:
        print(f"{t.name:45}{tokens / seconds[t]:7,.0f} tokens/s{memory[t]:6.2f} GiB")
    best = min(trainers[1:], key=seconds.__getitem__)
    low, middle, high = statistics.quantiles(turn[best] / turn[ours] for turn in rounds)
    print(f"Slicewise against {best.name}:")
    print(f"  {middle:.2f} times the speed (quartiles {low:.2f} and {high:.2f})")
    print(f"  {memory[ours] / memory[best]:.2f} times the peak memory")


if __name__ == "__main__":
    main()
