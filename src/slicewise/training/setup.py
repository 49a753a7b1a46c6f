"""From a config to a trainer, checking all that can be checked on the way."""

import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import jax

from slicewise.data.corpus import (
    Corpus,
    make_datasets,
    open_corpora,
    tokenizer_for,
    with_vocabulary,
)
from slicewise.data.sources import absolute
from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.families.source import Source, Trained, open_source
from slicewise.parallel.devices import start_devices
from slicewise.parallel.hosts import require_agreement, together
from slicewise.report import training as report
from slicewise.report.terminal import Terminal, counted
from slicewise.runs import resume
from slicewise.runs.folder import RunFolder
from slicewise.runs.tracker import import_wandb
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import cpu_cores
from slicewise.spec.parameters import parameter_count
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training.executables import start_compiling
from slicewise.training.loop import Trainer
from slicewise.training.program import Program
from slicewise.training.startup import Phases
from slicewise.training.timeline import Timeline

_PACKAGES = ("slicewise", "jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "tokenizers")


@dataclass(frozen=True)
class Setup:
    trainer: Trainer
    tokenizer: Tokenizer
    saved_config: Config
    info: dict[str, Any]  # for run.json
    changes: list[str]  # since the run's last start
    facts: dict[str, str]  # what was derived, for the user
    phases: Phases


@contextmanager
def set_up(
    config: Config, devices: int | None, terminal: Terminal, phases: Phases
) -> Iterator[Setup]:
    """Cheap checks come first, and a run with steps in it is not changed here."""
    phases.end("imports")
    found = start_devices(devices, join=True)
    phases.end("devices")
    leads = jax.process_index() == 0
    if not leads:
        terminal.mute()

    with together():
        tokenizer = tokenizer_for(config.data)
        config = with_vocabulary(config, tokenizer)
        if config.run.wandb and leads:
            import_wandb()
    saved = _with_absolute_paths(config)
    folder = RunFolder(config.run.dir or resume.default_folder(saved), leads)
    saved = saved.replace("run", dir=str(folder.path))
    packages = {package: version(package) for package in _PACKAGES}
    require_agreement(resume.settings(config) | packages | {"run.dir": saved.run.dir})

    with together():
        if leads:
            folder.check_usable()
        changes = resume.check_config(folder, saved) if leads else []
        program = Program.on(config, found)
        if leads:
            resume.check_slices(folder, config, program.slices)
        remedy = "use more devices, or a smaller model"
        program.check_fits(
            program.memory.bytes_on_device, "the weights and the optimizer need", remedy
        )

    with together():
        base, origin = _open_base(config, folder)
        if base:
            saved = saved.replace("model", load=base.address)
            if leads:
                resume.check_base(folder, config, origin["fingerprint"])
        elif origin["fingerprint"]:
            before = folder.config()
            saved = saved.replace("model", load=before.model.load)
            saved = saved.replace("data", tokenizer=before.data.tokenizer)
    require_agreement({"the fingerprint of model.load": origin["fingerprint"]})

    with together():
        compiling = start_compiling(program) if folder.latest_step < config.steps else None
        phases.end("checks")
        data, vocab_size = config.data, config.model.vocab_size
        corpora = open_corpora(data, tokenizer, vocab_size, terminal.progress)
        train_set, eval_set = make_datasets(corpora, data.seq_len, config.run.seed)
    phases.end("data")
    info = _info(program, tokenizer, corpora) | {"base": origin, "packages": packages}
    # A run that starts from this one can tell by the id if it is replaced.
    info["id"] = folder.info()["id"] if folder.has_steps else uuid.uuid4().hex[:12]
    fingerprints = info["data_fingerprint"]
    require_agreement({f"the fingerprint of data.{k}": v for k, v in fingerprints.items()})

    with ExitStack() as stack:
        with together():
            if leads:
                stack.enter_context(folder.locked())
                resume.check_data(folder, saved, fingerprints)
                if not folder.has_steps:
                    folder.describe(saved, info, tokenizer.files)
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
        facts = report.model_facts(config) | _device_facts(program)
        for remark in _remarks(base, config, tokenizer) if base else ():
            facts["From"] += f"; {remark}"
        facts |= report.data_facts(config, corpora, train_set, eval_set)
        timeline = Timeline(folder, config.faults.hang_seconds)
        trainer = Trainer(
            program, compiling, base, train_set, eval_set, folder, checkpoints, timeline, terminal
        )
        phases.end("folder")
        yield Setup(trainer, tokenizer, saved, info, changes, facts, phases)


def _open_base(config: Config, folder: RunFolder) -> tuple[Source | None, dict[str, Any]]:
    """What the run starts from, with every tensor checked, and what run.json keeps of it."""
    if config.lora.rank and not config.model.load:
        raise InputError("lora.rank adapts a trained model; set model.load")
    before = folder.info()["base"] if folder.has_steps else None
    if before and bool(before["fingerprint"]) != bool(config.model.load):
        resume.check_base(folder, config, "another")
    if not config.model.load:
        return None, {"fingerprint": None, "origin": {}}
    try:
        base = open_source(config.model.load)
        own = {"fingerprint": base.fingerprint, "origin": base.origin}
    except InputError:
        if config.lora.rank or not (before and folder.latest_step):
            raise
        return None, before
    moved_on = isinstance(base, Trained) and folder.latest_step and not config.lora.rank
    return (None, before) if before and moved_on else (base, own)


def _remarks(base: Source, config: Config, tokenizer: Tokenizer) -> Iterator[str]:
    yield from base.remarks
    # A config written for another model can bring its tokenizer along unnoticed.
    own, given = base.tokenizer, config.data.tokenizer
    with suppress(InputError):  # its own may be damaged, and replaced for that reason
        if own and own != given and load_tokenizer(own).size != tokenizer.size:
            yield f"data.tokenizer={given} is not this model's own"


def _with_absolute_paths(config: Config) -> Config:
    """The config as the run folder keeps it, valid from any working folder."""
    data = config.data
    paths = {"train": data.train, "eval": data.eval, "cache": data.cache}
    if data.tokenizer != "bytes" and os.path.exists(os.path.expanduser(data.tokenizer)):
        paths["tokenizer"] = data.tokenizer
    if data.chat_template and os.path.isfile(os.path.expanduser(data.chat_template)):
        paths["chat_template"] = data.chat_template
    return config.replace("data", **{key: absolute(path) for key, path in paths.items() if path})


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
            "cores": cpu_cores(),
            "slices": program.slices,
            "mesh": dict(program.mesh.shape),
        },
        "compute": program.compute.model_dump(),
        "python": platform.python_version(),
    }


def _device_facts(program: Program) -> dict[str, str]:
    where = counted(program.mesh.size, f"{program.device.device_kind} device")
    if jax.process_count() > 1 or program.slices > 1:
        where += f" on {counted(jax.process_count(), 'host')} in {counted(program.slices, 'slice')}"
    devices = {"Devices": f"{where}, {program.describe_compute()}"}
    return devices | report.mesh_facts(program.config, program.mesh.shape)
