"""Job scripts for Slurm. What only the user knows, such as GPUs and time, they give to sbatch."""

import os
import shlex
from collections.abc import Sequence

from slicewise.runs.folder import RunFolder


def write_job(folder: RunFolder, name: str, options: Sequence[str], *lines: str) -> str:
    """Returns the command that submits it. The job runs where its settings' paths were typed."""
    usual = [f"job-name=slicewise-{name}", "ntasks-per-node=1", "signal=TERM@300"]
    header = [f"#SBATCH --{option}" for option in (*options, *usual)]
    script = ["#!/bin/bash", *header, f"cd {shlex.quote(os.getcwd())} || exit", *lines, ""]
    folder.replace(f"{name}.sbatch", "\n".join(script).encode())
    return shlex.join(["sbatch", os.path.join(os.path.expanduser(folder.name), f"{name}.sbatch")])


def srun(command: Sequence[str]) -> str:
    return shlex.join(["srun", "--kill-on-bad-exit=1", *command])
