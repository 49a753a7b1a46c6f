"""`slicewise launch`."""

import sys
from typing import Annotated

import typer

from slicewise.cli.shared import Json, Settings, command, read_config
from slicewise.spec.errors import InputError


def launch(
    hosts: Annotated[int, typer.Option(help="The number of processes, one slice each.")],
    settings: Settings = None,
    devices: Annotated[int, typer.Option(help="The devices to simulate in each.")] = 1,
    as_json: Json = False,
) -> None:
    """Train as several hosts on this machine: real processes, joined over loopback.

    \b
    Example:
      slicewise launch --hosts 2 --devices 2 run.dir=runs/two run.steps=50
    """
    with command(as_json):
        from slicewise.launch.supervisor import supervise
        from slicewise.spec.mesh import mesh_shape

        if min(hosts, devices) < 1:
            raise InputError(f"--hosts {hosts} and --devices {devices} should each be 1 or more")
        config = read_config(settings)
        mesh_shape(config, hosts * devices, config.mesh.slices or hosts)
        train = [sys.executable, "-m", "slicewise", "train", "--devices", str(devices)]
        raise typer.Exit(supervise([*train, *["--json"] * as_json, "--", *(settings or [])], hosts))
