"""How `prepare` grows with the corpus, and a resume with the step number.

python benchmarks/storage_scale.py [--megabytes 100,1000] [--steps 10,1000000] [--tokenizer bytes]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from slicewise.files.paths import files_in
from slicewise.runs.checkpoints import COMMIT_FILE, CheckpointInfo, checksums
from slicewise.runs.folder import RunFolder

TINY = ["model.layers=2", "model.width=32", "data.seq_len=16", "data.batch_size=8"]


def start(*arguments, cache):
    command = [sys.executable, "-m", "slicewise", *arguments]
    environment = os.environ | {"SLICEWISE_CACHE": str(cache)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)


def prepare(folder, megabytes, tokenizer):
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(1, 9))) for _ in range(20_000)]
    texts = (" ".join(chance.choices(words, k=chance.randint(50, 800))) for _ in range(1000))
    rows = [json.dumps({"text": text}) + "\n" for text in texts]
    corpus = folder / "corpus.jsonl"
    with corpus.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.writelines(chance.choices(rows, k=100))
    began = time.perf_counter()
    process = start("prepare", f"data.train={corpus}", f"data.tokenizer={tokenizer}", cache=folder)
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    seconds, cpu = time.perf_counter() - began, used.ru_utime + used.ru_stime
    print(f"prepare {megabytes:,} MB: {seconds:.1f} s, {cpu:.1f} CPU s, {used.ru_maxrss >> 10} MiB")


def age(run, step):
    """Make a run look as if it had taken so many steps: its checkpoint, metrics and events."""
    old, draft = run.latest_step, run.saved.draft(step)
    run.saved[old].rename(draft)
    (draft / COMMIT_FILE).unlink()
    (draft / "data/metadata").write_text(json.dumps({"version": 1, "examples": 8 * step}))
    run.saved.commit(step, checksums(files_in(draft)), CheckpointInfo(good=step))
    row = json.loads(run.metrics.read_text().splitlines()[0])
    with run.metrics.open("w") as file:
        for one in range(1, step + 1):
            file.write(json.dumps(row | {"step": one, "tokens": 128 * one}) + "\n")
    for one in range(0, step, 100):
        run.record("save", step=one, seconds=0)


def resume(run, keys, step, cache):
    age(run, step)
    size, began = run.metrics.stat().st_size, time.perf_counter()
    process = start("train", *keys, "run.steps=1e9", cache=cache)
    while run.metrics.stat().st_size <= size:
        assert process.poll() is None
        time.sleep(0.01)
    seconds, cpu = time.perf_counter() - began, sum(psutil.Process(process.pid).cpu_times()[:2])
    process.kill()
    process.wait()
    print(f"resume after step {step:,}: the next step in {seconds:.1f} s, {cpu:.1f} CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", default="100,1000")
    parser.add_argument("--steps", default="10,1000000")
    parser.add_argument("--tokenizer", default="bytes")
    options = parser.parse_args()
    for megabytes in map(int, options.megabytes.split(",")):
        with tempfile.TemporaryDirectory() as folder:
            prepare(Path(folder), megabytes, options.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "run"))
        keys = [*TINY, "data.train=stdlib", f"run.dir={run.path}", "checkpoint.every=0"]
        assert start("train", *keys, "run.steps=1", cache=folder).wait() == 0
        for step in map(int, options.steps.split(",")):
            resume(run, keys, step, folder)


if __name__ == "__main__":
    main()
