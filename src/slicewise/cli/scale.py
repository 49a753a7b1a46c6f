"""`slicewise scale`."""

from typing import Annotated

import typer

from slicewise.cli.shared import Json, Settings, command, split_settings


def scale(
    hosts: Annotated[str, typer.Option(metavar="N,N...", help="The host counts, such as 1,2,4.")],
    settings: Settings = None,
    strong: Annotated[
        bool, typer.Option("--strong", help="Keep the batch, and don't grow it with the hosts.")
    ] = False,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Write a job for each count, and run none here.")
    ] = False,
    devices: Annotated[int, typer.Option(min=1, help="The devices to simulate in a host.")] = 1,
    as_json: Json = False,
) -> None:
    """Train on several numbers of hosts, and see how it scales.

    A run takes 20 steps, unless it is given a length or eval.target_loss. data.batch_size is the
    batch of the fewest hosts.

    \b
    Example:
      slicewise scale --hosts 1,2 data.batch_size=8
    """
    with command(as_json) as output:
        from slicewise.studies.scale import host_counts, scale

        source, overrides = split_settings(settings)
        counts = host_counts(hosts)
        output.result(scale(source, overrides, counts, strong, devices, slurm, output))
