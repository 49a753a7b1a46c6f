"""What a family says: how its config.json and its tensors correspond to ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from slicewise.spec.blocks import Table
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import parameter_table

Json = dict[str, Any]


class Tensor(NamedTuple):
    """One of their tensors: our parameters side by side, or one layer of them."""

    name: str
    paths: tuple[str, ...]
    place: tuple[int, ...]  # in our stack: none, a layer, or a layer and an expert
    transposed: bool
    shape: tuple[int, ...]  # theirs


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read: Callable[[Json], Json]  # from config.json, with the defaults, to keys of `model`
    write: Callable[[ModelConfig], Json]  # and back; it may leave out what it can't express
    # Their modules, with {} for the layer and the expert, to our parameters.
    # Several of ours are joined on the last axis.
    modules: Mapping[str, str | tuple[str, ...]]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # as in transformers' config class
    transposed: bool = True  # whether matrices are stored [out, in], as `torch.nn.Linear` does
    tokenizer_class: str | None = None  # one that AutoTokenizer takes whatever the folder names

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        """For the parameters that this model has."""
        table, tensors = parameter_table(model), []
        for module, names in self.modules.items():
            depth, own = module.count("{}"), (names,) if isinstance(names, str) else names
            found = [
                (kind, paths)
                for kind, suffix in (("weight", ""), ("bias", "_bias"))
                for paths in zip(*(_paths(table, name + suffix) for name in own), strict=False)
            ]
            for kind, paths in found:
                first = table[paths[0]]
                shape = (*first.shape[depth:-1], sum(table[path].shape[-1] for path in paths))
                flip = self.transposed and first.role in ("matrix", "expert", "router")
                shape = shape[::-1] if flip else shape
                for place in product(*map(range, first.shape[:depth])):
                    name = module.format(*(first.layers[n] for n in place[:1]), *place[1:])
                    tensors.append(Tensor(f"{name}.{kind}", paths, place, flip, shape))
        return tensors


def _paths(table: Table, name: str) -> list[str]:
    """`NAME` is that parameter of any block, and `BLOCK.NAME` that of one."""
    return [
        path for path, one in table.items() if name in (path, one.name, f"{one.block}.{one.name}")
    ]
