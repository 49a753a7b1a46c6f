"""From a YAML file and `section.key=value` overrides to a checked config, and back."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from slicewise.spec import limits
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
Overrides = Sequence[str] | Mapping[str, Any]


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


KEYS = tuple(_keys(Config))
_SECTIONS = {key[: dot.start()] for key in KEYS for dot in re.finditer(r"\.", key)}
RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.yaml"))}
_SOURCES = ("data.train", "data.eval")


def load_config(source: ConfigSource = None, overrides: Overrides = ()) -> Config:
    """With `model.load` left unopened, which suits a config that is resolved already."""
    return make_config(given_keys(source, overrides))


def given_keys(source: ConfigSource, overrides: Overrides) -> dict[str, Any]:
    """From a file, a recipe's name or a mapping. Later keys win, and null unsets a key."""
    if source is None or isinstance(source, Mapping):
        keys = flatten(source or {})
    else:
        keys = _read_file(config_path(source))
    changes = flatten(overrides) if isinstance(overrides, Mapping) else _parse(overrides)
    if any(changes.get(key) is not None for key in ("run.steps", "run.tokens")):
        keys |= {"run.steps": None, "run.tokens": None}
    resolved = all(key in keys for key in KEYS if key.startswith("model."))
    shapes = ["model.preset", *["model.load"] * resolved]
    if any(key in keys and changes.get(key) not in (None, keys[key]) for key in shapes):
        # A resolved config spells its whole shape out, which would hide the new model's.
        if keys.get("data.tokenizer") == keys.get("model.load"):
            keys.pop("data.tokenizer", None)
        keys = {key: value for key, value in keys.items() if not key.startswith("model.")}
    return {key: value for key, value in (keys | changes).items() if value is not None}


def config_path(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(source))
    return path if os.path.isfile(path) else RECIPES.get(str(source), path)


def make_config(keys: Mapping[str, Any]) -> Config:
    return _derive(_validate(keys))


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def config_schema() -> dict[str, Any]:
    """For editors. A key may also be null, or be written with dots."""
    schema = Config.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section["patternProperties"] = {r"\.": {}}
        section.pop("description", None)
        for name, one in section["properties"].items():
            default = {"default": one["default"]} if "default" in one and "$ref" not in one else {}
            kinds = one.get("anyOf") or [{k: one[k] for k in one.keys() - {"title", "default"}}]
            null = [{"type": "null"}] * ({"type": "null"} not in kinds)
            section["properties"][name] = {"anyOf": kinds + null, **default}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys, which may also be written directly."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        if key in KEYS:
            found = {key: os.fspath(value) if isinstance(value, os.PathLike) else value}
        elif key not in _SECTIONS:
            raise _unknown(key, value)
        elif isinstance(value, Mapping | None):
            found = flatten(value or {}, f"{key}.")
        else:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise InputError(f"{key} is a section; set one of its keys, such as {example}")
        if twice := flat.keys() & found.keys():
            raise InputError(f"{min(twice)} is set twice; keep one")
        flat |= found
    return flat


def _unknown(key: str, value: Any) -> InputError:
    if isinstance(value, Mapping) and value and "." not in key:
        key = f"{key}.{next(iter(value))}"
    section, _, name = key.rpartition(".")
    usual = {"learning_rate": "lr", "max_steps": "steps", "num_layers": "layers"}.get(name, name)
    elsewhere = [known for known in KEYS if known.rpartition(".")[2] == usual]
    near = difflib.get_close_matches(key, elsewhere or KEYS, 1, cutoff=0 if elsewhere else 0.7)
    if near:
        return InputError(f"unknown key {key}; did you mean {near[0]}?")
    siblings = [known for known in KEYS if known.startswith(f"{section}.")]
    return InputError(f"unknown key {key}; use one of {', '.join(siblings or sorted(_SECTIONS))}")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type. YAML 1.1's own guesses make `3e-4` a string,
    `010` eight, and a folder named `2026-01-02` a date."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._deepest = self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}  # of each node: its values and its depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for, and one inside its own anchor has no end."""
        mark, alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        values, deepest = self._values, self._deepest
        self._depth = self._deepest = self._depth + 1
        node = super().compose_node(parent, index) if self._depth <= limits.CONFIG_DEPTH else None
        self._depth -= 1
        own = self._extents.get(id(node), (0, limits.CONFIG_DEPTH + 1))
        if not alias:
            own = self._extents[id(node)] = self._values - values + 1, self._deepest - self._depth
        self._values, self._deepest = values + own[0], max(deepest, self._depth + own[1])
        if self._values > limits.CONFIG_VALUES or self._deepest > limits.CONFIG_DEPTH:
            limit = f"{limits.CONFIG_VALUES:,} values or {limits.CONFIG_DEPTH} levels"
            raise yaml.MarkedYAMLError(None, None, f"it is past the limit of {limit}", mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return node


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_yaml(path: Path) -> dict[str, Any]:
    """The one mapping in a config file."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG + 1)
        too_large = len(content) > limits.CONFIG
        trees: Any = [content] if too_large else yaml.load_all(content, _Loader)
        documents = [tree for tree in trees if tree]
    except OSError as error:
        raise InputError(
            f"can't read the config {path}: {error.strerror}. "
            f"Give a YAML file, a recipe ({', '.join(RECIPES)}) or settings as section.key=value"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "indent with spaces" if "'\\t'" in str(error.problem) else "correct the YAML"
        raise InputError(f"{path}{line}: {error.problem}; {remedy}") from None
    except (yaml.YAMLError, ValueError, KeyError):
        raise InputError(f"{path} is not YAML text; save it as UTF-8") from None
    if not documents:
        raise InputError(f"{path} is empty; put settings in it, or leave it out")
    if len(documents) > 1 or not all(isinstance(tree, dict) for tree in documents):
        size = f"of up to {limits.CONFIG // limits.MIB} MiB, " * too_large
        raise InputError(
            f"{path} is not a config, which is one YAML mapping {size}such as "
            f"'optim: {{lr: 3e-4}}'. To train on this file, use data.train={path}"
        )
    return documents[0]


def _read_file(path: Path) -> dict[str, Any]:
    tree = read_yaml(path)
    try:
        keys = flatten(tree)
        if keys.get("data.train", "") is None:
            raise InputError("data.train is blank; give the data, or remove the key")
        return keys
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(overrides: Sequence[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        name, equals, text = override.partition("=")
        if not equals or not text.strip():
            raise InputError(f"{override!r} sets nothing; write section.key=value, with no spaces")
        keys |= flatten({name: _value(name.strip().lower(), text.strip())})
    return keys


def _value(key: str, text: str) -> Any:
    """Only a list or a mapping is read as YAML, so that a path can hold `#`, `*` or `: `."""
    if text == "null":
        return None
    if text[0] + text[-1] not in ("[]", "{}") or (key in KEYS and key not in _SOURCES):
        return text
    try:
        # {a.txt:3,b.txt:1} needs no quotes around spaces, but YAML wants one after each colon.
        return parse_yaml(re.sub(r":(?=[\d.eE+-]+\s*[,}])", ": ", text))
    except (yaml.YAMLError, ValueError, KeyError):
        raise InputError(
            f"{key}={text} is not a list [a, b] or a mixture {{a: 0.7, b: 0.3}}; "
            "put quotes around a name that has brackets or commas, or starts with *"
        ) from None


def nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        if value is not None:
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
    return tree


def _validate(keys: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(nested(keys))
    except ValidationError as failure:
        error = failure.errors()[0]
    key = ".".join(map(str, error["loc"]))
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
    raise InputError(f"{key}={error['input']} {reason}" if key in KEYS else reason)


def _derive(config: Config) -> Config:
    """The defaults that depend on another section."""
    if not config.run.tokens:
        config = config.replace("run", steps=config.steps)
    if "lr" not in config.optim.model_fields_set:
        width = config.model.mup_base_width or config.model.width
        fresh = float(f"{min(0.4 / width, 3e-3):.2g}")
        tuned = 3e-4 if config.lora.rank else fresh / 10
        config = config.replace("optim", lr=float(f"{tuned:.2g}") if config.model.load else fresh)
    if "warmup_steps" not in config.optim.model_fields_set:
        config = config.replace("optim", warmup_steps=min(config.steps // 20, 2000))
    if config.eval.target_loss and "every" not in config.eval.model_fields_set:
        config = config.replace("eval", every=min(max(config.steps // 20, 1), config.eval.every))
    return config
