"""What a block is, and the built-in ones: all of each but its forward pass, which is in model/."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from slicewise.spec.errors import InputError
from slicewise.spec.model import BlockOptions, ModelConfig
from slicewise.spec.plugins import Function, Registry
from slicewise.spec.section import Options, check_options

Role = Literal["embedding", "matrix", "expert", "router", "head", "scale", "bias", "buffer"]
OPTIONAL_AXES = ("tensor", "context", "pipeline")  # the others only give a block fewer rows


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # logical; `spec.axes` lays them on the mesh
    role: Role
    mean: float = 0.0  # the initializer is normal, or constant where `std` is 0
    std: float = 0.0
    # The table fills in the rest.
    name: str = ""  # as its block knows it
    block: str = ""  # none for what lies outside the layers, and for the norms around blocks
    layers: Sequence[int] = ()  # those that have it, in the order of its stack
    multiplier: float = 1.0  # muP's, which is held in the weight, and so scales its updates too
    widening: float = 1.0  # a matrix's inputs, over those that it has at muP's base width

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return self.role not in ("scale", "bias", "buffer")


Table = dict[str, Parameter]


class State(NamedTuple):
    """An array that a block keeps for each row while decoding. It starts as zeros."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    dtype: str | None = None  # by default that of the activations


class Heads(NamedTuple):
    """What a block gives to `layer.attend`. The KV cache and attention's costs follow from it."""

    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Block:
    """Half of a layer. docs/porting.md explains each field."""

    parameters: Callable[[ModelConfig], Mapping[str, Parameter]]
    apply: Function
    options: type[Options] = Options
    attends: bool | Callable[[ModelConfig], tuple[int, int, int]] | None = None
    state: Callable[[ModelConfig], Mapping[str, State]] | None = None
    update: Callable[[Any, Any, ModelConfig], Mapping[str, Any]] | None = None
    flops: Callable[[ModelConfig], float] | None = None
    memory: Callable[[ModelConfig], float] | None = None
    mesh_axes: Collection[str] | None = None

    def supports(self, axis: str) -> bool:
        """A state means that tokens meet, which stripes of a sequence don't allow."""
        if self.mesh_axes is None:
            return axis != "context" or self.state is None
        return axis in self.mesh_axes


class BlockInUse(NamedTuple):
    """A block, with what it says of itself for one model."""

    block: Block
    layers: tuple[int, ...]
    parameters: Table  # of one layer
    heads: Heads | None
    state: Mapping[str, State]
    flops: float  # forward, for a token in a layer, besides its matrices and `attend`
    memory: float  # the numbers that it keeps for the backward pass, besides theirs


def blocks_of(model: ModelConfig) -> dict[str, BlockInUse]:
    """By name. The trainer, the sampler and the planner know a model's layers only by this."""
    model, kinds, found = with_block_options(model), model.kinds, {}
    for name in block_names(model):
        block, layers = BLOCKS[name], tuple(n for n, kind in enumerate(kinds) if name in kind)
        attends = block.attends
        if attends is None:
            attends = block.state is None and any(kind.attention == name for kind in set(kinds))
        heads = Heads(model.heads, model.kv_heads, model.head_dim) if attends else None
        found[name] = BlockInUse(
            block,
            layers,
            dict(block.parameters(model)),
            Heads(*attends(model)) if callable(attends) else heads,
            block.state(model) if block.state else {},
            block.flops(model) if block.flops else 0,
            block.memory(model) if block.memory else 0,
        )
    return found


def block_names(model: ModelConfig) -> list[str]:
    return list(dict.fromkeys(name for kind in dict.fromkeys(model.kinds) for name in kind))


def options_key(block: str) -> str:
    """As a key spells a block's name."""
    return block.replace("-", "_").replace(".", "_")


def with_block_options(model: ModelConfig) -> ModelConfig:
    """With every option of its blocks, checked."""
    given, checked = dict(model.options.given), {}
    for name in block_names(model):
        key = options_key(name)
        own = given.pop(key).given if key in given else {}
        prefix, owner = f"model.options.{key}.", f"the block {name}"
        if values := check_options(BLOCKS[name].options, own, prefix, owner):
            checked[key] = values
    if given:
        raise InputError(
            f"model.options.{min(given)} is for a block that no layer has; leave it out, or name "
            "the block in model.attention_block, model.mlp_block or model.layer_kinds"
        )
    return model.model_copy(update={"options": BlockOptions(**checked)}) if checked else model


def norm_parameters(name: str, model: ModelConfig, size: int | None = None) -> Table:
    """For `layer.norm(x, name)`, of whichever kind the model's norms are."""
    shape = (size or model.width,)
    table = {name: Parameter(shape, (None,), "scale", mean=float(model.norm != "rmsnorm1p"))}
    if model.norm == "layernorm":
        table[f"{name}_bias"] = Parameter(shape, (None,), "bias")
    return table


def _attention(model: ModelConfig) -> Table:
    width, std, bias = model.width, model.init_std, model.qkv_bias
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    table = {
        **_linear("query", std, bias, width=width, heads=queries),
        **_linear("key", std, bias, width=width, heads=keys),
        **_linear("value", std, bias, width=width, heads=keys),
        **_linear("attention_out", model.residual_std, model.out_bias, heads=queries, width=width),
    }
    if model.qk_norm != "none":
        full = model.qk_norm == "full"
        table |= norm_parameters("query_norm", model, queries if full else model.head_dim)
        table |= norm_parameters("key_norm", model, keys if full else model.head_dim)
    return table


def _mlp(model: ModelConfig) -> Table:
    width, mlp, std, bias = model.width, model.mlp_width, model.init_std, model.mlp_bias
    return {
        **(_linear("gate", std, bias, width=width, mlp=mlp) if model.gated_mlp else {}),
        **_linear("up", std, bias, width=width, mlp=mlp),
        **_linear("down", model.residual_std, bias, mlp=mlp, width=width),
    }


def _experts(model: ModelConfig) -> Table:
    shape, std = (model.width, model.experts), model.init_std
    table = {"router": Parameter(shape, ("width", None), "router", std=std)}
    plain = model.model_copy(update={"mlp_width": model.expert_width, "mlp_bias": False})
    for name, one in _mlp(plain).items():
        axes = ("experts", *("expert_width" if axis == "width" else axis for axis in one.axes))
        shape_of_all = (model.experts, *one.shape)
        table[f"expert_{name}"] = replace(one, shape=shape_of_all, axes=axes, role="expert")
    if model.shared_experts:  # side by side, they are one wider MLP
        wide = plain.model_copy(update={"mlp_width": model.shared_experts * model.expert_width})
        table |= {f"shared_{name}": one for name, one in _mlp(wide).items()}
    return table


def _linear(name: str, std: float, bias: bool, **sizes: int) -> Table:
    shape, axes = tuple(sizes.values()), tuple(sizes)
    table = {name: Parameter(shape, axes, "matrix", std=std)}
    if bias:
        table[f"{name}_bias"] = Parameter(shape[1:], axes[1:], "bias")
    return table


BLOCKS = Registry(
    "block",
    {
        "attention": Block(_attention, "slicewise.model.attention:attention", attends=True),
        "mlp": Block(_mlp, "slicewise.model.mlp:mlp", attends=False),
        "experts": Block(_experts, "slicewise.model.experts:experts", attends=False),
    },
)
