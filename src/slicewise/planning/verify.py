"""A layout, passed to the real compiler."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from slicewise.processes import command_line
from slicewise.spec.errors import InputError, RunError


def compile_layout(config: str, cluster: str, slices: int) -> dict[str, Any]:
    """In a process of its own: the compiler's settings must be in place before JAX is imported."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "plan.yaml")).write_text(config, "utf-8")
        command = command_line("compile", str(file), "--on", cluster)
        done = subprocess.run(
            [*command, "--slices", str(slices), "--json"], capture_output=True, text=True
        )
    if done.returncode:
        failure = InputError if done.returncode == 2 else RunError
        raise failure(f"--verify: {done.stderr.rpartition('Error: ')[2].strip()[-2000:]}")
    result = json.loads(done.stdout)
    dcn = [one for one in result["collectives"] or () if one["network"] == "dcn"]
    sent = sum(one["bytes"] * one["times_per_step"] for one in dcn)
    known = result["collectives"] is not None
    return {
        "fits": result["fits"],
        "hbm_gib": result["hbm_gib"],
        "dcn_bytes": sent if known else None,
    }
