"""From a config to a run that can take steps, checking all that can be checked on the way."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import jax

from slicewise.families.source import Source, Trained
from slicewise.intake.intent import check_intent
from slicewise.intake.request import Request
from slicewise.intake.with_data import evaluates_anew, watching, with_data, with_tokenizer
from slicewise.parallel.backend import expect_slow_dcn
from slicewise.parallel.devices import Device, start_devices
from slicewise.parallel.hosts import require_agreement, together
from slicewise.parallel.joining import HostOptions, find_job
from slicewise.parallel.platforms import hardware_of
from slicewise.processes import Parent
from slicewise.report.terminal import Terminal, amount
from slicewise.runs import plugins
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import settings
from slicewise.runs.tracker import import_wandb
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError
from slicewise.spec.objectives import class_of, plugins_in
from slicewise.spec.parameters import parameter_count
from slicewise.spec.phase_mesh import first_steps
from slicewise.storage.checkpoints import Checkpoints
from slicewise.storage.probe import prove_saving, remove_probes
from slicewise.training import data_report, report
from slicewise.training.base import (
    check_named_base,
    describe_base,
    describe_frozen_models,
)
from slicewise.training.context import Run
from slicewise.training.description import describe, run_info
from slicewise.training.executables import Executables, start_compiling
from slicewise.training.kernel_checks import with_sound_kernels
from slicewise.training.program import Program
from slicewise.training.state import bytes_on_device, checkpoint_items
from slicewise.training.tasks import open_tasks
from slicewise.training.timeline import Timeline
from slicewise.training.vocabulary import with_unlearnt_tokens
from slicewise.training.watchdog import Watchdog

_HANG_SECONDS = 900
_PACKAGES = ("slicewise", "jax", "jaxlib", "optax", "tensorstore", "numpy", "tokenizers")


@contextmanager
def set_up(
    request: Request,
    devices: int | None,
    terminal: Terminal,
    began: float,
    host: HostOptions | None,
    parent: Parent,
) -> Iterator[Run]:
    """The run holds its folder's lock, and is watched for hangs, until this is left."""
    if (limit := request.config.faults.hang_seconds) is None:
        # One host has no peer to wait for, and may be a slow laptop.
        in_job = find_job(os.environ, host) is not None or jax.distributed.is_initialized()
        limit = _HANG_SECONDS * in_job
    with Watchdog(limit, parent) as watchdog, ExitStack() as stack:
        phases = {"began": began, "imports": time.time()}
        watchdog.feed("it began to start its devices and join the other hosts")
        if request.config.diloco.streams:
            expect_slow_dcn()
        found = start_devices(devices, join=True, options=host)
        phases["devices"] = time.time()
        with watchdog.fed_by_work():
            run = _prepare(request, found, terminal, phases, parent, watchdog, stack)
        yield run


def _prepare(
    request: Request,
    found: list[Device],
    terminal: Terminal,
    phases: dict[str, float],
    parent: Parent,
    watchdog: Watchdog,
    stack: ExitStack,
) -> Run:
    """Cheap checks come first. A run with steps in it is changed only once all have passed."""
    watchdog.feed("it began to check its config and compare it with the other hosts'")
    leads = jax.process_index() == 0
    if not leads:
        terminal.mute()

    previous = request.previous
    assert previous, "a request to train comes from resolve_run"
    folder, origin = previous.folder, request.origin or previous  # a branch's is its parent
    folder.leads = leads

    def compile_for(program: Program) -> Future[Executables] | None:
        return start_compiling(program) if request.done < program.config.steps else None

    def program_for(config: Config, step: int = request.done + 1) -> Program:
        return Program.on(config, found, step)

    def check_layout(config: Config) -> None:
        for step in first_steps(config, request.done):
            program_for(config, step)

    with together():
        request, tokenizer = with_tokenizer(request)
        if request.config.run.wandb and leads:
            import_wandb()
    packages = {package: version(package) for package in _PACKAGES}
    code = {f"the {name}": one.digest for name, one in plugins_in(request.config).items()}
    place = {"run.dir": str(folder.path), "the step that it goes on from": request.done}
    has_native = {"whether it has the native kernels": hardware_of(found[0]).has_native}
    require_agreement(settings(request.config) | packages | code | place | has_native)

    with together():
        request = request.in_its_arithmetic(found[0].platform).laid_out(check_layout)
        program = program_for(request.running)
        if leads:
            folder.check_usable()
            origin.check_config(request.config, program.slices)
            edits = plugins.check_edits([(origin, request.config)])
        needed, remedy = bytes_on_device(program), "use more devices, or a smaller model"
        program.check_fits(needed, "the weights and the optimizer need", remedy)
        if not request.resumes:
            check_intent(request.config, request.keys, request.base, tokenizer)
    watchdog.feed("it began to open the models that it loads")
    base, frozen = describe_base(request, origin), describe_frozen_models(program)
    # With epochs, the data has the last word on that.
    if has_steps := request.done < request.config.steps or bool(request.config.run.epochs):
        watchdog.feed("it began to compare its kernels with their references")
        program = with_sound_kernels(program)

    with together():
        origin.check_models(request.config, base, frozen)
        # The compiler works from here on, unless chats are to decide the length.
        is_text = request.config.data.fields == {(None, "text")}
        is_text &= not class_of(request.config, "records")
        sized = "data.seq_len" in request.keys or is_text
        sized &= not (request.done and request.config.run.epochs)
        compiling = compile_for(program) if sized else None
    if has_steps:
        watchdog.feed("it began to write a trial checkpoint")
        prove_saving(folder, program.mesh, "train")
    with together():
        watchdog.feed("it began to read eval.tasks")
        tasks = open_tasks(request.config.eval, tokenizer, base["origin"]) if has_steps else None
    if tasks:
        require_agreement({"the fingerprint of eval.tasks": tasks.tasks.fingerprint})
    phases["checks"] = time.time()

    watchdog.feed("it began to open its data")
    with together():
        request, data = with_data(request, tokenizer, terminal.progress)
        request = with_unlearnt_tokens(watching(request, data), tokenizer, data, program)
        data = replace(data, config=request.config)
        phase, early = data.phase_of(request.done + 1), program
        if (late := program_for(request.running)).config != early.config:  # or it keeps its traces
            program = replace(late, failed_kernels=early.failed_kernels)
        program = _knowing(program, data.train_set(phase.start).supervised)
        if not (sized and _same_step(early, program)):
            compiling = compile_for(program)
    phases["data"] = time.time()
    info = run_info(program, data) | {"base": base, "frozen": frozen, "packages": packages}
    fingerprints = info["data_fingerprint"]
    facts = {f"the fingerprint of data.{key}": value for key, value in fingerprints.items()}
    require_agreement(facts | {"the data of its phases": data.mixtures.fingerprints()})

    watchdog.feed("it began to open its folder and verify its checkpoint")
    with together():
        changes = []
        if leads:
            stack.enter_context(folder.locked())
            remove_probes(folder, "train")
            previous.check_unchanged()
            changes = origin.check_config(request.config, program.slices) + edits
            if not evaluates_anew(request):
                origin.check_data(request.saved_config(), {"eval": fingerprints["eval"]})
            if not previous.has_steps:
                describe(request, info, data)
    phases["folder"] = time.time()
    like = checkpoint_items(program) if request.done < request.config.steps else None
    checkpoints = _open_checkpoints(folder, program.config, like, terminal)
    timeline = Timeline(folder, checkpoints.latest, watchdog, parent)
    steps = request.running, phase, {phase.start: program}
    inputs = _base_to_read(request, folder), tokenizer, data
    ahead = {phase.start: compiling} if compiling else {}
    run = Run(*steps, ahead, *inputs, folder, checkpoints, timeline, terminal, tasks)
    phases["restore" if checkpoints.latest and like else "folder"] = time.time()
    goes_on = run.result()["status"] == "interrupted"
    with together():
        new = data_report.new_in_phase(data, origin.config_at(request.done)) if request.done else []
        if leads and not goes_on:
            previous.check_ended(request.config, program.compute.dtype, timeline.step, edits + new)
            check_named_base(request, previous)
            previous.settle(request.config, timeline.step)
        elif leads and previous.has_steps:
            describe(request, info, data)
    if goes_on:
        changes += [f"{change}, in a new phase from step {request.done + 1:,}" for change in new]
        terminal.facts(_facts(run, request, changes))
        hardware = f"{program.chips} x {program.device.device_kind}"
        timeline.start(phases, hardware=hardware, changes=changes)
    return run


def _knowing(program: Program, supervised: bool) -> Program:
    """Whether its data has chats. A saved step stays as it was compiled."""
    known = replace(program, supervised=supervised)
    return program if known.compute == program.compute or program.compute.executable else known


def _same_step(early: Program, late: Program) -> bool:
    """Whether what was compiled before the data was open still serves."""

    def traced(program: Program) -> Any:
        return program.step_batch, program.models, program.table, program.config.optim.accumulate

    return bool(traced(early) == traced(late))


def _base_to_read(request: Request, folder: RunFolder) -> Source | None:
    """A full fine-tune's checkpoint takes its base's place, and a LoRA run reads its own copy."""
    if not request.config.lora.rank:
        return None if request.base_is_own else request.base
    return Trained(folder.base) if folder.base.exists else request.base


def _open_checkpoints(
    folder: RunFolder, config: Config, like: dict[str, Any] | None, terminal: Terminal
) -> Checkpoints:
    with together():
        if not folder.exists:
            raise InputError(
                f"{folder.path} is not host 0's; put run.dir on a shared disk or in a bucket"
            )
    checkpoints = Checkpoints(folder, config.checkpoint, like)
    for step, damage in checkpoints.damaged.items():
        terminal.say(
            f"The checkpoint of step {step} is damaged ({damage}). It is set aside as "
            f"checkpoints/{step}.damaged, and the run goes back to step {checkpoints.latest}",
            "yellow",
        )
    return checkpoints


def _facts(run: Run, request: Request, changes: list[str]) -> dict[str, str]:
    """What was derived, for the user."""
    program, config, step = run.program, run.config, run.checkpoints.latest
    facts = {"Run": run.folder.name + (f", resumed after step {step:,}" if step else "")}
    if request.parent:
        facts["Run"] = (
            f"{run.folder.name}, a branch from step {step:,} of {request.parent.folder.name}"
        )
    if changes:
        facts["Changed"] = "\n".join(changes)
    if earlier := request.origin or request.previous:
        kept = earlier.kept(request.config, request.typed)
        unfit = {key for key, value in request.layout.items() if value is None}
        for label, keys in (("Kept", kept.keys() - unfit), ("Does not fit", kept.keys() & unfit)):
            if keys:
                facts[label] = " ".join(f"{key}={kept[key]}" for key in sorted(keys))
    facts |= report.model_facts(config)
    if request.origin and step:
        facts |= report.rate_facts(request.origin.config_at(step), config, step)
    if base := run.base:
        facts["From"] = "; ".join([facts["From"], *base.remarks])
    facts |= {name.capitalize(): _frozen_fact(program, name) for name in program.all_frozen}
    facts["Devices"] = program.describe_devices()
    facts |= report.mesh_facts(program.config, program.mesh.shape)
    facts |= data_report.data_facts(run.data, run.phase.start)
    return facts if request.resumes else facts | data_report.replay_facts(request.base, run.data)


def _frozen_fact(program: Program, name: str) -> str:
    source = program.frozen_sources[name]
    if source:
        what = f"{source.name}, {amount(parameter_count(source.model))} parameters"
    else:
        what = "the base" if program.config.lora.rank else "a copy of the first weights"
    return what + (", frozen" if name in program.frozen_models else ", run once before the steps")
