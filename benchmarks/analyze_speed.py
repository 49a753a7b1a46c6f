"""`slicewise analyze` beside mlperf-logging's parser: on real results, and on a 1 GB log."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = """
import pathlib, sys
from mlperf_logging.compliance_checker.mlp_parser import parse_file
for file in pathlib.Path(sys.argv[1]).rglob("result_*.txt"):
    parse_file(file, ruleset="4.1.0")
"""


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def write_long_log(source: Path, target: Path) -> None:
    """A real log, with a gigabyte of progress lines and of events that no score needs."""
    event = {"time_ms": 1, "key": "tracked_stats", "value": {"loss": 2.7}, "metadata": {"step": 1}}
    noise = "completed step: 3001, seconds: 10.7, TFLOP/s/device: 405.1, loss: 2.750\n" * 9
    block = (noise + f":::MLLOG {json.dumps(event)}\n") * 1000
    with target.open("w") as file:
        file.writelines(block for _ in range(10**9 // len(block) + 1))
        file.write(source.read_text())


def compare(label: str, folder: Path, repeats: int) -> None:
    commands = (("-m", "slicewise", "analyze", folder), ("-c", PEER, folder))
    rounds = [[measure(*command) for command in commands] for _ in range(repeats)]
    (ours, memory), (theirs, their_memory) = (
        [statistics.median(column) for column in zip(*side, strict=True)]
        for side in zip(*rounds, strict=True)
    )
    print(
        f"{label}: {ours:.2f} s and {memory:.0f} MB; the peer's parsing alone, {theirs:.2f} s and "
        f"{their_memory:.0f} MB. Time {ours / theirs:.2f}x, memory {memory / their_memory:.2f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="such as training_results_v4.1/Google")
    results = parser.parse_args().results
    compare(results.name, results, repeats=5)
    with tempfile.TemporaryDirectory() as scratch:
        write_long_log(next(results.rglob("result_*.txt")), Path(scratch, "result_0.txt"))
        compare("A 1 GB log", Path(scratch), repeats=1)
