"""A user's config, with the shape and the tokenizer of `model.load` filled in."""

from collections.abc import Mapping
from typing import Any

from slicewise.families.source import Source, open_source
from slicewise.files.paths import copy_of, fetched, in_bucket, locate
from slicewise.spec.config import OPTIMIZERS, Config
from slicewise.spec.config_file import (
    ConfigSource,
    Overrides,
    flatten,
    make_config,
    read_config_file,
    typed_keys,
    without_nulls,
)
from slicewise.spec.errors import InputError
from slicewise.spec.parameters import parameter_table, trained_table
from slicewise.spec.registry import find

_TUNING = {"data.batch_size": 8}
_TUNING_LENGTH = 512


def resolve_config(source: ConfigSource = None, overrides: Overrides = ()) -> Config:
    """With no regard for what `run.dir` holds."""
    keys = without_nulls(read_settings(source, overrides))
    return config_on(open_base(keys), keys)


def read_settings(source: ConfigSource, overrides: Overrides) -> dict[str, Any]:
    """The keys as they were typed, with the nulls. The file may be in a bucket."""
    if in_bucket(source):
        file = locate(str(source))
        copy_of(file)  # which refuses one that is not there
        folder = fetched(file.parent, [file.name, "run.json", "config.yaml"])
        source = read_config_file(folder / file.name, file.parent)
    return typed_keys(source, overrides)


def open_base(keys: Mapping[str, Any]) -> Source | None:
    try:
        return open_source(str(keys["model.load"])) if "model.load" in keys else None
    except InputError as error:
        raise InputError(f"model.load={error}") from None


def config_on(base: Source | None, keys: Mapping[str, Any]) -> Config:
    config = _on_base(dict(keys), base) if base else make_config(keys)
    trained_table(config.model, config.lora)  # which knows the blocks and LoRA's targets
    if config.optim.name not in OPTIMIZERS:
        find("optimizer", config.optim.name, OPTIMIZERS)
    return config


def base_defaults(base: Source) -> dict[str, Any]:
    """The keys that a loaded model brings along."""
    own = flatten({"model": base.model.model_dump(exclude={"preset", "load"}, exclude_none=True)})
    if base.model.positions == "rope":
        own["model.max_positions"] = base.context
    return own | {"data.seq_len": min(base.context, _TUNING_LENGTH), **_TUNING}


def _on_base(keys: dict[str, Any], base: Source) -> Config:
    if "model.preset" in keys:
        raise InputError("model.load brings its own shape; leave model.preset out")
    if keys.get("data.tokenizer") == keys["model.load"]:
        del keys["data.tokenizer"]
    has_tokens = base.tokenizer or "data.tokenizer" in keys or keys.get("data.train") == "synthetic"
    if not has_tokens:
        raise InputError(f"model.load={base.name} has no tokenizer.json; set data.tokenizer")
    own = base_defaults(base)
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
        base.origin = {  # another tokenizer has other special tokens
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
