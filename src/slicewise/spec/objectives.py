"""What an objective and an optimizer are, as far as that needs no JAX, and the built-in ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from slicewise.spec.blocks import BLOCKS, block_names, options_key, with_block_options
from slicewise.spec.code import Code
from slicewise.spec.config import Config, ObjectiveConfig
from slicewise.spec.errors import InputError
from slicewise.spec.plugins import Function, Registry
from slicewise.spec.section import OpenSection, Options, check_options


class Mean(NamedTuple):
    """A term or a metric, as a sum and its count. Both are added up over a step's microbatches
    and devices before one is divided by the other, so no way of splitting a batch changes it."""

    sum: Any
    count: Any

    @classmethod
    def of(cls, values: Any, mask: Any = True) -> "Mean":
        """Of the `values` where `mask` is true. A mask of numbers gives a weighted mean."""
        arrays = values.__array_namespace__()
        weights = mask * arrays.ones_like(values, dtype="float32")
        return cls((weights * arrays.where(weights != 0, values, 0)).sum(), weights.sum())

    def __add__(self, other: Any) -> "Mean":  # type: ignore[override]
        raise InputError("two means have counts of their own; return each as a term, by its name")

    def __neg__(self) -> "Mean":
        return self * -1

    def __truediv__(self, divisor: Any) -> "Mean":
        return self * (1 / divisor)

    def __mul__(self, weight: Any) -> "Mean":  # type: ignore[override]
        return Mean(weight * self.sum, self.count)

    def __rmul__(self, weight: Any) -> "Mean":  # type: ignore[override]
        return self * weight

    @property
    def value(self) -> Any:
        """0 where nothing was counted."""
        return self.sum / (self.count + (self.count == 0))


Mean.__array_ufunc__ = None  # type: ignore[attr-defined]  # so a NumPy number can be a weight


@dataclass(frozen=True)
class Objective:
    """docs/porting.md explains each field."""

    loss: Function
    options: type[Options] = Options
    batches: Any = None  # a subclass of `data.batch.Batches`
    frozen: Callable[[Config], Mapping[str, str]] | None = None
    evaluate: Callable[[Any, Config], Mapping[str, float]] | None = None


@dataclass(frozen=True)
class Optimizer:
    make: Function
    options: type[Options] = Options


OBJECTIVES = Registry("objective", {"lm": Objective("slicewise.training.objective:lm")})
OPTIMIZERS = Registry(
    "optimizer",
    {name: Optimizer(f"slicewise.training.optimizer:{name}") for name in ("adamw", "muon", "sgd")},
)


def with_options(config: Config) -> Config:
    """With every option of its objective, its blocks and its optimizer, checked."""
    objective, optim = config.objective, config.optim
    own = check_options(
        OBJECTIVES[objective.name].options,
        objective.given,
        "objective.",
        f"the objective {objective.name}",
    )
    its = check_options(
        OPTIMIZERS[optim.name].options,
        optim.options.given,
        "optim.options.",
        f"the optimizer {optim.name}",
    )
    if own:
        config = config.model_copy(
            update={"objective": ObjectiveConfig(name=objective.name, **own)}
        )
    if its:
        config = config.replace("optim", options=OpenSection(**its))
    return config.model_copy(update={"model": with_block_options(config.model)})


REGISTRIES: dict[str, Registry[Any]] = {one.kind: one for one in (BLOCKS, OBJECTIVES, OPTIMIZERS)}


def option_type(key: str) -> Any:
    """What a plugin has declared for this key, if it is an option of any that is known."""
    section, _, name = key.rpartition(".")
    owners: list[Any] = []
    if section == "objective" and name != "name":
        owners = list(OBJECTIVES.all().values())
    elif section == "optim.options":
        owners = list(OPTIMIZERS.all().values())
    elif section.startswith("model.options."):
        blocks = BLOCKS.all().items()
        owners = [one for own, one in blocks if section == f"model.options.{options_key(own)}"]
    fields = (owner.options.model_fields for owner in owners)
    return next((own[name].annotation for own in fields if name in own), None)


def plugins_in(config: Config) -> dict[str, Code]:
    """The code that a run computes with and that is not Slicewise's, as "block conv" and so on."""
    used = [("block", name) for name in block_names(config.model)]
    used += [("objective", config.objective.name), ("optimizer", config.optim.name)]
    return {f"{kind} {name}": code for kind, name in used if (code := REGISTRIES[kind].code(name))}
