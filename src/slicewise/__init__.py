"""Train language models with JAX. What this module exports is public; all else is internal."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slicewise.spec.errors import InputError, RunError

if TYPE_CHECKING:
    from slicewise.inference.trained import Model
    from slicewise.spec.config_file import ConfigSource, Overrides

__all__ = ["InputError", "RunError", "analyze", "load", "plan", "train"]


def train(
    config: ConfigSource = None,
    overrides: Overrides = (),
    *,
    devices: int | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train, or resume `run.dir`, and return what `slicewise train --json` prints.

    `config` is a YAML file or a mapping. `overrides` is a list of `section.key=value`, or a
    mapping. `devices` simulates N devices on the CPU. After Ctrl-C, SIGTERM or SIGHUP the run
    saves, and then raises KeyboardInterrupt.
    """
    began = time.time()
    from slicewise.intake.request import resolve_run
    from slicewise.planning.calibration import run_page
    from slicewise.report.terminal import Terminal
    from slicewise.training import run

    request = resolve_run(config, overrides)
    return run.train(request, devices, Terminal(quiet=quiet), began, make_page=run_page)


def plan(
    config: ConfigSource = None,
    overrides: Overrides = (),
    *,
    on: str | Sequence[str] = (),
    slices: int | Sequence[int] = (),
    precision: str | Sequence[str] = (),
    deadline: float | None = None,
    budget: float | None = None,
    law: str | os.PathLike[str] | None = None,
    target_loss: float | None = None,
    serve_tokens: float | str | None = None,
    unique_tokens: float | str | None = None,
    critical_batch: float | str | os.PathLike[str] | None = None,
    mtbf: float | None = None,
    prices: Mapping[str, float] | None = None,
    hardware: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    top: int = 3,
    verify: bool = False,
    yaml: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    slurm: str | os.PathLike[str] | None = None,
    jobset: str | os.PathLike[str] | None = None,
    image: str | None = None,
    volume: str | None = None,
    service_account: str | None = None,
    secret: str | None = None,
    node_selector: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Rank layouts and clusters, and return what `slicewise plan --json` prints.

    The keywords are the command's options, with `prices` by accelerator. `yaml`, `html`, `slurm`
    and `jobset` are files to write. A layout's `overrides` can be added to those given to `train`.
    """
    from slicewise.planning import command
    from slicewise.planning.jobset import PodOptions
    from slicewise.planning.plan import PlanOptions
    from slicewise.planning.sizing_question import LawOptions

    options = PlanOptions(
        on=on,
        slices=slices,
        precision=precision,
        deadline=deadline,
        budget=budget,
        critical_batch=critical_batch,
        mtbf=mtbf,
        prices=prices,
        hardware=hardware,
        calibrate=calibrate,
        top=top,
        verify=verify,
    )
    pods = PodOptions(image, volume, service_account, secret, node_selector or {})
    asked = LawOptions(law, target_loss, serve_tokens, unique_tokens)
    files = command.PlanFiles(yaml, html, slurm, jobset, pods)
    return command.plan(config, overrides, options, asked, files).result


def load(
    model: str | os.PathLike[str], dtype: str = "float32", *, devices: int | None = None
) -> Model:
    """A run folder, a Hugging Face folder or a hub id, with `logits`, `generate` and `score`.

    `dtype` is that of the arithmetic, or `int8` to hold the weights in 8 bits.
    """
    from slicewise.inference.trained import load_model

    return load_model(model, dtype, devices)


def analyze(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    base: str | Sequence[str] = (),
    prices: Mapping[str, float] | None = None,
    peaks: Mapping[str, float] | None = None,
    precision: str | Mapping[str, str] | None = None,
    target_loss: float | None = None,
    html: str | os.PathLike[str] | None = None,
    csv: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Compare run folders, MLPerf results and CSV files, as `slicewise analyze --json` does.

    `prices` (dollars a chip-hour) and `peaks` (bf16 TFLOP/s) are by accelerator, and so may
    `precision` be. `html` and `csv` are files to write.
    """
    from slicewise.analysis.report import analyze
    from slicewise.planning.calibration import add_predictions

    options = (base, prices, peaks, precision, target_loss, html, csv)
    return analyze(paths, *options, add_predictions=add_predictions).result
