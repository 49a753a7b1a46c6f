"""Running all checks on every host of a job, and reporting each as it ends."""

import math
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import jax

from slicewise.checks import model
from slicewise.checks.cut import Shape, cut_program, laid_out
from slicewise.checks.machine import Machine, check_saving
from slicewise.checks.rates import hardware_table
from slicewise.checks.verdicts import attempt, explained, plugin_at_fault
from slicewise.data.corpus import with_vocabulary
from slicewise.data.tokenizer import Bytes, Tokenizer
from slicewise.intake.request import Request
from slicewise.parallel.devices import start_devices
from slicewise.parallel.hosts import lost_touch, require_agreement, together
from slicewise.parallel.joining import HostOptions
from slicewise.processes import Parent
from slicewise.report.outputs import RATES, Outputs
from slicewise.report.terminal import Terminal, plural
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import settings
from slicewise.spec.check import Check
from slicewise.spec.config import Config
from slicewise.spec.errors import HostLost
from slicewise.spec.mesh import describe_mesh
from slicewise.spec.objectives import class_of, plugins_in
from slicewise.spec.parameters import parameter_count
from slicewise.training.executables import start_compiling
from slicewise.training.kernel_checks import check_kernels
from slicewise.training.program import Program
from slicewise.training.watchdog import Watchdog

_HANG_SECONDS = 300  # a check takes seconds, and this is how long JAX waits for a host to join


def check(
    read_request: Callable[[], Request],
    devices: int | None,
    save: str | None,
    terminal: Terminal,
    host: HostOptions | None,
    parent: Parent,
) -> dict[str, Any]:
    """The same verdict on every host."""
    report = _Report(terminal, parent)
    try:
        request = read_request()
        limit = request.config.faults.hang_seconds
        with Watchdog(_HANG_SECONDS if limit is None else limit, parent) as watchdog:
            _run_all(request, devices, save, report, host, watchdog)
    except Exception as error:
        if jax.distributed.is_initialized() and lost_touch(error):
            raise HostLost(f"lost touch with another host: {error}") from error
        if not plugin_at_fault(error):
            raise
        report.add(Check("plugins", False, explained(error)))
    return report.end()


def _run_all(
    request: Request,
    simulated: int | None,
    save: str | None,
    report: "_Report",
    host: HostOptions | None,
    watchdog: Watchdog,
) -> None:
    terminal = report.terminal
    assert request.previous, "a request to check comes from resolve_run"
    folder = request.previous.folder
    watchdog.feed("it began to start its devices and join the other hosts")
    devices = start_devices(simulated, join=True, options=host)
    if not (leads := jax.process_index() == 0):
        terminal.mute()
    with watchdog.fed_by_work():
        watchdog.feed("it began to compare its config with the other hosts'")
        facts = {f"the {name}": one.digest for name, one in plugins_in(request.config).items()}
        facts |= {package: version(package) for package in ("slicewise", "jax", "jaxlib")}
        require_agreement(
            settings(request.config) | facts | {"run.dir": str(folder.path), "--save": bool(save)}
        )
        with together():
            outputs = Outputs([], save=(save if leads else None, RATES))
            laid_out(request, devices)  # which refuses an axis that the objective can't use
            request, untested = _without_columns(request)
            request, tokenizer = _with_tokenizer(request)
            config, shape, wanted = laid_out(request, devices)
            program = cut_program(config, shape, devices)
            terminal.facts(_facts(config, program) | untested)
    terminal.say()

    machine, compiling = Machine(program, watchdog), start_compiling(program)

    def check_mesh() -> list[Check]:
        return [_with_limits(one, shape, wanted) for one in model.check_mesh(program, tokenizer)]

    checks: dict[str, Callable[[], list[Check]]] = {
        "checkpoint": partial(_check_folder, folder, program),
        "kernels": partial(check_kernels, program),
        "blocks": partial(model.check_leaks, config, program),
        "decoding": partial(model.check_decoding, config, program),
        "mesh": check_mesh,
        "step": partial(model.check_step, program, tokenizer, compiling),
        "matmul": machine.check_matmul,
        "ici": partial(machine.check_network, "ici"),
        "dcn": partial(machine.check_network, "dcn"),
    }
    for name, work in checks.items():
        watchdog.feed(f"the {name} check began")
        with terminal.waiting(name):
            found = attempt(name, work)
        for one in found:
            report.add(one)
    if save and machine.flops:
        table, cluster = hardware_table(machine)
        with together():
            outputs.write(save=lambda: table)
        terminal.say(f"\nThe rates are in {save}, for plan --hardware, as --on {cluster}")


def _without_columns(request: Request) -> tuple[Request, dict[str, str]]:
    """Random tokens can't stand in for rows whose other columns an objective reads."""
    name, records = request.config.objective.name, class_of(request.config, "records")
    if not (records and records.keeps_columns):
        return request, {}
    note = f"the objective {name}, which needs real rows; lm takes its place"
    return request.with_keys({"objective.name": "lm"}), {"Not tested": note}


def _with_tokenizer(request: Request) -> tuple[Request, Tokenizer]:
    """Only an objective with batches of its own has a use for the real one."""
    if not class_of(request.config, "batches"):
        return request, Bytes()
    tokenizer = request.tokenizer()
    vocab_size = with_vocabulary(request.config, tokenizer).model.vocab_size
    return request.with_keys({"model.vocab_size": vocab_size}), tokenizer


def _check_folder(folder: RunFolder, program: Program) -> list[Check]:
    found = check_saving(folder, program.mesh)
    if jax.process_index() == 0:
        folder.check_usable()
    return found


def _with_limits(check: Check, shape: Shape, wanted: Shape | None) -> Check:
    if not wanted:
        return check
    needed, here = math.prod(wanted.values()), math.prod(shape.values())
    limit = (
        f". Not tested: the config's own {describe_mesh(wanted)}, which needs {needed:,} devices "
        f"where this job has {here:,}; --devices {needed} simulates them"
    )
    return check._replace(detail=check.detail + limit)


def _facts(config: Config, program: Program) -> dict[str, str]:
    small, data = program.config.model, program.config.data
    return {
        "Model": f"{config.model.name}, {parameter_count(config.model):,} parameters",
        "Tested as": f"{parameter_count(small):,} parameters: {plural(small.layers, 'layer')}, "
        f"width {small.width}, {plural(small.heads, 'head')} of {small.head_dim}, "
        f"on {data.batch_size:,} x {data.seq_len} tokens",
        "Devices": program.describe_devices(),
    }


class _Report:
    def __init__(self, terminal: Terminal, parent: Parent) -> None:
        self.terminal, self._parent = terminal, parent
        self._checks: list[dict[str, Any]] = []

    def add(self, check: Check) -> None:
        self._checks.append(check._asdict())
        self._parent.send(checks=self._checks)  # which it reports if a host fails later
        label = f"{'ok' if check.passed else 'FAIL':6}{check.name:28} "
        self.terminal.paragraph(check.detail, label, None if check.passed else "red")

    def end(self) -> dict[str, Any]:
        failed = [check["name"] for check in self._checks if not check["passed"]]
        count = plural(len(self._checks), "check")
        summary = f"{len(failed)} of {count} failed: {', '.join(failed)}"
        self.terminal.say(f"\n{summary if failed else f'All {count} passed'}", "bold")
        return {"passed": not failed, "checks": self._checks}
