"""From a user's keys to a config, with what `model.load` and the objective bring."""

from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

from slicewise.data.tokenizer import load_tokenizer
from slicewise.families.pretrained import Pretrained
from slicewise.families.source import Source, open_source
from slicewise.files.paths import copy_of, fetched, in_bucket, locate
from slicewise.intake.teachers import teacher_keys
from slicewise.spec.blocks import BLOCKS, block_names, blocks_of
from slicewise.spec.config import Config
from slicewise.spec.config_file import (
    ConfigSource,
    Overrides,
    flatten,
    make_config,
    overlay,
    read_config_file,
    typed_keys,
    without_nulls,
)
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig
from slicewise.spec.objective import START
from slicewise.spec.objectives import OBJECTIVES, with_options
from slicewise.spec.parameters import parameter_table, trained_table

_TUNING = {"data.batch_size": 8}
_TUNING_LENGTH = 512


def resolve_config(source: ConfigSource = None, overrides: Overrides = ()) -> Config:
    """With no regard for what `run.dir` holds."""
    keys = without_nulls(read_settings(source, overrides))
    config = config_on(open_base(keys), keys)
    check_blocks(config.model)
    return config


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


def open_frozen(
    config: Config,
    check: Callable[[ModelConfig], object] = lambda model: None,
    opens_start: bool = True,
) -> dict[str, Any]:
    """The objective's frozen models, each a `Source`, or None for LoRA's base. Without
    `opens_start`, any other copy of the first weights is None too, since a run keeps those."""
    frozen, found = OBJECTIVES[config.objective.name].frozen, dict[str, Any]()
    for name, model in (frozen(config) if frozen else {}).items():
        try:
            if not model:
                raise InputError("none is named; set the key that names it, such as model.load")
            if model not in (START, config.model.load):
                found[name] = open_source(model)
                check(found[name].model)
            elif config.lora.rank or not opens_start:
                found[name] = None
            else:
                found[name] = SimpleNamespace(model=config.model)  # all that is asked of a plan's
        except InputError as error:
            raise InputError(f"the objective's frozen model {name}: {error}") from None
    return found


def frozen_bytes(source: Source, dtype: str) -> int:
    """Of each weight of a frozen model on the devices, with arithmetic in `dtype`."""
    return 2 if dtype == "bfloat16" or is_bfloat16(source) else 4


def is_bfloat16(source: Source | None) -> bool:
    return isinstance(source, Pretrained) and source.is_bfloat16


def config_on(base: Source | None, keys: Mapping[str, Any]) -> Config:
    def make(keys: Mapping[str, Any]) -> Config:
        return with_options(_on_base(dict(keys), base) if base else make_config(keys))

    config = make(keys)
    objective = OBJECTIVES[config.objective.name]
    if objective.defaults or objective.teachers:
        defaults = flatten(objective.defaults(config)) if objective.defaults else {}
        config = make(without_nulls(overlay(defaults, keys)) | teacher_keys(config, keys))
    trained_table(config.model, config.lora)  # which knows the blocks and LoRA's targets
    if objective.check:
        objective.check(config)
    return config


def check_blocks(model: ModelConfig) -> None:
    """Refuse a new model in which a block that was asked for would have no part."""
    used = block_names(model)
    for name, setting in model.named_blocks.items():
        BLOCKS[name]  # which refuses an unknown one
        if name not in used and not (name == "mlp" and model.sparse_layers):
            raise InputError(
                f"{setting} names the block {name}, and no layer would have it: model.layer_kinds "
                f"and model.experts come first, and there are {model.layers} layers; leave one out"
            )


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
    named = keys.get("data.tokenizer")
    if named not in (None, base.tokenizer) and "model.vocab_size" not in keys:
        own["model.vocab_size"] = max(base.model.vocab_size, load_tokenizer(str(named)).size)
    config = make_config(own | {"data.tokenizer": base.tokenizer or "bytes"} | keys)
    _check_shapes(with_options(config), base, keys.keys() - {"model.load"})
    if isinstance(base, Pretrained) and config.lora.targets:
        config = config.replace("lora", targets=_with_shared_experts(config))
    if base.tokenizer not in (None, config.data.tokenizer):
        base.origin = {  # another tokenizer has other special tokens
            file: {key: value for key, value in fields.items() if not key.endswith("_token_id")}
            for file, fields in base.origin.items()
        }
    return config


def _with_shared_experts(config: Config) -> tuple[str, ...]:
    """In PEFT, the names of an MLP's matrices stand for a shared expert's too."""
    known = {one.name for one in parameter_table(config.model).values()}
    both = ({name, f"shared_{name}"} & known or {name} for name in config.lora.targets)
    return tuple(sorted(set().union(*both)))


def _check_shapes(config: Config, base: Source, given: Collection[str]) -> None:
    """Keys that change only the arithmetic, as RoPE's do for a longer context, may differ."""

    def shapes(model: ModelConfig) -> Any:
        """And which layer and head each part of a weight is for."""
        table = {path: (one.shape, one.layers) for path, one in parameter_table(model).items()}
        return table, {name: block.heads for name, block in blocks_of(model).items()}

    model = config.model
    grown = {"vocab_size": max(model.vocab_size, base.model.vocab_size)}  # new rows are made
    if not (model.mtp_layers and base.model.mtp_layers):  # which are made or dropped as a whole
        grown["mtp_layers"] = model.mtp_layers
    stored = shapes(base.model.model_copy(update=grown))
    if model.bias == base.model.bias and shapes(model) == stored:
        return
    ours, theirs = (flatten({"model": one.model_dump()}) for one in (model, base.model))
    theirs |= flatten({"model": grown})
    changed = [key for key in ours if key in given and ours[key] != theirs.get(key)]

    def matters(key: str) -> bool:
        try:
            return shapes(make_config(theirs | {key: ours[key], "data.seq_len": 1}).model) != stored
        except InputError:
            return True

    key = next(filter(matters, changed), changed[-1])
    raise InputError(
        f"{key}={ours[key]} does not fit the weights of {base.name}, "
        f"which has {theirs.get(key)}; leave the key out"
    )
