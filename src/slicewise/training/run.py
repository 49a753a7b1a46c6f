"""A run from its config to its result: check everything, set up, train, and sum up."""

import os
import platform
from importlib.metadata import version
from typing import Any

import jax

from slicewise.data.corpus import Corpus, make_datasets, open_corpora, with_vocabulary
from slicewise.data.sources import absolute
from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.inference.trained import Model
from slicewise.model.blocks import Weights
from slicewise.parallel.devices import start_devices
from slicewise.report import training as report
from slicewise.report.terminal import Terminal, counted
from slicewise.runs import resume
from slicewise.runs.folder import RunFolder
from slicewise.runs.metrics import recent_rows
from slicewise.spec.config import Config
from slicewise.spec.errors import Interrupted
from slicewise.spec.mesh import describe_mesh
from slicewise.spec.parameters import parameter_count
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training.log import summarize
from slicewise.training.loop import Trainer
from slicewise.training.program import Program
from slicewise.training.signals import StopRequest

_PACKAGES = ("slicewise", "jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "tokenizers")
_LARGEST_SAMPLED = 10**9  # parameters; a larger run has chips waiting to be given back


def train(config: Config, devices: int | None, terminal: Terminal) -> dict[str, Any]:
    """Cheap checks come first, and nothing in the run folder changes until all have passed."""
    tokenizer = load_tokenizer(config.data.tokenizer)
    config = with_vocabulary(config, tokenizer)
    anywhere = _with_absolute_paths(config)
    folder = RunFolder(config.run.dir or resume.default_folder(anywhere))
    folder.check_usable()
    anywhere = anywhere.replace("run", dir=str(folder.path))
    changes = resume.check_config(folder, anywhere)

    program = Program.on(config, start_devices(devices))
    remedy = "use more devices, or a smaller model"
    program.check_fits(program.state_bytes, "the weights and the optimizer need", remedy)

    data = config.data
    corpora = open_corpora(
        [data.train, data.eval], data, tokenizer, config.model.vocab_size, terminal.progress
    )
    train_set, eval_set = make_datasets(corpora, data.seq_len, config.run.seed)
    info = _info(program, tokenizer, corpora)

    with folder.locked(), jax.set_mesh(program.mesh):
        resume.check_data(folder, anywhere, info["data_fingerprint"])
        if not folder.has_steps:
            folder.describe(anywhere, info, tokenizer.files)
        checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep)
        trainer = Trainer(program, train_set, eval_set, folder, checkpoints, terminal)
        step, stop, weights = checkpoints.latest, StopRequest(), None
        rows = recent_rows(folder.metrics, step)
        if step >= config.steps or (rows and trainer.reached_target(rows[-1])):
            terminal.say(
                f"{folder.name} is complete; to go on, raise run.steps or lower the target"
            )
        else:
            folder.describe(anywhere, info, tokenizer.files)
            terminal.facts(
                {"Run": folder.name + (f", resumed after step {step:,}" if step else "")}
                | ({"Changed": "\n".join(changes)} if changes else {})
                | report.model_facts(config)
                | _device_facts(program)
                | report.data_facts(config, corpora, train_set, eval_set)
            )
            folder.record("start", pid=os.getpid(), step=step, changes=changes)
            try:
                weights = trainer.run(stop).weights
            except Exception as error:
                folder.record("failure", error=str(error))
                raise
            step = checkpoints.latest
            rows = recent_rows(folder.metrics, step)

        result = summarize(program, step, rows) | {"dir": str(folder.path)}
        status = "finished" if step >= config.steps else "interrupted"
        result["status"] = "reached_target" if trainer.reached_target(result) else status
        if weights is not None:
            folder.record("stop", step=step, status=result["status"])
    if stop.signal:
        raise Interrupted(stop.signal, result)
    report.show_result(result, config, terminal)
    if weights is not None:
        _show_sample(weights, program, tokenizer, trainer)
    report.show_next_steps(folder.name, config, terminal)
    return result


def _with_absolute_paths(config: Config) -> Config:
    """The config as the run folder keeps it, valid from any working folder."""
    data = config.data
    paths = {"train": data.train, "eval": data.eval, "cache": data.cache}
    if data.tokenizer != "bytes" and os.path.exists(os.path.expanduser(data.tokenizer)):
        paths["tokenizer"] = data.tokenizer
    return config.replace("data", **{key: absolute(path) for key, path in paths.items() if path})


def _info(program: Program, tokenizer: Tokenizer, corpora: list[Corpus]) -> dict[str, Any]:
    """The contents of run.json."""
    return {
        "parameters": parameter_count(program.config.model),
        "flops_per_token": program.flops_per_token,
        "flops_convention": program.config.run.flops_convention,
        "tokenizer": "files" if tokenizer.files else "bytes",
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
            "hosts": jax.process_count(),
            "mesh": dict(program.mesh.shape),
        },
        "compute": program.compute.model_dump(),
        "packages": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
    }


def _device_facts(program: Program) -> dict[str, str]:
    compute, kind = program.compute, program.device.device_kind
    return {
        "Devices": f"{counted(program.mesh.size, f'{kind} device')}, {compute.dtype}, "
        f"{compute.attention} attention, remat {compute.remat}",
        "Mesh": describe_mesh(program.mesh.shape),
    }


def _show_sample(
    weights: Weights, program: Program, tokenizer: Tokenizer, trainer: Trainer
) -> None:
    """Continue the first few tokens of the evaluation data."""
    config = program.config
    if config.data.train == "synthetic" or parameter_count(config.model) > _LARGEST_SAMPLED:
        return
    start = trainer.eval_set.spans[0].window(0, 12)[0][:-1].tolist()
    prompt = tokenizer.decode([token for token in start if token < tokenizer.size])
    model = Model(weights, config, program.compute, tokenizer, program.mesh)
    trainer.terminal.say("\nSample", style="bold")
    length = 64 if tokenizer.files else 240
    trainer.terminal.say(prompt + model.generate(prompt, max_tokens=length)["text"])
