"""Sharing this machine's devices out, among trials that run side by side."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from slicewise.runs.trials import Trial
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import usable_cores
from slicewise.spec.mesh import divisors, mesh_shape
from slicewise.spec.parameters import parameter_count
from slicewise.studies.trials import blamed_on

_STATE_BYTES = 16  # for a parameter: its weight, its gradient and Adam's two moments
# In a process of its own, since the one that opens an accelerator keeps it.
_PROBE = (
    "import jax, json; d = jax.local_devices(); m = d[0].memory_stats() or {}; "
    "print(json.dumps([d[0].platform, len(d), d[0].device_kind, m.get('bytes_limit')]))"
)


class Machine(NamedTuple):
    platform: str
    devices: int
    kind: str = "cpu"
    memory: int | None = None  # of one device


class Share(NamedTuple):
    """What one trial at a time runs on."""

    devices: int
    environment: dict[str, str]
    cores: list[int]  # all of them if empty


def find_machine(simulated: int | None, parallel: int | None) -> Machine:
    if not simulated and os.getenv("JAX_PLATFORMS") != "cpu":
        probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
        if probe.returncode:
            raise InputError(f"JAX finds no device: {probe.stderr.strip().splitlines()[-1:]}")
        machine = Machine(*json.loads(probe.stdout.splitlines()[-1]))
        if machine.platform != "cpu":
            return machine
    return Machine("cpu", simulated or parallel or 1)


def share_out(machine: Machine, trials: list[Trial], parallel: int | None) -> list[Share]:
    """By default, into as many shares as the trials can use and will fit in."""
    total = machine.devices
    counts = divisors(total)[::-1]
    if machine.platform == "tpu":  # where a process has one chip, or all
        counts = [total, 1]
    if parallel and parallel not in counts:
        raise InputError(
            f"--parallel {parallel} does not divide the {total} devices; "
            f"use one of {', '.join(map(str, reversed(counts)))}"
        )
    state = _STATE_BYTES * max(parameter_count(trial.config.model) for trial in trials)
    for count in counts[:-1] if not parallel else ():
        if count <= len(trials) and (
            not machine.memory or state * count / total < machine.memory / 2
        ):
            with suppress(InputError):
                return _shares(machine, trials, count)
    return _shares(machine, trials, parallel or 1)


def _shares(machine: Machine, trials: list[Trial], count: int) -> list[Share]:
    size, cores = machine.devices // count, usable_cores()
    for trial in trials:
        with blamed_on(trial.label):
            mesh_shape(trial.config, size, trial.config.mesh.slices or 1)
    if count == 1:
        return [Share(size, {}, [])]
    each = len(cores) // count if machine.platform == "cpu" else 0
    return [
        Share(size, _visible(machine, n * size, size), cores[n * each : (n + 1) * each])
        for n in range(count)
    ]


def _visible(machine: Machine, first: int, size: int) -> dict[str, str]:
    if machine.platform == "cpu":
        return {}
    variable = "TPU_VISIBLE_CHIPS" if machine.platform == "tpu" else "CUDA_VISIBLE_DEVICES"
    ours = os.getenv(variable) or ",".join(map(str, range(machine.devices)))
    visible = {variable: ",".join(ours.split(",")[first : first + size])}
    if machine.platform == "tpu":
        visible |= dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1")
        visible["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "true"
    return visible
