"""What a command asks to train: its own keys, over those that its run folder remembers."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any

from slicewise.data.corpus import tokenizer_for, with_vocabulary
from slicewise.data.hub import unpinned
from slicewise.data.sources import absolute, renamed
from slicewise.data.splits import pinned_data_set
from slicewise.data.tokenizer import TEMPLATE, Tokenizer
from slicewise.families.source import Source, Trained, adapted_step
from slicewise.files.paths import digest, in_bucket, is_file, locate
from slicewise.intake.new_phase import (
    Marks,
    SameData,
    Typed,
    continued,
    source_names,
    with_sources,
)
from slicewise.intake.resolve import (
    base_defaults,
    check_blocks,
    config_on,
    is_bfloat16,
    open_base,
    read_settings,
)
from slicewise.runs import fork, plugins
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import Previous, default_folder
from slicewise.spec.config import Config
from slicewise.spec.config_file import (
    ConfigSource,
    Overrides,
    is_resolved,
    overlay,
    typed_keys,
    without_nulls,
)
from slicewise.spec.errors import InputError
from slicewise.spec.phases import Phase

Keys = Mapping[str, Any]
_NO_EXPERIMENT = re.compile(
    r"run\.(?!fork|seed)|(mesh|compute|eval|checkpoint|faults|profile)\.|optim\.accumulate"
)
_LAYOUT = ("mesh.", "compute.microbatches", "compute.interleave")


@dataclass(frozen=True)
class Request:
    keys: Keys  # the command's and the remembered ones, with no derived value
    base: Source | None  # `model.load`, or what the run's folder has in its place
    base_is_own: bool = False
    typed: Keys = field(default_factory=dict)  # by this command, nulls too
    previous: Previous | None = None  # none for a study's run, whose folder is not `run.dir`
    layout: Keys = field(default_factory=dict)  # for this start alone, and never saved
    parent: Previous | None = None  # the run that it is about to branch from
    asked: Keys = field(default_factory=dict)  # `keys`, before a change among them became a phase
    overridden: Collection[str] = ()  # the typed keys that are not from a config file
    marks: Marks = field(default_factory=dict)
    pinned_names: Mapping[str, str] = field(default_factory=dict)  # by this start

    @cached_property
    def config(self) -> Config:
        if self.base and self.base_is_own:
            return config_on(None, base_defaults(self.base) | dict(self.keys))
        return config_on(self.base, self.keys)

    @property
    def resumes(self) -> bool:
        """Whether it goes on from steps that were taken, in its own folder or in its parent's."""
        return self.origin is not None

    @property
    def origin(self) -> Previous | None:
        """The run that took them."""
        return self.parent or (self.previous if self.previous and self.previous.has_steps else None)

    @property
    def done(self) -> int:
        return self.origin.step if self.origin else 0

    def in_phases(self, same_data: SameData | None = None) -> "Request":
        """With a change of the data, the batch or RoPE as a phase from this step on."""
        typed = Typed(self.typed, self.overridden)
        if not (self.origin and self.done):
            return replace(self, marks=typed.marks(0))
        history = self.origin.config, self.done, self.origin.info.get("given_at", {})
        found = continued(*history, self.asked, typed, bool(self.parent), same_data)
        return replace(self.with_keys(found.keys), marks=found.marks)

    def with_keys(self, keys: Keys) -> "Request":
        changed = without_nulls(overlay(self.keys, keys))
        return self if changed == self.keys else replace(self, keys=changed)

    @cached_property
    def running(self) -> Config:
        """A frozen base that is stored in bf16 stays so, whatever the arithmetic."""
        config = self.with_keys(self.layout).config
        free = (
            config.lora.rank and config.lora.base_dtype == "auto" and not config.compute.executable
        )
        if free and is_bfloat16(self.base):
            return config.replace("lora", base_dtype="bfloat16")
        return config

    def in_its_arithmetic(self, platform: str) -> "Request":
        """On CPUs, `auto` stays what it was at the last start, whatever this CPU is fastest in."""
        previous, now = self.origin, self.config.compute
        if not previous:
            return self
        if not platform == previous.info["hardware"]["platform"] == "cpu":
            return self
        asked, used, kept = previous.config.compute, previous.info["compute"], {}
        if now.dtype == asked.dtype == "auto":
            kept["compute.dtype"] = used["dtype"]
        # In bf16, `blocked` rounds the attention's weights, and `native` does not.
        rounds = (used["dtype"], used["attention"]) == ("bfloat16", "blocked")
        if rounds and now.dtype == asked.dtype and now.attention == asked.attention == "auto":
            kept["compute.attention"] = "blocked"
        return replace(self, layout={**self.layout, **kept})

    def laid_out(self, check: Callable[[Config], object]) -> "Request":
        """A remembered layout that does not pass the `check` on these devices is left out of this
        start, since a layout never changes what a run computes."""
        errors = []
        for prefixes in ((), _LAYOUT, (*_LAYOUT, "optim.accumulate")):
            left_out = [k for k in self.keys if k.startswith(prefixes) and k not in self.typed]
            request = replace(self, layout=dict.fromkeys(left_out) | dict(self.layout))
            try:
                check(request.running)
                return request
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def saved_config(self) -> Config:
        """As the run folder keeps it: valid from any working folder, and on any day."""
        config = _with_absolute_paths(self.config)
        config = config.replace("run", dir=str(locate(self.keys["run.dir"])))
        if self.base and not self.base_is_own:
            return config.replace("model", load=self.base.address)
        return config

    def pinned(self) -> "Request":
        """With each data set from the hub at today's commit, unless it names one."""
        made = dict(self.pinned_names)

        def pin(name: str) -> str:
            if (found := made.get(name) or pinned_data_set(name)) != name:
                made[name] = found
            return found

        keys, asked = (with_sources(one, pin) for one in (self.keys, self.asked))
        return replace(self, keys=keys, asked=asked, pinned_names=made) if made else self

    def pins(self) -> dict[str, str]:
        """Each name that was given with a branch or a tag, and the same with that one's commit."""
        known, load = self.origin or self.previous, self.saved_config().model.load or ""
        pins = dict(known.info.get("pins", {})) if known else {}
        pins |= {name: pin for name, pin in self.pinned_names.items() if "@" in name}
        repository, at, _ = unpinned(name := str(self.typed.get("model.load"))).partition("@")
        if at and load != unpinned(load) and load.startswith(f"{repository}@"):
            pins[name] = load
        return pins

    def tokenizer(self) -> Tokenizer:
        """A run goes on with its own copy, unless a file was named that can be compared with it."""
        data = self.config.data
        if self.origin:
            folder, saved, own = self.origin.folder.path, self.origin.keys, {}
            implied = str(saved.get("model.load")).startswith(data.tokenizer)
            is_saved = data.tokenizer == saved.get("data.tokenizer", "bytes")
            if is_saved and (implied or not _exists(data.tokenizer)):
                own["tokenizer"] = str(folder)
            template, copy = data.chat_template, folder / "tokenizer" / TEMPLATE
            if template and template == saved.get("data.chat_template") and not _exists(template):
                own["chat_template"] = str(copy) if is_file(copy) else template
            data = data.model_copy(update=own)
        return tokenizer_for(data)


def resolve_run(source: ConfigSource = None, overrides: Overrides = ()) -> Request:
    return _checked(_request(read_settings(source, overrides)), overrides)


def new_request(source: ConfigSource = None, overrides: Overrides = ()) -> Request:
    """For a study's run, whose folder is not `run.dir`."""
    typed = _whole(read_settings(source, overrides))
    if name := typed.get("run.fork"):
        return _checked(_going_on(None, fork.open_parent(str(name)), typed, {}), overrides)
    keys = without_nulls(typed)
    return _checked(Request(keys, open_base(keys), typed=typed), overrides)


def _checked(request: Request, overrides: Overrides) -> Request:
    request = replace(request, overridden=typed_keys(None, overrides).keys()).in_phases()
    config = request.config
    if not request.resumes:
        check_blocks(config.model)
    return request


def _whole(typed: Keys) -> Keys:
    """A run's config.yaml has all of its phases, even if those are none."""
    return {"phases": None, **typed} if is_resolved(typed) else typed


def _request(typed: Keys) -> Request:
    typed = _whole(typed)
    name = typed.get("run.dir") or _default_folder(without_nulls(typed))
    folder = RunFolder(config_on(None, {"run.dir": name}).run.dir or "")
    previous, own = Previous(folder), {"run.dir": folder.name}
    if previous.has_steps:
        if name := typed.get("run.fork"):
            fork.check_same_parent(previous, str(name))
        return _going_on(previous, None, typed, own | {"run.fork": previous.keys.get("run.fork")})
    if previous.info.get("fork") and "run.fork" not in typed:  # it has lost its only checkpoint
        typed = overlay(_whole(folder.keys(previous.info)), typed)
    if name := typed.get("run.fork"):
        fork.check_place(parent := fork.open_parent(str(name)), folder)
        return _going_on(previous, parent, typed, own)
    saved = previous.keys
    keys = without_nulls(overlay(saved, _as_saved(typed, previous)) | own)
    return Request(_with_own_tokenizer(keys, saved), open_base(keys), False, typed, previous)


def _going_on(
    previous: Previous | None, parent: Previous | None, typed: Keys, fixed: Keys
) -> Request:
    """From the steps of the `parent` if there is one, and otherwise from the folder's own."""
    origin = parent or previous
    assert origin, "one of them has steps"
    if parent:
        fixed = {"run.dir": None, **fixed, "run.fork": str(parent.folder.saved[parent.step])}
    saved = origin.keys
    keys = without_nulls(overlay(saved, _as_saved(typed, origin)) | dict(fixed))
    plugins.require(origin.folder, origin.plugins)
    base, own = _base_to_resume(origin, keys)
    if own:
        keys = {"data.tokenizer": saved["data.tokenizer"]} | keys
        keys["model.load"] = saved["model.load"]
        if keys["data.tokenizer"] == typed.get("model.load"):
            keys["data.tokenizer"] = saved["data.tokenizer"]
    else:
        keys = _with_own_tokenizer(keys, saved)
    # A run's own config.yaml names the base that it had, whatever is there now.
    typed = {k: v for k, v in typed.items() if k != "model.load" or not is_resolved(typed)}
    return Request(keys, base, own, typed, previous, parent=parent, asked=keys)


def _with_absolute_paths(config: Config) -> Config:
    data = config.data
    paths = {"train": data.train, "eval": data.eval, "cache": data.cache}
    if data.tokenizer != "bytes" and os.path.exists(os.path.expanduser(data.tokenizer)):
        paths["tokenizer"] = data.tokenizer
    if data.chat_template and os.path.isfile(os.path.expanduser(data.chat_template)):
        paths["chat_template"] = data.chat_template
    phases = tuple(Phase(**with_sources(one.model_dump(), absolute)) for one in config.phases)
    return config.model_copy(update={"phases": phases}).replace(
        "data", **{k: renamed(path, absolute) for k, path in paths.items() if path}
    )


def _default_folder(keys: Keys) -> str:
    if name := keys.get("run.fork"):
        place, step = fork.named_checkpoint(str(name))
        own = with_sources(keys, absolute) | {"run.fork": str(place)}
        mark = digest(sorted((k, str(x)) for k, x in own.items() if not _NO_EXPERIMENT.match(k)))
        return f"runs/{place.name}-{step or 'fork'}-{mark[:6]}"
    config = config_on(open_base(keys), keys)
    if "vocab_size" not in config.model.model_fields_set:
        config = with_vocabulary(config, tokenizer_for(config.data))
    name = default_folder(_with_absolute_paths(config))
    if plugins.edited(Previous(RunFolder(name)), config):  # other code is another experiment
        return f"{name}-{plugins.code_digest(config)}"
    return name


def _as_saved(typed: Keys, run: Previous) -> dict[str, Any]:
    """A name that stands for what the run has saved, spelt as it is saved: a path from the root,
    and a hub id with its commit."""
    saved, pins = run.keys, run.info.get("pins", {})
    commits = {unpinned(name): name for name in source_names(saved)} | pins
    keys = with_sources(typed, lambda name: commits.get(name, name))
    for key in ("model.load", "data.tokenizer", "data.chat_template"):
        if saved.get(key) and isinstance(name := keys.get(key), str):
            same = name == unpinned(saved[key]) or saved[key] in (absolute(name), pins.get(name))
            keys[key] = saved[key] if same else name
    return keys


def _with_own_tokenizer(keys: Keys, saved: Keys) -> dict[str, Any]:
    """A tokenizer that came with the saved `model.load` does not outlast it."""
    load, tokenizer = str(saved.get("model.load")), keys.get("data.tokenizer")
    moved = keys.get("model.load") != saved.get("model.load")
    stale = moved and tokenizer == saved.get("data.tokenizer") and load.startswith(str(tokenizer))
    return {key: value for key, value in keys.items() if not (stale and key == "data.tokenizer")}


def _base_to_resume(previous: Previous, keys: Keys) -> tuple[Source | None, bool]:
    """And whether it is the run's own: its checkpoint, or its copy of the run that it adapts."""
    if "model.load" not in keys or not previous.keys["model.load"]:
        return open_base(keys), False
    run, trained = previous.folder, previous.config
    home, first = run.base if trained.lora.rank else run, str(trained.model.load)
    own = Trained(home) if home.exists and home.latest_step else None
    if own and keys["model.load"] == first:
        return own, True
    try:
        base = open_base(keys)
    except InputError:
        if own and PurePath(str(keys["model.load"])).name == PurePath(first).name:
            return own, True  # it was deleted, and the command is given from another folder
        raise
    # The same run may have moved, and trained on. A copy or a named step must have the weights.
    in_its_place = keys["model.load"] == first or not _exists(first)
    if isinstance(base, Trained) and base.address == str(base.folder.path) and in_its_place:
        step = adapted_step(base, previous.info["base"])
        if step and own:
            return own, True
        if step in base.folder.saved.steps():
            return Trained(base.folder, step), False
    return base, False


def _exists(name: str) -> bool:
    return locate(name).exists() if in_bucket(name) else os.path.exists(os.path.expanduser(name))
