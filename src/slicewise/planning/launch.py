"""What a launch file starts: a planned layout's hosts, and the settings that they all get."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from slicewise.intake.request import resolve_run
from slicewise.planning.clusters import Cluster
from slicewise.spec.config_file import ConfigSource, Overrides, flatten, given_keys
from slicewise.spec.errors import InputError

RESTARTS = 100
SAVE_SECONDS = 300  # between SIGTERM and SIGKILL


@dataclass(frozen=True)
class Launch:
    config: str | None  # a file, or a recipe's name
    overrides: tuple[str, ...]  # the user's, the layout's and run.dir
    cluster: Cluster
    hours: float  # at the slow end of the plan's range

    @property
    def keys(self) -> dict[str, Any]:
        return given_keys(self.config, self.overrides)

    @property
    def name(self) -> str:
        """After the run's folder, in the letters that any scheduler takes."""
        folder = os.path.basename(str(self.keys["run.dir"]).rstrip("/"))
        return re.sub("[^a-z0-9]+", "-", folder.lower())[:20].strip("-") or "run"

    @property
    def host_chips(self) -> int:
        cluster = self.cluster
        if cluster.chip.torus_axes:
            return min(cluster.chips, cluster.chip.host_chips)
        if cluster.chips > cluster.chip.host_chips and not cluster.is_cpu:
            raise InputError(
                f"a launch file takes a slice of GPUs for one host, and {cluster.name} is several; "
                f"use --on {cluster.chip.short_name}-{cluster.chip.host_chips} with --slices, or "
                "write its config with --yaml and start `slicewise train` on each host"
            )
        return cluster.chips

    @property
    def slice_hosts(self) -> int:
        return self.cluster.chips // self.host_chips

    @property
    def hosts(self) -> int:
        return self.slice_hosts * self.cluster.slices

    @property
    def arguments(self) -> list[str]:
        """Those of `check` and of `train` that follow the config."""
        simulated = [f"--devices={self.cluster.chips}"] if self.cluster.is_cpu else []
        return [*self.overrides, *simulated]

    def adding(self, *overrides: str) -> "Launch":
        return replace(self, overrides=(*self.overrides, *overrides))


def launch_of(
    source: ConfigSource, overrides: Overrides, cluster: Cluster, layout: Mapping[str, Any]
) -> Launch:
    config = None if source is None or isinstance(source, Mapping) else os.fspath(source)
    if config and os.path.isfile(path := os.path.expanduser(config)):
        config = os.path.abspath(path)
    words = [*as_words(source if isinstance(source, Mapping) else ()), *as_words(overrides)]
    launch = Launch(config, (*words, *layout["overrides"]), cluster, layout["hours_range"][1])
    # The default folder follows from paths and versions, which may differ at a restart.
    folder = launch.keys.get("run.dir") or resolve_run(config, launch.overrides).keys["run.dir"]
    pin = f"run.dir={folder}"
    return launch if pin in launch.overrides else launch.adding(pin)


def as_words(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, default=os.fspath)}"
        for key, value in flatten(overrides).items()
    ]
