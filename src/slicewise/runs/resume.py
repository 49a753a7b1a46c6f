"""Whether a config may continue the run in a folder."""

import hashlib
import re
from pathlib import PurePath
from typing import Any

from slicewise.runs.folder import RunFolder
from slicewise.spec.config import Config
from slicewise.spec.config_file import flatten
from slicewise.spec.errors import InputError

# With these changed, the checkpoint or its position in the data would mean something else.
_FIXED = re.compile(
    r"model\.(?!preset).*|lora\..*|data\.(seq_len|.*batch_size|ramp_steps)|run\.seed|optim\.name"
)
# Paths may change, as when a run moves to another machine. What they hold is compared instead.
_LOCATIONS = (
    "run.dir",
    "data.train",
    "data.eval",
    "data.tokenizer",
    "data.cache",
    "data.field",
    "data.prompt_field",
    "data.chat_template",
    "model.load",
)


def settings(config: Config) -> dict[str, Any]:
    """The keys that mean the same on any machine."""
    return {k: v for k, v in flatten(config.model_dump()).items() if k not in _LOCATIONS}


def check_config(folder: RunFolder, config: Config, slices: int) -> list[str]:
    """Refuse another model or data order. Returns the changes that are allowed."""
    if not folder.has_steps:
        return []
    old, new = settings(folder.config()), settings(config)
    changed = {key: f"{key}={new[key]} (was {old[key]})" for key in new if new[key] != old[key]}
    refused = [text for key, text in changed.items() if _FIXED.fullmatch(key)]
    if new["optim.name"] == "sgd" and bool(old["optim.momentum"]) != bool(new["optim.momentum"]):
        refused.append(changed["optim.momentum"])
    if bool(old["diloco.sync_every"]) != bool(new["diloco.sync_every"]):
        refused.append(changed["diloco.sync_every"])
    elif config.diloco.sync_every and (was := folder.info()["hardware"]["slices"]) != slices:
        refused.append(f"DiLoCo on {slices} slice(s) (was {was})")  # each has a state of its own
    _refuse(folder, refused)
    return list(changed.values())


def check_data(folder: RunFolder, config: Config, fingerprints: dict[str, Any]) -> None:
    if not folder.has_steps:
        return
    saved, before = folder.info()["data_fingerprint"], folder.config().data
    for key, fingerprint in fingerprints.items():
        if saved[key] != fingerprint:
            for cause in (key, "field", "prompt_field", "chat_template"):
                old, new = getattr(before, cause), getattr(config.data, cause)
                _refuse(folder, [f"data.{cause}={new} (was {old})"] * (old != new))
            _refuse(folder, [f"the contents of data.{key}={getattr(before, key)} have changed"])


def check_base(folder: RunFolder, config: Config, fingerprint: str | None) -> None:
    if folder.has_steps and folder.info()["base"]["fingerprint"] != fingerprint:
        old, new = folder.config().model.load, config.model.load
        why = f"has other weights than {old} had" if old and new else f"(was {old})"
        _refuse(folder, [f"model.load={new} {why}"])


def default_folder(config: Config) -> str:
    """Named after the experiment, so the same command resumes and another one starts afresh."""
    # Without the defaults, a key that a later release adds leaves the name as it is.
    sections = {"model", "data", "optim", "lora", "diloco"}
    keys = flatten(config.model_dump(include=sections, exclude_defaults=True))
    for key in ("optim.warmup_steps", "optim.accumulate", "data.cache"):
        keys.pop(key, None)
    digest = hashlib.sha256(repr((sorted(keys.items()), config.run.seed)).encode()).hexdigest()
    source = config.data.train
    words = re.findall(r"[\w-]+", PurePath(source).name) if isinstance(source, str) else []
    return f"runs/{words[0] if words else 'run'}-{digest[:6]}"


def _refuse(folder: RunFolder, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{folder.name} holds a run with another model or data: {', '.join(differences)}. "
            "Undo the difference to resume it, choose another run.dir, or delete that one"
        )
