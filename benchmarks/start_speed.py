"""The time from the command to the first logged step of the 36M model, beside MaxText's.

Each starts once with an empty compilation cache, and then with that cache and another run folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from maxtext_worker import MODULE, OFFLINE, UNSHARE, command_line
from train_speed import JOBS, cpu_name, with_spread


def seconds_until(done: Callable[[], bool], command: list[str], log: Path, **env: str) -> float:
    started = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | env)
    while not done():
        if process.poll() is not None:
            sys.exit(f"{command} failed:\n{log.read_text()[-2000:]}")
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    process.kill()
    process.wait()
    return seconds


def slicewise(folder: Path, name: str) -> float:
    keys = [f"{part}.{k}={v}" for part, values in JOBS["36m"].items() for k, v in values.items()]
    command = [sys.executable, "-m", "slicewise", "train", "data.train=synthetic", *keys]
    metrics = folder / name / "metrics.jsonl"
    return seconds_until(
        lambda: metrics.exists() and metrics.stat().st_size > 0,
        [*command, f"run.dir={folder / name}"],
        folder / "log",
        SLICEWISE_CACHE=str(folder),
    )


def maxtext(python: str, folder: Path) -> float:
    command = [*UNSHARE, python, "-u", "-m", MODULE, *command_line(JOBS["36m"], str(folder))]
    log = folder / "log"
    return seconds_until(lambda: b"completed step: 0" in log.read_bytes(), command, log, **OFFLINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maxtext-python", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print(cpu_name())
    ratios = {"cold": [], "warm": []}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            for cache, found in ratios.items():
                ours = slicewise(Path(folder), cache)
                theirs = maxtext(options.maxtext_python, Path(folder))
                print(f"{cache}: Slicewise {ours:.1f} s, MaxText {theirs:.1f} s", flush=True)
                found.append(ours / theirs)
    for cache, found in ratios.items():
        print(f"With a {cache} cache, {with_spread(found)} of MaxText's time")


if __name__ == "__main__":
    main()
