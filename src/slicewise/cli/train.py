"""`slicewise train`."""

import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from slicewise.cli.from_maxtext import translated
from slicewise.cli.shared import (
    Coordinator,
    Devices,
    HostId,
    Hosts,
    Json,
    MaxText,
    Output,
    Repeated,
    Settings,
    Supervised,
    command,
    read_request,
    reserve_standard_output,
)
from slicewise.processes import Parent

if TYPE_CHECKING:
    from slicewise.parallel.joining import HostOptions


def train(
    settings: Settings = None,
    devices: Devices = None,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host_id: HostId = None,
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
        from slicewise.parallel.joining import HostOptions, find_job
        from slicewise.training import run
        from slicewise.training.report import show_next_steps

        host = HostOptions(coordinator, hosts, host_id)
        if find_job(os.environ, host) is not None:
            reserve_standard_output(devices)
        request = request or read_request(_from_maxtext(settings, devices, host, output))
        request = replace(request, layout=dict(key.split("=") for key in layout or ()))
        result = run.train(
            request, devices, output, began, make_page=_page, host=host, parent=parent
        )
        if not supervised:
            show_next_steps(result, request.config, output)
        output.result(result)


def _page(path: str) -> str:
    from slicewise.planning.calibration import run_page  # which the first step needn't wait for

    return run_page(path)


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
