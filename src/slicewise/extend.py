"""The public way to add a block, an optimizer or a family. See docs/porting.md."""

from collections.abc import Callable, Mapping
from typing import Any

from slicewise.families.catalogue import BUILT_IN
from slicewise.families.family import Family
from slicewise.spec.config import OPTIMIZERS, OptimConfig
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import BLOCKS, Parameter
from slicewise.spec.registry import Kind, register

__all__ = ["Family", "Parameter", "register_block", "register_family", "register_optimizer"]


def register_block(
    name: str,
    parameters: Callable[[ModelConfig], Mapping[str, Parameter]],
    apply: Callable[[Any, Any], Any],
) -> None:
    """For `model.attention_block` or `model.mlp_block`.

    `parameters(model)` describes one layer's weights. `apply(x, layer)` takes and returns
    [batch, seq, width].
    """
    _add("block", name, (parameters, apply), BLOCKS)


def register_optimizer(
    name: str, make: Callable[[OptimConfig, Mapping[str, Parameter]], Any]
) -> None:
    """For `optim.name`. `make(optim, table)` gives an Optax transformation from gradients to a
    direction, to which Slicewise applies the weight decay and the learning rate."""
    _add("optimizer", name, make, OPTIMIZERS)


def register_family(family: Family) -> None:
    """For models whose config.json has its `model_type`, in and out."""
    _add("family", family.model_type, family, BUILT_IN)


def _add(kind: Kind, name: str, thing: Any, built_in: Any) -> None:
    if name.lower() in built_in:
        raise InputError(f"the {kind} {name} is built in; give yours another name")
    register(kind, name, thing)
