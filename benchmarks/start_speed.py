"""The time from the command to the beginning of the 36M model's first step.

Beside other versions of Slicewise, and MaxText. Each starts once with an empty cache, and then with
that cache and another run folder. They take turns, since a shared machine's speed drifts.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from maxtext_worker import MODULE, OFFLINE, UNSHARE, command_line
from train_speed import JOBS, cpu_name, with_spread

ROOT = Path(__file__).resolve().parents[1]
Seconds = tuple[float, float]  # on the clock, and of the CPU


def seconds_until(done: Callable[[], bool], command: list[str], log: Path, **env: str) -> Seconds:
    started = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | env)
    while not done():
        if process.poll() is not None:
            sys.exit(f"{command} failed:\n{log.read_text()[-2000:]}")
        time.sleep(0.01)
    seconds, used = time.perf_counter() - started, psutil.Process(process.pid).cpu_times()
    process.kill()
    process.wait()
    return seconds, used.user + used.system


def slicewise(checkout: Path, folder: Path, logged: bool) -> Seconds:
    """A run makes its file of metrics just before its first step."""
    keys = [f"{part}.{k}={v}" for part, values in JOBS["36m"].items() for k, v in values.items()]
    run = Path(tempfile.mkdtemp(dir=folder), "run")
    command = [sys.executable, "-m", "slicewise", "train", "data.train=synthetic", *keys]
    metrics = run / "metrics.jsonl"
    return seconds_until(
        lambda: metrics.exists() and (not logged or metrics.stat().st_size > 0),
        [*command, f"run.dir={run}"],
        folder / "log",
        SLICEWISE_CACHE=str(folder),
        PYTHONPATH=str(checkout / "src"),
    )


def maxtext(python: str, folder: Path, logged: bool) -> Seconds:
    command = [*UNSHARE, python, "-u", "-m", MODULE, *command_line(JOBS["36m"], str(folder))]
    log = folder / "log"
    return seconds_until(lambda: b"completed step: 0" in log.read_bytes(), command, log, **OFFLINE)


def checkout_of(version: str, folder: Path) -> Path:
    if Path(version, "src").is_dir():
        return Path(version).resolve()
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", version, "src"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(checkout := Path(tempfile.mkdtemp(dir=folder)), filter="data")
    return checkout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--beside",
        action="append",
        default=[],
        metavar="VERSION",
        help="a commit, or a checkout with its kernels built; may be repeated",
    )
    parser.add_argument(
        "--maxtext-python", help="all are then timed until a step is logged, as MaxText must be"
    )
    parser.add_argument("--rounds", type=int, default=5, help="of warm starts")
    options = parser.parse_args()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an install has its .pyc files

    print(cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {"this": ROOT} | {v: checkout_of(v, Path(scratch)) for v in options.beside}
        trainers = {name: partial(slicewise, checkout) for name, checkout in checkouts.items()}
        for checkout in checkouts.values():
            subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "src"], check=True)
        if options.maxtext_python:
            trainers["MaxText"] = partial(maxtext, options.maxtext_python)
        folders = {name: Path(tempfile.mkdtemp(dir=scratch)) for name in trainers}
        found = {cache: defaultdict(list) for cache in ("cold", "warm")}
        for cache in ["cold"] + ["warm"] * options.rounds:
            for name, start in trainers.items():
                found[cache][name].append(start(folders[name], bool(options.maxtext_python)))

    for cache, times in found.items():
        for name, own in times.items():
            clock, cpu = map(statistics.median, zip(*own, strict=True))
            ratios = [ours[0] / its[0] for ours, its in zip(times["this"], own, strict=True)]
            ratio = with_spread(ratios) if ratios[1:] else f"{ratios[0]:.2f}"
            share = "" if name == "this" else f"; this takes {ratio} of that"
            print(f"{cache}, {name}: {clock:.2f} s ({cpu:.2f} s of CPU){share}")


if __name__ == "__main__":
    main()
