"""`slicewise train`."""

import os
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from slicewise.cli.from_maxtext import translated
from slicewise.cli.shared import (
    Devices,
    Json,
    MaxText,
    Output,
    Repeated,
    Settings,
    Supervised,
    command,
    read_request,
)
from slicewise.processes import Parent

if TYPE_CHECKING:
    from slicewise.parallel.devices import HostOptions


def train(
    settings: Settings = None,
    devices: Devices = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Host 0's address, in a job of many.")
    ] = None,
    hosts: Annotated[int | None, typer.Option(help="The number of hosts in the job.")] = None,
    host_id: Annotated[int | None, typer.Option(help="This host's number, from 0.")] = None,
    layout: Annotated[Repeated, typer.Option(hidden=True)] = None,  # keys for this start only
    supervised: Supervised = False,
    maxtext: MaxText = False,
    as_json: Json = False,
) -> None:
    """Train a model, or resume the run in run.dir.

    With no arguments, trains a small model on Python's own sources in about a minute. On TPU VMs
    and under Slurm or mpirun, the other hosts are found with no option.

    \b
    Example:
      slicewise train data.train=corpus.jsonl run.dir=runs/first run.steps=2000
    """
    began = time.time()
    parent = Parent(supervised)
    with command(as_json, parent) as output:
        request = None if maxtext else read_request(settings)
        from slicewise.parallel.devices import HostOptions, find_job
        from slicewise.planning.calibration import run_page
        from slicewise.training import run
        from slicewise.training.report import show_next_steps

        host = HostOptions(coordinator, hosts, host_id)
        if find_job(os.environ, host) is not None:
            _reserve_standard_output(devices is not None or os.getenv("JAX_PLATFORMS") == "cpu")
        request = request or read_request(_from_maxtext(settings, devices, host, output))
        request = replace(request, layout=dict(key.split("=") for key in layout or ()))
        result = run.train(
            request, devices, output, began, make_page=run_page, host=host, parent=parent
        )
        if not supervised:
            show_next_steps(result, request.config, output)
        output.result(result)


def _from_maxtext(
    words: list[str] | None, simulated: int | None, host: "HostOptions", output: Output
) -> list[str]:
    """Its batch is per device, so the job's devices are found first."""
    import jax

    from slicewise.parallel.devices import start_devices

    devices = start_devices(simulated, join=True, options=host)
    if jax.process_index():
        output.mute()
    return translated(words, output, devices=len(devices))[0]


def _reserve_standard_output(on_cpu: bool) -> None:
    """Collective libraries write there too: Gloo a greeting for every group, and NCCL its log."""
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    os.dup2(os.open(os.devnull, os.O_WRONLY) if on_cpu else 2, 1)
