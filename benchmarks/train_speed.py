"""Training speed and peak memory of Slicewise, beside MaxText and transformers under torch.compile.

Each trainer is a process of its own, and they take turns step by step. A shared machine's speed
drifts by tens of percent within a minute, so only neighbouring steps can be compared.
"""

import argparse
import json
import os
import platform
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

from maxtext_worker import OFFLINE, UNSHARE


def job(batch_size: int, seq_len: int, **model: object) -> dict:
    return {"model": model, "data": {"batch_size": batch_size, "seq_len": seq_len}}


JOBS = {
    "36m": job(4, 512, layers=6, width=512, heads=8, mlp_width=1408, vocab_size=16_384),
    "110m": job(1, 1024, layers=12, width=768, heads=12, mlp_width=2048, vocab_size=16_384),
}
PATIENCE = 600  # seconds for a reply, compiling included
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}


class Trainer:
    """A worker says what it is in a line of JSON. Then it takes a step for each line it reads,
    and profiles it if the line names a folder."""

    def __init__(self, python: list[str], script: str, job: dict, *arguments: str, **env: str):
        self.process = subprocess.Popen(
            [*python, "-u", Path(__file__).with_name(script), json.dumps(job), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | env,
            text=True,
        )
        self.facts = self._reply()
        self.name = self.facts["name"] + ", huge pages" * ("GLIBC_TUNABLES" in env)

    def step(self, pause: float = 0.2, profile: object = "") -> float:
        time.sleep(pause)  # until the threads of the trainer before have stopped spinning
        print(profile, file=self.process.stdin, flush=True)
        self.facts |= self._reply()
        return self.facts["seconds"]

    def steady_step(self) -> float:
        """The second of two. A virtual machine takes back the free memory of a waiting process."""
        self.step()
        return self.step(pause=0)

    def finish(self) -> float:
        """The peak memory in GiB: the GPU's, or else the process's."""
        self.process.stdin.close()
        _, _, usage = os.wait4(self.process.pid, 0)
        resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return (self.facts.get("device_bytes") or resident) / 2**30

    def runs(self, ours: "Trainer") -> bool:
        if "skipped" in self.facts:
            print(f"{self.name} is left out: {self.facts['skipped']}")
            self.finish()
        elif self.facts["parameters"] != ours.facts["parameters"]:
            sys.exit(f"These are not the same model: {ours.facts} and {self.facts}")
        return "skipped" not in self.facts

    def _reply(self) -> dict:
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            self.process.kill()
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"the trainer failed, with exit code {self.process.wait()}")
        return json.loads(line)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return f"{facts.get('model name', platform.processor())}{family}, {os.cpu_count()} cores"


def with_spread(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def start_trainers(options: argparse.Namespace) -> list[Trainer]:
    job, here = JOBS[options.job], [sys.executable]
    trainers = [ours := Trainer(here, "slicewise_worker.py", job, "none")]
    trainers += [Trainer(here, "slicewise_worker.py", job, mode) for mode in options.quantize]
    for dtype in ("float32", "bfloat16"):
        for env in ({}, HUGE_PAGES):
            peer = Trainer([options.peer_python], "torch_worker.py", job, dtype, **env)
            if not peer.runs(ours):
                break
            trainers.append(peer)
    if options.maxtext_python:
        python = [*UNSHARE, options.maxtext_python]
        shipped = Trainer(python, "maxtext_worker.py", job, **OFFLINE)
        ours_too = HUGE_PAGES | {"XLA_FLAGS": ours.facts["xla_flags"]} | OFFLINE
        tuned = Trainer(python, "maxtext_worker.py", job, "remat_policy=none", **ours_too)
        trainers += [peer for peer in (shipped, tuned) if peer.runs(ours)]
    return trainers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--maxtext-python", help="has MaxText, which is left out without this")
    parser.add_argument("--job", choices=JOBS, default="36m")
    parser.add_argument("--quantize", action="append", default=[], choices=["int8", "fp8"])
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()

    print(f"{cpu_name()}; Slicewise on Python {platform.python_version()}")
    trainers = start_trainers(options)
    ours = trainers[0]
    limit = Trainer([sys.executable], "matmul_worker.py", ours.facts["flops"], **HUGE_PAGES)
    turns = range(1 + options.rounds)
    rounds = [{t: t.steady_step() for t in (limit, *trainers)} for _ in turns][1:]
    memory = {t: t.finish() for t in (limit, *trainers)}
    data = JOBS[options.job]["data"]
    print(f"{'':50}Tokens/s   GiB  Slicewise's speed over it (quartiles)")
    for t in (*trainers, limit):
        speed = data["batch_size"] * data["seq_len"] / statistics.median(turn[t] for turn in rounds)
        ratio = with_spread([turn[t] / turn[ours] for turn in rounds]) * (t is not ours)
        print(f"{t.name:50}{speed:8,.0f}{f'{memory[t]:.2f}' * (t is not limit):>6}  {ratio}")


if __name__ == "__main__":
    main()
