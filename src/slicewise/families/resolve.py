"""A user's config, with the shape and the tokenizer of `model.load` filled in."""

from typing import Any

from slicewise.families.source import Source, Trained, open_source
from slicewise.files.places import copy_of, in_bucket, locate
from slicewise.runs.folder import RunFolder
from slicewise.spec.config import OPTIMIZERS, Config
from slicewise.spec.config_file import ConfigSource, Overrides, flatten, given_keys, make_config
from slicewise.spec.errors import InputError
from slicewise.spec.parameters import parameter_table, trained_table
from slicewise.spec.registry import find

_TUNING = {"data.batch_size": 8}
_TUNING_LENGTH = 512


def resolve(source: ConfigSource = None, overrides: Overrides = ()) -> tuple[Config, Source | None]:
    """The config, and its `model.load`, which is opened here and nowhere else."""
    keys = given_keys(copy_of(locate(str(source))) if in_bucket(source) else source, overrides)
    base = _open_base(keys) if "model.load" in keys else None
    config = _on_base(keys, base) if base else make_config(keys)
    trained_table(config.model, config.lora)  # which knows the blocks and LoRA's targets
    if config.optim.name not in OPTIMIZERS:
        find("optimizer", config.optim.name, OPTIMIZERS)
    return config, base


def resolve_config(source: ConfigSource = None, overrides: Overrides = ()) -> Config:
    return resolve(source, overrides)[0]


def outgrown(base: Source, run: RunFolder) -> bool:
    """Whether the run has no more use for its base, whose weights then need not be read.

    A base that is a run may have trained on since. One at another address may be another model.
    """
    if not _stands_alone(run):
        return False
    return isinstance(base, Trained) or base.address == run.config().model.load


def _stands_alone(run: RunFolder) -> bool:
    return run.exists and bool(run.latest_step) and not run.config().lora.rank


def _open_base(keys: dict[str, Any]) -> Source:
    """Where the base is gone, a run that has saved all its weights stands in for it."""
    try:
        return open_source(str(keys["model.load"]))
    except InputError as error:
        if _stands_alone(run := RunFolder(keys.get("run.dir", ""))):
            return Trained(run)
        raise InputError(f"model.load={error}") from None


def _on_base(keys: dict[str, Any], base: Source) -> Config:
    if "model.preset" in keys:
        raise InputError("model.load brings its own shape; leave model.preset out")
    if keys.get("data.tokenizer") == keys["model.load"]:
        del keys["data.tokenizer"]
    has_tokens = base.tokenizer or "data.tokenizer" in keys or keys.get("data.train") == "synthetic"
    if not has_tokens:
        raise InputError(f"model.load={base.name} has no tokenizer.json; set data.tokenizer")
    own = flatten({"model": base.model.model_dump(exclude={"preset", "load"}, exclude_none=True)})
    if base.model.positions == "rope":
        own["model.max_positions"] = base.context
    own |= {"data.seq_len": min(base.context, _TUNING_LENGTH), **_TUNING}
    for name in ("rope_scaling", "local_rope_scaling"):
        section, scaling = f"model.{name}.", getattr(base.model, name)
        if str(keys.get(section + "type", scaling.type)).lower() != scaling.type:
            # Another kind of scaling has other defaults, and stretches what the base has learnt.
            own = {key: value for key, value in own.items() if not key.startswith(section)}
            own[section + "original_positions"] = base.context
        elif section + "factor" in keys:
            del own[section + "attention_factor"]  # which follows from the factor
    config = make_config(own | {"data.tokenizer": base.tokenizer or "bytes"} | keys)
    _check_shapes(config, base)
    if base.tokenizer not in (None, config.data.tokenizer):
        # A config written for another model can bring its tokenizer along unnoticed.
        base.remarks.append(f"data.tokenizer={config.data.tokenizer} replaces its own")
        base.origin = {
            file: {key: value for key, value in fields.items() if not key.endswith("_token_id")}
            for file, fields in base.origin.items()
        }
    return config


def _check_shapes(config: Config, base: Source) -> None:
    """Keys that change only the arithmetic, as RoPE's do for a longer context, may differ."""

    def shapes(**changes: Any) -> Any:
        table = parameter_table(base.model.model_copy(update=changes))
        return {path: one.shape for path, one in table.items()}

    for key in type(config.model).model_fields:
        ours, theirs = getattr(config.model, key), getattr(base.model, key)
        if ours != theirs and (key == "bias" or shapes(**{key: ours}) != shapes()):
            raise InputError(
                f"model.{key}={ours} does not fit the weights of {base.name}, "
                f"which has {theirs}; leave the key out"
            )
