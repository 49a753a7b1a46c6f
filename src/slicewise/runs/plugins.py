"""A run's record of its plugins' source, which is kept to be read and compared, and never run."""

import logging
import shlex
from collections.abc import Collection, Iterable
from typing import Any

from slicewise.files.paths import digest
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import Previous, Recorded
from slicewise.spec.blocks import BLOCKS, block_names
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig
from slicewise.spec.objectives import REGISTRIES, plugins_in


def code_digest(config: Config) -> str:
    """Of all plugins that the config uses."""
    digests = sorted((name, code.digest) for name, code in plugins_in(config).items())
    return digest(digests)[:8]


def record(folder: RunFolder, config: Config) -> dict[str, Any]:
    """Copy the source into the folder. Returns what run.json keeps of it."""
    entries = {}
    for name, code in plugins_in(config).items():
        files = {f"plugins/{code.digest}/{file}": text for file, text in code.files.items()}
        for file, text in files.items():
            folder.replace(file, text.encode())
        entries[name] = {"digest": code.digest, "file": next(iter(files), None)}
    return entries


def require(folder: RunFolder, recorded: Recorded, kinds: Collection[str] = REGISTRIES) -> None:
    """Refuse to go on without a plugin that the run had, even if its name is also a built-in."""
    missing = {}
    for label, entry in (recorded or {}).items():
        kind, _, name = label.partition(" ")
        if kind in kinds and REGISTRIES[kind].code(name) is None:
            missing[label] = entry
    if missing:
        copies = dict.fromkeys(_copy(folder, entry) for entry in missing.values() if entry["file"])
        kept = f". It has a copy of that code: {' '.join(copies)}" if copies else ""
        raise InputError(
            f"{folder.name} was trained with a plugin's {' and '.join(missing)}; give its file as "
            f"--plugin FILE.py, import it, or install its package{kept}"
        )


def edited(previous: Previous, config: Config) -> list[str]:
    """Those of the config's plugins whose code is not what the run has its weights from."""
    if not previous.has_steps:
        return []
    recorded, found = previous.plugins, []
    for label, code in plugins_in(config).items():
        kind, _, name = label.partition(" ")
        if recorded is None:  # from a release that recorded none, and let none replace a built-in
            is_same = name not in REGISTRIES[kind].built_in
        else:
            is_same = recorded.get(label, {}).get("digest") == code.digest
        if not is_same:
            found.append(label)
    return found


def check_edits(runs: Iterable[tuple[Previous, Config]]) -> list[str]:
    """Refuse edited code, unless `run.accept_code` names it. Returns the edits that it allows."""
    digests, refused = {}, []
    for previous, config in runs:
        if not previous.step:  # it starts afresh
            continue
        require(previous.folder, previous.plugins)
        for label in edited(previous, config):
            digests[label] = plugins_in(config)[label].digest
            if digests[label] not in (config.run.accept_code or "").split("+"):
                refused.append((previous, label))
    if refused:
        previous, label = refused[0]
        folder, entry = previous.folder, (previous.plugins or {}).get(label, {})
        before = f" (it was {_copy(folder, entry)})" if entry.get("file") else ""
        raise InputError(
            f"the code of the {label} has changed since {folder.name} was trained{before}. Choose "
            "another run.dir to train with it from the start, or add "
            f"run.accept_code={'+'.join(sorted({*digests.values()}))} to go on with it, as after "
            "a bug fix"
        )
    return [f"the edited code of the {label}" for label in digests]


def warn_of_edits(folder: RunFolder, recorded: Recorded, model: ModelConfig) -> None:
    """For a run whose weights are read with the blocks that the user has chosen to load."""
    for name in block_names(model):
        entry, code = (recorded or {}).get(f"block {name}"), BLOCKS.code(name)
        if code and (entry["digest"] != code.digest if entry else name in BLOCKS.built_in):
            before = _copy(folder, entry) if entry and entry["file"] else "another"
            logging.getLogger("slicewise").warning(
                f"Warning: {folder.name} was not trained with this code of the block {name}, "
                f"but with {before}"
            )


def _copy(folder: RunFolder, entry: dict[str, Any]) -> str:
    return shlex.quote(f"{folder.name.rstrip('/')}/{entry['file']}")
