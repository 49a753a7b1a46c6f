"""Train language models with JAX. What this module exports is public; all else is internal."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from slicewise.spec.errors import InputError, RunError

if TYPE_CHECKING:
    from slicewise.inference.trained import Model
    from slicewise.spec.config_file import ConfigSource, Overrides

__all__ = ["InputError", "RunError", "load", "train"]


def train(
    config: ConfigSource = None,
    overrides: Overrides = (),
    *,
    devices: int | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train, or resume `run.dir`, and return what `slicewise train --json` prints.

    `config` is a YAML file or a mapping. `overrides` is a list of `section.key=value`, or a
    mapping. `devices` simulates so many on the CPU. After Ctrl-C or SIGTERM the run saves, and
    then raises KeyboardInterrupt.
    """
    from slicewise.report.terminal import Terminal
    from slicewise.spec.config_file import load_config
    from slicewise.training import run

    return run.train(load_config(config, overrides), devices, Terminal(quiet=quiet))


def load(model: str | os.PathLike[str], dtype: str = "float32") -> Model:
    """The newest checkpoint of a run folder, with `logits` and `generate`."""
    from slicewise.inference.trained import load_model

    return load_model(model, dtype)
