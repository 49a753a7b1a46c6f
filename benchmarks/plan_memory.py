"""The planner's memory and DCN bytes, beside the TPU compiler's.

    python benchmarks/plan_memory.py [--compile]

It compares with the figures in compiled_jobs.csv. With --compile, which needs the tpu extra, it
first fills in those that are empty. The `fit` jobs set the buffers' counts in planning/memory.py.
The `check` jobs had no part in that, and ten of them are layouts that the planner chose.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slicewise.cli.shared import read_config
from slicewise.parallel.collectives import find_collectives
from slicewise.planning.clusters import Catalogue
from slicewise.planning.job import job_for
from slicewise.planning.memory import count_memory
from slicewise.planning.traffic import dcn_bytes

JOBS = Path(__file__).with_name("compiled_jobs.csv")


def compiled(row):
    """What `slicewise compile` would report, read from XLA's dump. That is complete before code is
    generated, which takes most of the time."""
    with tempfile.TemporaryDirectory() as folder:
        dump, where = Path(folder), ["--on", row["on"], "--slices", row["slices"]]
        command = [sys.executable, "-m", "slicewise", "compile", *row["keys"].split(), *where]
        flags = {"XLA_FLAGS": f"--xla_dump_to={dump} --xla_dump_hlo_as_text"}
        with subprocess.Popen(
            command, env=os.environ | flags, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and not any(
                dump.glob("*step*after_buffer_assignment.txt")
            ):
                time.sleep(0.3)
            process.kill()
        report = next(dump.glob("*step*memory-usage-report.txt")).read_text()
        program = next(dump.glob("*step*after_optimizations.txt")).read_text()
    collectives = find_collectives(spelt_out(program))
    return {
        "hbm_gib": round(int(re.search(r"Total bytes: (\d+)", report)[1]) / 2**30, 2),
        "dcn_bytes": sum(c.bytes * c.times_per_step for c in collectives if c.network == "dcn"),
    }


def spelt_out(program):
    """A dump writes a tuple's element as %name#3."""
    lines = []
    for line in program.splitlines():
        for name, index in re.findall(r"%([\w.-]+)#(\d+)", line):
            lines.append(f"  %{name}.at{index} = s32[] get-tuple-element(%{name}), index={index}")
        lines.append(re.sub(r"#(\d+)", r".at\1", line))
    return "\n".join(lines)


def main():
    rows = list(csv.DictReader(JOBS.read_text().splitlines()))
    for row in rows:
        if "--compile" in sys.argv and not row["hbm_gib"]:
            row |= compiled(row)
            with JOBS.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(row), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
        if row["hbm_gib"]:
            cluster = Catalogue().cluster(row["on"], int(row["slices"]))
            job, gib = job_for(cluster, read_config(row["keys"].split())), float(row["hbm_gib"])
            error = sum(count_memory(job).values()) / 2**30 / gib - 1
            sent = int(row["dcn_bytes"] or 0)
            dcn = f"DCN {dcn_bytes(job) / sent - 1:+.1%}" if sent else ""
            print(f"{row['set']:6}{cluster!s:16}{gib:6.2f} GiB {error:+6.1%}  {dcn}", flush=True)


if __name__ == "__main__":
    main()
