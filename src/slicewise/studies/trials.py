"""From a grid to trials that have all been checked, each with a folder of its own."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from slicewise.data.progress import Progress
from slicewise.data.run_data import RunData
from slicewise.families.source import Trained, identity
from slicewise.files.paths import digest, in_bucket
from slicewise.intake.intent import check_intent
from slicewise.intake.request import Request, new_request
from slicewise.intake.resolve import open_frozen
from slicewise.intake.with_data import check_length, watching, with_data, with_tokenizer
from slicewise.runs.folder import RunFolder
from slicewise.runs.fork import named_checkpoint
from slicewise.runs.plugins import code_digest
from slicewise.runs.resume import Previous, implied_keys, settings
from slicewise.runs.trials import Trial
from slicewise.spec.config import DATA_VERSION, Config
from slicewise.spec.errors import InputError
from slicewise.spec.parameters import flops_per_token
from slicewise.studies.grid import Grid


@contextmanager
def error_context(label: str) -> Iterator[None]:
    """Say which of a study's runs bad input belongs to."""
    try:
        yield
    except InputError as error:
        raise InputError(f"with {label}: {error}") from None


def study_folder(name: str) -> RunFolder:
    """The folder that holds a study's runs."""
    if in_bucket(name):
        raise InputError(f"run.dir={name} is in a bucket; give a study a folder on a disk")
    folder = RunFolder(name)
    if folder.exists:
        raise InputError(f"run.dir={name} holds one run, and a study makes many; choose another")
    return folder


class Inputs(NamedTuple):
    """What is known once a run's data and its base have been read."""

    keys: dict[str, Any]  # those that follow from them
    fingerprints: list[str]  # of the tokenizer, the data, the base and any frozen models
    identity: str | None  # of the base
    data: RunData


def make_trials(grid: Grid, sweep: RunFolder, progress: Progress) -> list[Trial]:
    """Every config is checked before any data is tokenized, which is done once for all."""
    points = []
    for values, overrides in grid.points():
        with error_context(" ".join(overrides)):
            points.append((values, overrides, new_request(grid.file, grid.fixed + overrides)))
    earlier = {path.name.rpartition("_")[2]: RunFolder(path) for path in sweep.path.glob("*_*")}
    older = {one for one in map(_data_version, earlier.values()) if one and one < DATA_VERSION}
    for version in older:  # a sweep that has begun keeps its data's version
        usual = [
            (*point, one.with_keys({"data.version": version} | dict(one.keys)))
            for *point, one in points
        ]
        with suppress(InputError):
            trials = _trials(usual, sweep, earlier, version, progress)
            if any(_data_version(trial.folder) == version for trial in trials):
                return trials
    return _trials(points, sweep, earlier, DATA_VERSION, progress)


def _data_version(run: RunFolder) -> int | None:
    return Previous(run).config.data.version if run.has_steps else None


def _trials(
    points: Sequence[Any],
    sweep: RunFolder,
    earlier: dict[str, RunFolder],
    version: int,
    progress: Progress,
) -> list[Trial]:
    known: dict[str, Inputs] = {}
    trials: dict[str, Trial] = {}
    streamed: list[Any] = []  # the values of `data.train` that an earlier trial streams
    for values, overrides, request in points:
        is_free = "data.stream" not in request.keys and not request.config.run.epochs
        if is_free and request.config.data.train in streamed:
            request = request.with_keys({"data.stream": True})
        data, model = request.config.data, request.config.model
        shape = model.model_dump(include={"vocab_size", "load", "positions", "max_positions"})
        own_run = request.config.run.model_dump(include={"fork", "epochs"})
        later = request.config.phases and (request.config.phases, request.config.steps)
        read = repr((data, shape, request.config.objective, own_run, later, sorted(request.keys)))
        with error_context(" ".join(overrides)):
            if parent := request.parent:
                parent.check_config(request.config, parent.info["hardware"]["slices"])
                check_length(request)
            inputs = known[read] = known.get(read) or read_inputs(request, progress)
        if inputs.keys.get("data.stream"):
            streamed.append(data.train)
        request = request.with_keys(inputs.keys)
        key = trial_key(request.config, inputs.fingerprints, version)
        own = inputs.identity, data.version
        if (run := earlier.get(key)) and run.has_steps:
            began = run.info()["base"].get("identity", inputs.identity), _data_version(run)
            key = key if began == own else trial_key(request.config, [key, repr(own)])
        if key in trials:
            raise InputError(
                f"{trials[key].label} and {' '.join(overrides)} are the same run; keep one"
            )
        run = earlier.get(key) or RunFolder(sweep.path / f"{_name(values)}_{key}")
        config = watching(request, inputs.data).config.replace("run", dir=str(run.path))
        # As it is now, for a trial that starts hours later too.
        if (base := request.base) and not request.base_is_own:
            fixed = base.folder.saved[base.step] if isinstance(base, Trained) else base.address
            config = config.replace("model", load=str(fixed))
        trials[key] = Trial(
            run, values, overrides, config, inputs.fingerprints[0], code_digest(config)
        )
    return list(trials.values())


def read_inputs(request: Request, progress: Progress) -> Inputs:
    """With the checks that a run would make of them."""
    (fitted, tokenizer), base = with_tokenizer(request), request.base
    if parent := request.parent:
        base = None if request.base_is_own else base
    elif request.config.data.version == DATA_VERSION:
        check_intent(request.config, fitted.keys, base, tokenizer)
    fitted, data = with_data(fitted, tokenizer, progress)
    if data.mixtures.sources.instalments and "data.stream" not in fitted.keys:
        # Or a longer run of the study would take the whole data set, and be scored on other text.
        fitted = fitted.with_keys({"data.stream": True})
    fingerprints = [tokenizer.fingerprint, *data.mixtures.fingerprints()]
    if evaluation := data.mixtures.evaluation:
        fingerprints.append(evaluation.fingerprint)
    if parent:
        fingerprints.append(f"{parent.info['id']}-{parent.step}")
    if base:
        fingerprints.append(base.fingerprint)
    frozen = open_frozen(request.config, opens_start=False)
    fingerprints += [identity(one) for one in frozen.values() if one]
    now = dict.fromkeys(request.keys) | dict(fitted.keys)
    return Inputs(
        {key: x for key, x in now.items() if x != request.keys.get(key)},
        fingerprints,
        identity(base) if base else None,
        data,
    )


def trial_key(config: Config, contents: list[str], version: int = DATA_VERSION) -> str:
    """Of what a trial is, however it was asked for. It is then found again when an axis is added,
    and never stands in for another. Defaults are left out, since a later version has more keys.
    `version` is the default of `data.version`."""
    usual = settings(Config()) | {"data.version": version}
    implied, keys = implied_keys(config), settings(config).items()
    own = {key: value for key, value in keys if not implied.get(key, value == usual.get(key))}
    return digest((sorted(own.items()), contents))[:8]


def trial_tokens(trial: Trial, step: int | None = None) -> int:
    """Those that it trains on itself up to a step, or to the last. A branch has others before."""
    config = trial.config
    first = named_checkpoint(config.run.fork)[1] if config.run.fork else 0
    return config.tokens_by(config.steps if step is None else step) - config.tokens_by(first)


def trial_flops(trial: Trial, step: int | None = None) -> int:
    """The model FLOPs of those."""
    config = trial.config.at(trial.config.steps)
    each = flops_per_token(config.model, config.data.seq_len, True, config.lora)
    return each * trial_tokens(trial, step)


def _name(values: dict[str, str]) -> str:
    words = (f"{name.rpartition('.')[2]}-{PurePath(text).name}" for name, text in values.items())
    return re.sub(r"[^\w.+-]+", "-", "_".join(words), flags=re.ASCII).strip(".-")[:100]
