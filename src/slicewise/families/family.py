"""What a family says: how its config.json and its tensors correspond to ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slicewise.spec.config import ModelConfig
from slicewise.spec.parameters import parameter_table

Json = dict[str, Any]


class Tensor(NamedTuple):
    """One of their tensors: our parameters side by side, or one layer of them."""

    name: str
    paths: tuple[str, ...]
    layer: int | None
    transposed: bool
    shape: tuple[int, ...]  # theirs


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read: Callable[[Json], Json]  # from config.json, with the defaults, to keys of `model`
    write: Callable[[ModelConfig], Json]  # and back; it may leave out what it can't express
    # Their modules, with {} for the layer, to our parameters. Several are joined on the last axis.
    modules: Mapping[str, str | tuple[str, ...]]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # as in transformers' config class
    transposed: bool = True  # whether matrices are stored [out, in], as `torch.nn.Linear` does

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        """For the parameters that this model has."""
        table, tensors = parameter_table(model), []
        for module, names in self.modules.items():
            for kind, suffix in (("weight", ""), ("bias", "_bias")):
                stacked = "{}" in module
                own = (names,) if isinstance(names, str) else names
                paths = tuple("layers." * stacked + name + suffix for name in own)
                if not set(paths) <= table.keys():
                    continue
                first = table[paths[0]]
                shape = (*first.shape[stacked:-1], sum(table[path].shape[-1] for path in paths))
                flip = self.transposed and first.role == "matrix"
                shape = shape[::-1] if flip else shape
                for layer in range(model.layers) if stacked else [None]:
                    name = f"{module.format(layer)}.{kind}"
                    tensors.append(Tensor(name, paths, layer, flip, shape))
        return tensors
