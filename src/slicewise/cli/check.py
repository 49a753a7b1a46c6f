"""`slicewise check`."""

import os
import sys
from contextlib import redirect_stdout
from functools import partial

import typer

from slicewise.cli.shared import (
    Coordinator,
    Devices,
    HostId,
    Hosts,
    Json,
    SaveRates,
    Settings,
    Supervised,
    command,
    read_request,
    reserve_standard_output,
)
from slicewise.processes import Parent


def check(
    settings: Settings = None,
    devices: Devices = None,
    save: SaveRates = None,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host_id: HostId = None,
    supervised: Supervised = False,
    as_json: Json = False,
) -> None:
    """Test a config's model, cut small, and the machine.

    It takes about a minute, reads no data or weights, and exits 1 if a check fails. Start it as
    you would train: on TPU VMs and under Slurm or mpirun, the other hosts are found with no option.

    \b
    Example:
      slicewise check llama3-8b run.dir=runs/first
    """
    parent = Parent(supervised)
    with command(as_json, parent) as output:
        from slicewise.checks import run
        from slicewise.parallel.joining import HostOptions, find_job

        host = HostOptions(coordinator, hosts, host_id)
        if find_job(os.environ, host) is not None:
            reserve_standard_output(devices)
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a plugin may print
            result = run.check(partial(read_request, settings), devices, save, output, host, parent)
        output.result(result)
        raise typer.Exit(0 if result["passed"] else 1)
