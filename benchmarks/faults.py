"""Kill and freeze a run's hosts at random moments, and compare its end with an unbroken run's.

The seed fixes each fault's kind, host, phase and delay. It exits 1 unless every fault was dealt,
no checkpoint was lost, and the losses and weights are bitwise equal.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

SETTINGS = [
    *("model.layers=2", "model.width=32", "data.seq_len=16", "data.batch_size=8"),
    *("data.train=synthetic", "compute.dtype=float32", "checkpoint.keep=1", "checkpoint.every=20"),
]
PHASES = ("save", "restore", "steps", "start-up")
WAIT_SECONDS = 600  # for any one thing


class Fault(NamedTuple):
    phase: str
    signal: signal.Signals
    host: int
    delay: float  # as a share of the phase


def rows(path: Path, last: int | None = None) -> list[dict]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines[-(last or 0) :]]


@contextmanager
def launched(folder: Path, hosts: int, faults: int) -> Iterator[psutil.Popen]:
    command = [sys.executable, "-m", "slicewise", "launch", "--json", f"--hosts={hosts}"]
    keys = [f"--restarts={faults}", f"run.dir={folder}", f"run.steps={30 * faults + 100}"]
    with folder.with_suffix(".log").open("w") as log:
        job = psutil.Popen([*command, *keys, *SETTINGS], stdout=subprocess.PIPE, stderr=log)
    with job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in (*job.children(), job):
                    process.kill()
            if job.wait():
                print(folder.with_suffix(".log").read_text()[-3000:], file=sys.stderr)


def wait_for(condition: Callable[[], object], job: psutil.Popen) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit("The run ended or hung before its next fault")
        time.sleep(0.02)


def plan(faults: int, hosts: int, seed: int) -> list[Fault]:
    """As many freezes as kills, and each phase as often. The first two always give the run a
    checkpoint, and strike while it is read."""
    rng = random.Random(seed)
    phases = [PHASES[index % len(PHASES)] for index in range(faults)]
    phases[2:] = rng.sample(phases[2:], len(phases[2:]))
    numbers = rng.sample(([signal.SIGKILL, signal.SIGSTOP] * faults)[:faults], faults)
    return [
        Fault(phase, number, rng.randrange(hosts), rng.random())
        for phase, number in zip(phases, numbers, strict=True)
    ]


def strike(job: psutil.Popen, folder: Path, count: int, fault: Fault) -> str:
    """Deal one fault to the hosts that start next, and wait until all of them have gone."""
    phase, number, victim, delay = fault
    wait_for(lambda: len(job.children()) == count, job)
    hosts = sorted(job.children(), key=lambda host: host.pid)

    def has_recorded(event: str, times: int) -> bool:
        events = rows(folder / "events.jsonl", last=200)
        starts = [at for at, row in enumerate(events) if row.get("pid") in [h.pid for h in hosts]]
        return bool(starts) and [row["event"] for row in events[starts[0] :]].count(event) >= times

    if phase != "start-up":
        # A second save begins once the first is whole, and ends by removing it.
        sign = {"restore": ("start", 1), "steps": ("save", 1), "save": ("save", 2)}[phase]
        wait_for(lambda: has_recorded(*sign), job)
    time.sleep(delay * {"start-up": 4, "restore": 0.2, "save": 0.1, "steps": 0.15}[phase])
    hosts[victim].send_signal(number)
    struck = time.monotonic()
    wait_for(lambda: not any(host.is_running() for host in hosts), job)
    seconds = time.monotonic() - struck
    return f"{number.name} to host {victim} in {phase}: all were gone after {seconds:.1f} s"


def differences(whole: Path, broken: Path) -> Iterator[str]:
    import numpy as np

    import slicewise

    for key in ("step", "loss", "grad_norm", "eval_loss"):
        ours, theirs = ([r.get(key) for r in rows(f / "metrics.jsonl")] for f in (whole, broken))
        if ours != theirs:
            yield f"{key} differs"
    ours, theirs = (slicewise.load(folder)._weights for folder in (whole, broken))
    for path in ours:
        if np.asarray(ours[path]).tobytes() != np.asarray(theirs[path]).tobytes():
            yield f"{path} differs"
    starts = [row["step"] for row in rows(broken / "events.jsonl") if row["event"] == "start"]
    if starts != sorted(starts) or not any(starts):
        yield f"a checkpoint was lost: the starts were at steps {starts}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="An empty folder to keep the two runs in.")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    faults = plan(options.faults, options.hosts, options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = (Path(options.dir or scratch, name) for name in ("whole", "broken"))
        for folder, planned in ((whole, []), (broken, faults)):
            with launched(folder, options.hosts, options.faults) as job:
                for index, fault in enumerate(planned, 1):
                    print(index, strike(job, folder, options.hosts, fault), flush=True)
                result = job.communicate(timeout=WAIT_SECONDS)[0] or sys.exit("The run failed")
        print(result.decode(), end="")
        if found := list(differences(whole, broken)):
            sys.exit("\n".join(found))
    print(f"After {options.faults} faults, the losses and the weights are bitwise equal")


if __name__ == "__main__":
    main()
