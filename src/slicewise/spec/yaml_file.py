"""YAML as people write it, read within limits and with no guess at a value's type."""

from pathlib import Path
from typing import Any

import yaml

from slicewise.spec import limits
from slicewise.spec.errors import InputError

RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.yaml"))}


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
        size = f"of up to {limits.CONFIG // limits.MIB} MiB, " if too_large else ""
        raise InputError(
            f"{path} is not a config, which is one YAML mapping {size}such as "
            f"'optim: {{lr: 3e-4}}'. To train on this file, use data.train={path}"
        )
    return documents[0]
