"""From a config to a trainer, checking all that can be checked on the way."""

import os
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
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
from slicewise.data.sources import absolute, renamed
from slicewise.data.tokenizer import Tokenizer
from slicewise.families.resolve import outgrown
from slicewise.families.source import Source
from slicewise.health.timeline import Timeline
from slicewise.parallel.devices import start_devices
from slicewise.parallel.hosts import require_agreement, together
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
from slicewise.training.executables import start_compiling
from slicewise.training.program import Program
from slicewise.training.trainer import Trainer

_PACKAGES = ("slicewise", "jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "tokenizers")


@contextmanager
def set_up(
    config: Config, base: Source | None, devices: int | None, terminal: Terminal, began: float
) -> Iterator[Trainer]:
    """Cheap checks come first. A run with steps in it is changed only once all have passed."""
    phases = {"began": began, "imports": time.time()}
    found = start_devices(devices, join=True)
    phases["devices"] = time.time()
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
        program, changes = Program.on(config, found), []
        if leads:
            folder.check_usable()
            changes = resume.check_config(folder, saved, program.slices)
        needed, remedy = program.memory.bytes_on_device, "use more devices, or a smaller model"
        program.check_fits(needed, "the weights and the optimizer need", remedy)
        base, origin, saved = _starting_point(base, folder, saved)
    require_agreement({"the fingerprint of model.load": origin["fingerprint"]})

    with together():
        compiling = start_compiling(program) if folder.latest_step < config.steps else None
        phases["checks"] = time.time()
        corpora = open_corpora(config.data, tokenizer, config.model.vocab_size, terminal.progress)
        train_set, eval_set = make_datasets(corpora, config.data, config.run.seed, tokenizer)
        eval_set = replace(eval_set, names=[*map(absolute, eval_set.names)])  # as in config.yaml
    phases["data"] = time.time()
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
        checkpoints = _open_checkpoints(folder, config, terminal)
        timeline = Timeline(folder, checkpoints.latest, config.faults.hang_seconds)
        data = (tokenizer, train_set, eval_set)
        trainer = Trainer(program, compiling, base, *data, folder, checkpoints, timeline, terminal)
        phases["folder"] = time.time()
        if trainer.result()["status"] == "interrupted":
            if leads and folder.has_steps:
                folder.describe(saved, info, tokenizer.files)
            terminal.facts(_facts(trainer, changes, corpora))
            hardware = f"{program.chips} x {program.device.device_kind}"
            timeline.start(phases, hardware=hardware, changes=changes)
        yield trainer


def _starting_point(
    base: Source | None, folder: RunFolder, saved: Config
) -> tuple[Source | None, dict[str, Any], Config]:
    """The base if it is still needed, with every tensor checked; what run.json keeps of it; and
    the config with the address that it is known by."""
    if saved.lora.rank and not base:
        raise InputError("lora.rank adapts a trained model; set model.load")
    before = folder.info()["base"] if folder.has_steps else None
    if base and before and before["fingerprint"] and outgrown(base, folder):
        first = folder.config()
        saved = saved.replace("model", load=first.model.load)
        return None, before, saved.replace("data", tokenizer=first.data.tokenizer)
    resume.check_base(folder, saved, base.fingerprint if base else None)
    if not base:
        return None, {"fingerprint": None, "origin": {}}, saved
    origin = {"fingerprint": base.fingerprint, "origin": base.origin}
    return base, origin, saved.replace("model", load=base.address)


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


def _with_absolute_paths(config: Config) -> Config:
    """The config as the run folder keeps it, valid from any working folder."""
    data = config.data
    paths = {"train": data.train, "eval": data.eval, "cache": data.cache}
    if data.tokenizer != "bytes" and os.path.exists(os.path.expanduser(data.tokenizer)):
        paths["tokenizer"] = data.tokenizer
    if data.chat_template and os.path.isfile(os.path.expanduser(data.chat_template)):
        paths["chat_template"] = data.chat_template
    return config.replace(
        "data", **{key: renamed(path, absolute) for key, path in paths.items() if path}
    )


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
        "compute": program.compute.model_dump(),
        "python": platform.python_version(),
    }


def _facts(trainer: Trainer, changes: list[str], corpora: list[Corpus]) -> dict[str, str]:
    """What was derived, for the user."""
    program, config, step = trainer.program, trainer.config, trainer.checkpoints.latest
    facts = {"Run": trainer.folder.name + (f", resumed after step {step:,}" if step else "")}
    if changes:
        facts["Changed"] = "\n".join(changes)
    facts |= report.model_facts(config)
    if base := trainer.base:
        facts["From"] = "; ".join([facts["From"], *base.remarks])
    where = counted(program.mesh.size, f"{program.device.device_kind} device")
    if jax.process_count() > 1 or program.slices > 1:
        where += f" on {counted(jax.process_count(), 'host')} in {counted(program.slices, 'slice')}"
    facts["Devices"] = f"{where}, {program.describe_compute()}"
    facts |= report.mesh_facts(config, program.mesh.shape)
    return facts | report.data_facts(config, corpora, trainer.train_set, trainer.eval_set)
