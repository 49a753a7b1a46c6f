"""The parameter table: every weight's path, shape, logical axes, initializer and role."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from slicewise.spec.config import LoraConfig
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig
from slicewise.spec.registry import find

_MUP_HEAD_DIM = 32  # muP's scores shrink as 1 / head_dim, and are the usual ones at this size


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # logical; `spec.axes` lays them on the mesh
    role: Literal["embedding", "matrix", "expert", "router", "head", "scale", "bias"]
    mean: float = 0.0  # the initializer is normal, or constant where `std` is 0
    std: float = 0.0
    layers: Sequence[int] = ()  # those that have it, in the order of its stack
    multiplier: float = 1.0  # muP's, which is held in the weight, and so scales its updates too
    widening: float = 1.0  # a matrix's inputs, over those that it has at muP's base width

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return self.role not in ("scale", "bias")


Table = dict[str, Parameter]


def parameter_table(model: ModelConfig) -> Table:
    """Paths under `layers.` are stacked on a leading axis. Matrices are [in, out]."""
    width, std = model.width, model.init_std
    vocabulary = Parameter((model.vocab_size, width), ("vocab", "width"), "embedding", std=std)
    table = {"embedding": vocabulary}
    if model.positions == "learned":
        shape = (model.max_positions, width)
        table["positions"] = Parameter(shape, (None, "width"), "embedding", std=std)
    every, sparse = tuple(range(model.layers)), model.sparse_layers
    kinds = {model.mlp_block: tuple(n for n in every if n not in sparse), "experts": sparse}
    for mlp, layers in kinds.items():
        for path, one in _layer(model, mlp).items() if layers else ():
            own = every if f"layers.{path}" in table else layers
            stacked = replace(one, shape=(len(own), *one.shape), axes=("layers", *one.axes))
            table[f"layers.{path}"] = replace(stacked, layers=own)
    table |= _norm("final_norm", model)
    if not model.tie_embeddings:
        table["head"] = replace(vocabulary, role="head")
    return _with_mup(table, model) if model.mup_base_width else table


def parameter_count(model: ModelConfig) -> int:
    return sum(parameter.size for parameter in parameter_table(model).values())


def active_parameters(model: ModelConfig, *roles: str) -> int:
    """Those that one token uses, of these roles or of all."""
    return sum(
        one.size // model.experts * model.experts_per_token if one.role == "expert" else one.size
        for one in parameter_table(model).values()
        if one.role in roles or not roles
    )


def adapter_table(model: ModelConfig, lora: LoraConfig) -> Table:
    """LoRA's two factors for each target (arXiv 2106.09685). B starts at zero."""
    layer = {p: one for p, one in parameter_table(model).items() if one.role == "matrix"}
    names = [path.removeprefix("layers.") for path in layer]
    if unknown := [target for target in lora.targets if target not in names]:
        raise InputError(f"lora.targets has {unknown[0]}; use any of {', '.join(names)}")
    table: Table = {}
    for name in (lora.targets or names) if lora.rank else ():
        (layers, inputs, outputs), axes = (
            layer[f"layers.{name}"].shape,
            layer[f"layers.{name}"].axes,
        )
        std = (3 * inputs) ** -0.5  # the variance of PEFT's uniform initializer
        a = Parameter((layers, inputs, lora.rank), (*axes[:2], None), "matrix", std=std)
        b = Parameter((layers, lora.rank, outputs), (axes[0], None, axes[2]), "matrix")
        table |= {f"layers.{name}_lora_a": a, f"layers.{name}_lora_b": b}
    return table


def trained_table(model: ModelConfig, lora: LoraConfig) -> Table:
    """What the optimizer changes, and a checkpoint holds."""
    return adapter_table(model, lora) if lora.rank else parameter_table(model)


def _with_mup(table: Table, model: ModelConfig) -> Table:
    """muP (arXiv 2203.03466), with each multiplier folded into a weight that it stands beside.

    The decoder is then an ordinary one. A tied head's multiplier goes into the norm before it,
    and that of the attention scores into the queries, or into their norm if they have one.
    """
    widening = model.width / model.mup_base_width
    output = "final_norm" if model.tie_embeddings else "head"
    multipliers = dict.fromkeys((output, "layers.router"), 1 / widening)
    if not model.attention_scale:
        query = "layers.query" if model.qk_norm == "none" else "layers.query_norm"
        multipliers[query] = math.sqrt(_MUP_HEAD_DIM / model.head_dim)

    def scaled(path: str, one: Parameter) -> Parameter:
        by = multipliers.get(path.removesuffix("_bias"), 1.0)
        wider = widening if one.role in ("matrix", "expert") else 1.0
        mean = one.mean + by - 1 if one.role == "scale" else one.mean  # a gain of `by`, in any norm
        return replace(one, mean=mean, std=one.std * by / wider**0.5, multiplier=by, widening=wider)

    return {path: scaled(path, one) for path, one in table.items()}


def _layer(model: ModelConfig, mlp: str) -> Table:
    table: Table = {}
    for place, name in (("attention", model.attention_block), ("mlp", mlp)):
        own = BLOCKS[name](model) if name in BLOCKS else find("block", name, BLOCKS)[0](model)
        if twice := table.keys() & own.keys():
            raise InputError(f"both of a layer's blocks have a parameter {min(twice)}; rename one")
        before = _norm(f"{place}_norm", model) if model.norm_placement != "post" else {}
        after = _norm(f"{place}_out_norm", model) if model.norm_placement != "pre" else {}
        table |= before | own | after
    return table


def _attention(model: ModelConfig) -> Table:
    width, std, bias = model.width, model.init_std, model.qkv_bias
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    table = {
        **_linear("query", std, bias, width=width, heads=queries),
        **_linear("key", std, bias, width=width, heads=keys),
        **_linear("value", std, bias, width=width, heads=keys),
        **_linear(
            "attention_out", _residual_std(model), model.out_bias, heads=queries, width=width
        ),
    }
    if model.qk_norm != "none":
        table |= _norm("query_norm", model, queries if model.qk_norm == "full" else model.head_dim)
        table |= _norm("key_norm", model, keys if model.qk_norm == "full" else model.head_dim)
    return table


def _mlp(model: ModelConfig) -> Table:
    width, mlp, std, bias = model.width, model.mlp_width, model.init_std, model.mlp_bias
    return {
        **(_linear("gate", std, bias, width=width, mlp=mlp) if model.gated_mlp else {}),
        **_linear("up", std, bias, width=width, mlp=mlp),
        **_linear("down", _residual_std(model), bias, mlp=mlp, width=width),
    }


def _experts(model: ModelConfig) -> Table:
    shape, std = (model.width, model.experts), model.init_std
    table = {"router": Parameter(shape, ("width", None), "router", std=std)}
    plain = model.model_copy(update={"mlp_width": model.expert_width, "mlp_bias": False})
    for name, one in _mlp(plain).items():
        axes = ("experts", *("expert_width" if axis == "width" else axis for axis in one.axes))
        table[f"expert_{name}"] = Parameter(
            (model.experts, *one.shape), axes, "expert", std=one.std
        )
    if model.shared_experts:  # side by side, they are one wider MLP
        wide = plain.model_copy(update={"mlp_width": model.shared_experts * model.expert_width})
        table |= {f"shared_{name}": one for name, one in _mlp(wide).items()}
    return table


BLOCKS = {"attention": _attention, "mlp": _mlp, "experts": _experts}


def _residual_std(model: ModelConfig) -> float:
    """As in GPT-2: the residual stream sums 2 x layers branches, and should not grow with depth."""
    return model.init_std / math.sqrt(2 * model.layers)


def _linear(path: str, std: float, bias: bool, **sizes: int) -> Table:
    shape, axes = tuple(sizes.values()), tuple(sizes)
    table = {path: Parameter(shape, axes, "matrix", std=std)}
    if bias:
        table[f"{path}_bias"] = Parameter(shape[1:], axes[1:], "bias")
    return table


def _norm(path: str, model: ModelConfig, size: int | None = None) -> Table:
    shape = (size or model.width,)
    table = {path: Parameter(shape, (None,), "scale", mean=float(model.norm != "rmsnorm1p"))}
    if model.norm == "layernorm":
        table[f"{path}_bias"] = Parameter(shape, (None,), "bias")
    return table
