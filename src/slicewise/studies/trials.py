"""From a grid to trials that have all been checked, each with a folder of its own."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from slicewise.data.corpus import make_datasets, open_corpora, tokenizer_for, with_vocabulary
from slicewise.data.prepare import Progress
from slicewise.families.resolve import resolve_config
from slicewise.families.source import open_source
from slicewise.files.places import in_bucket
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import settings
from slicewise.runs.trials import Trial
from slicewise.spec.config import Config, DataConfig
from slicewise.spec.errors import InputError
from slicewise.spec.flops import flops_per_token
from slicewise.studies.grid import Grid


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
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


def make_trials(grid: Grid, sweep: RunFolder, progress: Progress) -> list[Trial]:
    """Every config is checked before any data is tokenized, which is done once for all."""
    points = []
    for values, overrides in grid.points():
        with blamed_on(" ".join(overrides)):
            points.append((values, overrides, resolve_config(grid.file, grid.fixed + overrides)))
    inputs: dict[str, tuple[int, list[str]]] = {}
    trials: dict[str, Trial] = {}
    earlier = {path.name.rpartition("_")[2]: path for path in sweep.path.glob("*_*")}
    for values, overrides, config in points:
        read = repr((config.data, config.model.vocab_size, config.model.load))
        with blamed_on(" ".join(overrides)):
            vocab_size, contents = inputs[read] = inputs.get(read) or read_inputs(config, progress)
        config = config.replace("model", vocab_size=vocab_size)
        key = digest(config, contents)
        if key in trials:
            raise InputError(
                f"{trials[key].label} and {' '.join(overrides)} are the same run; keep one"
            )
        path = earlier.get(key, sweep.path / f"{_name(values)}_{key}")
        trials[key] = Trial(
            RunFolder(path), values, overrides, config.replace("run", dir=str(path)), contents[0]
        )
    configs = on_one_data_version({trial.folder: trial.config for trial in trials.values()})
    return [trial._replace(config=configs[trial.folder]) for trial in trials.values()]


def on_one_data_version(runs: dict[RunFolder, Config]) -> dict[RunFolder, Config]:
    """A run keeps its own, and a new one takes the others', to be scored on the same text."""
    begun = {run: run.trained_config().data.version for run in runs if run.has_steps}
    usual = min(begun.values(), default=None)

    def version(run: RunFolder, data: DataConfig) -> int:
        is_given = "version" in data.model_fields_set
        return begun.get(run) or (data.version if is_given or not usual else usual)

    return {run: one.replace("data", version=version(run, one.data)) for run, one in runs.items()}


def read_inputs(config: Config, progress: Progress) -> tuple[int, list[str]]:
    """The size of the vocabulary, and the fingerprints of all that the run reads."""
    tokenizer = tokenizer_for(config.data)
    model = with_vocabulary(config, tokenizer).model
    corpora = open_corpora(config.data, tokenizer, model.vocab_size, progress)
    make_datasets(corpora, config.data, config.run.seed)
    base = [open_source(model.load).fingerprint] if model.load else []
    return model.vocab_size, [tokenizer.fingerprint, *(c.fingerprint for c in corpora), *base]


def digest(config: Config, contents: list[str]) -> str:
    """Of what a trial is, however it was asked for. It is then found again when an axis is added,
    and never stands in for another. Defaults are left out, since a later version has more keys."""
    usual = settings(Config())
    own = {key: value for key, value in settings(config).items() if value != usual[key]}
    return hashlib.sha256(repr((sorted(own.items()), contents)).encode()).hexdigest()[:8]


def flops_by(trial: Trial, step: int | None = None) -> int:
    """The model FLOPs up to a step, or to the last."""
    config = trial.config
    each = flops_per_token(config.model, config.data.seq_len, True, config.lora)
    return each * config.tokens_by(config.steps if step is None else step)


def _name(values: dict[str, str]) -> str:
    words = (f"{name.rpartition('.')[2]}-{PurePath(text).name}" for name, text in values.items())
    return re.sub(r"[^\w.+-]+", "-", "_".join(words), flags=re.ASCII).strip(".-")[:100]
