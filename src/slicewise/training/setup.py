"""From a config to a trainer, checking all that can be checked on the way."""

import platform
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import jax

from slicewise.data.corpus import (
    Corpus,
    make_datasets,
    open_corpora,
    with_vocabulary,
)
from slicewise.data.datasets import EvalSet, TrainSet
from slicewise.data.sources import absolute
from slicewise.data.tokenizer import FILES as TOKENIZER_FILES
from slicewise.data.tokenizer import Tokenizer
from slicewise.families.intent import check_intent
from slicewise.families.request import Request
from slicewise.families.source import Source, Trained
from slicewise.health.timeline import Timeline
from slicewise.parallel.devices import HostOptions, start_devices
from slicewise.parallel.hosts import require_agreement, together
from slicewise.processes import Parent
from slicewise.report import training as report
from slicewise.report.terminal import Terminal, counted
from slicewise.runs import resume
from slicewise.runs.folder import RunFolder
from slicewise.runs.tracker import import_wandb
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import usable_cores
from slicewise.spec.parameters import parameter_count
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training.base import check_named_base, describe_base, keep_base
from slicewise.training.executables import Executables, start_compiling
from slicewise.training.program import Program
from slicewise.training.trainer import Trainer

_PACKAGES = ("slicewise", "jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "tokenizers")


@contextmanager
def set_up(
    request: Request,
    devices: int | None,
    terminal: Terminal,
    began: float,
    host: HostOptions | None,
    parent: Parent,
) -> Iterator[Trainer]:
    """Cheap checks come first. A run with steps in it is changed only once all have passed."""
    phases = {"began": began, "imports": time.time()}
    found = start_devices(devices, join=True, options=host)
    phases["devices"] = time.time()
    leads = jax.process_index() == 0
    if not leads:
        terminal.mute()

    def compile_for(program: Program) -> Future[Executables] | None:
        return start_compiling(program) if folder.latest_step < program.config.steps else None

    with together():
        tokenizer, folder = request.tokenizer(), RunFolder(request.folder.name, leads)
        vocab_size = with_vocabulary(request.config, tokenizer).model.vocab_size
        request = request.with_keys({"model.vocab_size": vocab_size})
        if request.config.run.wandb and leads:
            import_wandb()
    packages = {package: version(package) for package in _PACKAGES}
    require_agreement(resume.settings(request.config) | packages | {"run.dir": str(folder.path)})

    with together():
        request = request.laid_out(lambda config: Program.on(config, found))
        program, changes = Program.on(request.running, found), []
        if leads:
            folder.check_usable()
            changes = resume.check_config(folder, request.config, program.slices)
        needed, remedy = program.memory.bytes_on_device, "use more devices, or a smaller model"
        program.check_fits(needed, "the weights and the optimizer need", remedy)
        if not request.resumes:
            check_intent(request.config, request.keys, request.base, tokenizer)
    origin = describe_base(request)

    with together():
        resume.check_base(folder, request.config, origin)
        # The compiler works while the data is tokenized, unless chats are to decide the length.
        sized = "data.seq_len" in request.keys or request.config.data.field == "text"
        compiling = compile_for(program) if sized else None
        phases["checks"] = time.time()
        request, corpora, train_set, eval_set = _open_data(request, tokenizer, terminal)
        sized &= request.config.data.seq_len == program.config.data.seq_len
        if request.running != program.config:  # or it keeps the shapes that it has traced
            program = Program.on(request.running, found)
        compiling = compiling if sized else compile_for(program)
    phases["data"] = time.time()
    info = _info(program, tokenizer, corpora) | {"base": origin, "packages": packages}
    fingerprints = info["data_fingerprint"]
    require_agreement({f"the fingerprint of data.{k}": v for k, v in fingerprints.items()})

    with ExitStack() as stack:
        with together():
            if leads:
                stack.enter_context(folder.locked())
                if folder.has_steps != request.resumes:
                    raise InputError(f"another process has just used {folder.name}; try again")
                resume.check_data(folder, request.saved_config(), fingerprints)
                if not request.resumes:
                    _describe(folder, request, info, tokenizer)
        checkpoints = _open_checkpoints(folder, program.config, terminal)
        timeline = Timeline(folder, checkpoints.latest, program.config.faults.hang_seconds, parent)
        inputs = (_base_to_read(request), tokenizer, train_set, eval_set)
        trainer = Trainer(program, compiling, *inputs, folder, checkpoints, timeline, terminal)
        phases["folder"] = time.time()
        goes_on = trainer.result()["status"] == "interrupted"
        with together():
            if leads and not goes_on:
                resume.check_ended(folder, request.config, program.compute.dtype, timeline.step)
                check_named_base(request)
                resume.settle(folder, request.config)
            elif leads and request.resumes:
                _describe(folder, request, info, tokenizer)
        if goes_on:
            terminal.facts(_facts(trainer, request, changes, corpora))
            hardware = f"{program.chips} x {program.device.device_kind}"
            timeline.start(phases, hardware=hardware, changes=changes)
        yield trainer


def _open_data(
    request: Request, tokenizer: Tokenizer, terminal: Terminal
) -> tuple[Request, list[Corpus], TrainSet, EvalSet]:
    """The request gains the defaults that depend on the data."""
    config = (request := request.pinned()).config
    corpora = open_corpora(config.data, tokenizer, config.model.vocab_size, terminal.progress)
    config = (request := request.holding(corpora)).config
    train_set, eval_set = make_datasets(corpora, config.data, config.run.seed, tokenizer)
    eval_set = replace(eval_set, names=[*map(absolute, eval_set.names)])  # as in config.yaml
    return request.watching(eval_set), corpora, train_set, eval_set


def _describe(
    folder: RunFolder, request: Request, info: dict[str, Any], tokenizer: Tokenizer
) -> None:
    own = {
        "id": folder.info()["id"] if request.resumes else uuid.uuid4().hex[:12],
        "given": resume.given(folder, request.typed),
        "resumed": resume.resumed(folder) if request.resumes else None,
    }
    files = {name: tokenizer.files.get(name) for name in TOKENIZER_FILES}
    folder.describe(request.saved_config(), info | own, files)
    if request.config.lora.rank and not request.base_is_own:
        keep_base(request.base, folder)


def _base_to_read(request: Request) -> Source | None:
    """A full fine-tune's checkpoint takes its base's place, and a LoRA run reads its own copy."""
    if not request.config.lora.rank:
        return None if request.base_is_own else request.base
    return Trained(request.folder.base) if request.folder.base.exists else request.base


def _open_checkpoints(folder: RunFolder, config: Config, terminal: Terminal) -> Checkpoints:
    with together():
        if not folder.exists:
            raise InputError(
                f"{folder.path} is not host 0's; put run.dir on a shared disk or in a bucket"
            )
    checkpoints = Checkpoints(folder, config.checkpoint)
    for step, damage in checkpoints.damaged.items():
        terminal.say(
            f"The checkpoint of step {step} is damaged ({damage}). It is set aside as "
            f"checkpoints/{step}.damaged, and the run goes back to step {checkpoints.latest}",
            "yellow",
        )
    return checkpoints


def _info(program: Program, tokenizer: Tokenizer, corpora: list[Corpus]) -> dict[str, Any]:
    return {
        "parameters": parameter_count(program.config.model),
        "flops_per_token": program.flops_per_token,
        "flops_convention": program.config.run.flops_convention,
        "data_fingerprint": {
            "tokenizer": tokenizer.fingerprint,
            "train": corpora[0].fingerprint,
            "eval": corpora[1].fingerprint if corpora[1:] else None,
        },
        "hardware": {
            "platform": program.device.platform,
            "device_kind": program.device.device_kind,
            "accelerator": program.accelerator.name if program.accelerator else None,
            "devices": program.mesh.size,
            "chips": program.chips,
            "hosts": jax.process_count(),
            "cores": len(usable_cores()),
            "slices": program.slices,
            "mesh": dict(program.mesh.shape),
        },
        "compute": program.compute.model_dump(exclude={"executable"}),
        "python": platform.python_version(),
    }


def _facts(
    trainer: Trainer, request: Request, changes: list[str], corpora: list[Corpus]
) -> dict[str, str]:
    """What was derived, for the user."""
    program, config, step = trainer.program, trainer.config, trainer.checkpoints.latest
    facts = {"Run": trainer.folder.name + (f", resumed after step {step:,}" if step else "")}
    if changes:
        facts["Changed"] = "\n".join(changes)
    if trainer.folder.leads:
        kept = resume.kept(trainer.folder, request.typed, request.resumes)
        unfit = {key for key, value in request.layout.items() if value is None}
        for label, keys in (("Kept", kept.keys() - unfit), ("Does not fit", kept.keys() & unfit)):
            if keys:
                facts[label] = " ".join(f"{key}={kept[key]}" for key in sorted(keys))
    facts |= report.model_facts(config)
    if base := trainer.base:
        facts["From"] = "; ".join([facts["From"], *base.remarks])
    where = counted(program.mesh.size, f"{program.device.device_kind} device")
    if jax.process_count() > 1 or program.slices > 1:
        where += f" on {counted(jax.process_count(), 'host')} in {counted(program.slices, 'slice')}"
    facts["Devices"] = f"{where}, {program.describe_compute()}"
    facts |= report.mesh_facts(config, program.mesh.shape)
    return facts | report.data_facts(config, corpora, trainer.train_set, trainer.eval_set)
