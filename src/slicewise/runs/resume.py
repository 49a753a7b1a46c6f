"""What a run remembers, and whether a config may continue it."""

import hashlib
import re
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from slicewise.runs.folder import RunFolder
from slicewise.spec.config import Config
from slicewise.spec.config_file import flatten
from slicewise.spec.errors import InputError

# With these changed, the checkpoint or its position in the data would mean something else.
_FIXED = re.compile(
    r"model\.(?!preset).*|lora\..*|run\.seed|(optim|objective)\.name"
    r"|data\.(seq_len|.*batch_size|ramp_steps|overlong|version)"
)
# These may change on the way. A run that has ended would have ended otherwise with them.
_DECISIVE = re.compile(
    r"optim\.(?!accumulate).*|diloco\..*|compute\.quantize|faults\.spike.*|eval\.target_loss"
    r"|objective\..*"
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
    "compute.executable",
    "run.accept_code",
)


def settings(config: Config) -> dict[str, Any]:
    """The keys that mean the same on any machine."""
    return {k: v for k, v in flatten(config.model_dump()).items() if k not in _LOCATIONS}


def remembered(folder: RunFolder) -> dict[str, Any]:
    """The keys that a start in this folder need not give. Until the first step, only those that
    were given: the rest follow from them, and a start that failed is tried again with others."""
    if not folder.exists:
        return {}
    given = folder.info().get("given", ())
    if folder.has_steps:
        return folder.keys()
    if not (folder.path / "config.yaml").exists():
        return {}
    return {key: value for key, value in folder.keys().items() if key in given}


def given(folder: RunFolder, typed: Mapping[str, Any]) -> list[str]:
    """The keys that the user has set, in this start or an earlier one."""
    before = folder.info().get("given", ()) if folder.exists else ()
    return sorted(key for key in {*before, *typed} if typed.get(key, True) is not None)


def kept(folder: RunFolder, typed: Collection[str], resumes: bool) -> dict[str, Any]:
    """The settings that a start has from an earlier one, of those that it could have changed."""
    usual, own = settings(Config()), settings(folder.config())
    keys = [key for key in folder.info()["given"] if key not in typed]
    keys = [key for key in keys if not (resumes and _FIXED.fullmatch(key))]
    return {key: own[key] for key in keys if own.get(key) not in (None, usual.get(key))}


def resumed(folder: RunFolder) -> dict[str, Any]:
    """The newest checkpoint's own config, which stays that if this start saves no other."""
    step = folder.latest_step
    return {"step": step, "config": folder.trained_config(step).model_dump(mode="json")}


def settle(folder: RunFolder, config: Config) -> None:
    """A start with nothing to train leaves the run with the config that it ended with, and takes
    note only of which checkpoints are to stay when it goes on."""
    ended = folder.trained_config(folder.latest_step)
    ended = ended.model_copy(update={"checkpoint": config.checkpoint})
    if settings(ended) != settings(folder.trained_config()):
        info = {key: value for key, value in folder.info().items() if key != "version"}
        info["resumed"] = None
        folder.describe(ended.replace("run", dir=str(folder.path)), info, {})


def check_config(folder: RunFolder, config: Config, slices: int) -> list[str]:
    """Refuse another model or data order. Returns the changes that are allowed."""
    if not folder.has_steps:
        return []
    before = folder.trained_config()
    old, new, changed = settings(before), settings(config), _changes(before, config)
    refused = [text for key, text in changed.items() if _FIXED.fullmatch(key)]
    if new["optim.name"] == "sgd" and bool(old["optim.momentum"]) != bool(new["optim.momentum"]):
        refused.append(changed["optim.momentum"])
    if bool(old["diloco.sync_every"]) != bool(new["diloco.sync_every"]):
        refused.append(changed["diloco.sync_every"])
    elif config.diloco.sync_every and (was := folder.info()["hardware"]["slices"]) != slices:
        refused.append(f"DiLoCo on {slices} slice(s) (was {was})")  # each has a state of its own
    _refuse(folder, refused)
    last = config.optim.schedule_steps
    if last and last == before.optim.schedule_steps and before.steps <= last < config.steps:
        raise InputError(
            f"{folder.name} has optim.schedule_steps={last}, after which the rate is 0; to "
            f"train for {config.steps} steps, raise it too, or set it to null"
        )
    return list(changed.values())


def check_ended(folder: RunFolder, config: Config, dtype: str, step: int, edits: list[str]) -> None:
    """For a start with nothing to train, whose result must not pass for that of other settings."""
    before = folder.trained_config(step)
    changed = _changes(before, config)
    unused = [text for key, text in changed.items() if _DECISIVE.fullmatch(key)] + edits
    # The command that a run was extended from may be given again. The result names its own step.
    if config.steps != before.steps and not config.steps < before.steps <= step:
        unused.insert(0, f"{config.steps:,} steps (was {before.steps:,})")
    if "compute.dtype" in changed and dtype != folder.info()["compute"]["dtype"]:
        unused.append(changed["compute.dtype"])
    if unused:
        on = f"raise run.steps above {step}" if step >= config.steps else "lower eval.target_loss"
        raise InputError(
            f"{folder.name} has nothing left to train at step {step:,}, and was not trained with "
            f"{', '.join(unused)}. Choose another run.dir for these settings, or {on} to go on "
            "with them"
        )


def check_data(folder: RunFolder, config: Config, fingerprints: dict[str, Any]) -> None:
    if not folder.has_steps:
        return
    saved, before = folder.info()["data_fingerprint"], folder.trained_config().data
    for key, fingerprint in fingerprints.items():
        if saved[key] != fingerprint:
            for cause in (key, "field", "prompt_field", "chat_template"):
                old, new = getattr(before, cause), getattr(config.data, cause)
                _refuse(folder, [f"data.{cause}={new} (was {old})"] * (old != new))
            changed = f"the contents of data.{key}={getattr(before, key)} have changed"
            if before.version == 1 and key != "tokenizer" and before.field != "text":
                changed += (
                    ", or version 0.1.0 left out parts of its chats and that token store is gone "
                    "(a new run can start from these weights, with model.load)"
                )
            _refuse(folder, [changed])


def check_base(folder: RunFolder, config: Config, base: dict[str, Any]) -> None:
    """`base` is what run.json would keep of it. Version 1 kept no `identity`."""
    if not folder.has_steps:
        return
    before = folder.info()["base"]
    key = "identity" if before.get("identity") else "fingerprint"
    if before[key] != base.get(key):
        old, new = folder.trained_config().model.load, config.model.load
        why = f"has other weights than {old} had" if old and new else f"(was {old})"
        _refuse(folder, [f"model.load={new} {why}"])


def check_frozen(folder: RunFolder, identities: dict[str, str]) -> None:
    before = folder.info().get("frozen", {}) if folder.has_steps else {}
    changed = [name for name, now in identities.items() if before.get(name, now) != now]
    _refuse(folder, [f"the frozen model {name} has other weights than it had" for name in changed])


def default_folder(config: Config) -> str:
    """Named after the experiment, so the same command resumes and another one starts afresh."""
    # Without the defaults, a key that a later release adds leaves the name as it is.
    sections = {"objective", "model", "data", "optim", "lora", "diloco"}
    keys = flatten(config.model_dump(include=sections, exclude_defaults=True))
    for key in ("optim.warmup_steps", "optim.accumulate", "data.cache", "data.version"):
        keys.pop(key, None)
    digest = hashlib.sha256(repr((sorted(keys.items()), config.run.seed)).encode()).hexdigest()
    source = config.data.train
    words = re.findall(r"[\w-]+", PurePath(source).name) if isinstance(source, str) else []
    return f"runs/{words[0] if words else 'run'}-{digest[:6]}"


def _changes(before: Config, after: Config) -> dict[str, str]:
    """An option that only one of them has came or went with its plugin, which is compared too."""
    old, new = settings(before), settings(after)
    both = (key for key in new if key in old)
    return {key: f"{key}={new[key]} (was {old[key]})" for key in both if new[key] != old[key]}


def _refuse(folder: RunFolder, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{folder.name} holds a run with another model or data: {', '.join(differences)}. "
            "Undo the difference to resume it, choose another run.dir, or delete that one"
        )
