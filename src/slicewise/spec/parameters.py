"""The parameter table: every weight's path, shape, logical axes, initializer and role."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from slicewise.spec.config import ModelConfig


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # logical; `spec.axes` lays them on the mesh
    role: Literal["embedding", "matrix", "head", "scale", "bias"]
    mean: float = 0.0  # the initializer is normal, or constant where `std` is 0
    std: float = 0.0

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
    for path, one in _layer(model).items():
        stacked = replace(one, shape=(model.layers, *one.shape), axes=("layers", *one.axes))
        table[f"layers.{path}"] = stacked
    table |= _norm("final_norm", model)
    if not model.tie_embeddings:
        table["head"] = replace(vocabulary, role="head")
    return table


def parameter_count(model: ModelConfig) -> int:
    return sum(parameter.size for parameter in parameter_table(model).values())


def _layer(model: ModelConfig) -> Table:
    def linear(path: str, std: float, **sizes: int) -> Table:
        shape, axes = tuple(sizes.values()), tuple(sizes)
        table = {path: Parameter(shape, axes, "matrix", std=std)}
        if model.bias:
            table[f"{path}_bias"] = Parameter(shape[1:], axes[1:], "bias")
        return table

    width, mlp, std = model.width, model.mlp_width, model.init_std
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    # As in GPT-2: the residual stream sums 2 x layers branches, and should not grow with depth.
    residual_std = std / math.sqrt(2 * model.layers)
    return {
        **_norm("attention_norm", model),
        **linear("query", std, width=width, heads=queries),
        **linear("key", std, width=width, heads=keys),
        **linear("value", std, width=width, heads=keys),
        **linear("attention_out", residual_std, heads=queries, width=width),
        **_norm("mlp_norm", model),
        **(linear("gate", std, width=width, mlp=mlp) if model.gated_mlp else {}),
        **linear("up", std, width=width, mlp=mlp),
        **linear("down", residual_std, mlp=mlp, width=width),
    }


def _norm(path: str, model: ModelConfig) -> Table:
    table = {path: Parameter((model.width,), (None,), "scale", mean=1.0)}
    if model.norm == "layernorm":
        table[f"{path}_bias"] = Parameter((model.width,), (None,), "bias")
    return table
