"""The one table from logical axes to mesh axes."""

from collections.abc import Mapping, Sequence

# Outermost first. Only the `dcn_` axes cross slices.
MESH_AXES = ("dcn_data", "dcn_fsdp", "data", "fsdp", "tensor")

RULES: dict[str | None, tuple[str, ...]] = {
    # Weights
    "layers": (),
    "width": ("dcn_fsdp", "fsdp"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    # Activations
    "batch": ("dcn_data", "dcn_fsdp", "data", "fsdp"),
    "features": ("tensor",),
    None: (),
}


def mesh_axes(axis: str | None, size: int, mesh: Mapping[str, int]) -> tuple[str, ...]:
    """The mesh axes that split a dimension. One that doesn't divide it holds copies instead."""
    used: list[str] = []
    for name in reversed(RULES[axis]):
        degree = mesh.get(name, 1)
        if degree > 1 and size % degree == 0:
            used.insert(0, name)
            size //= degree
    return tuple(used)


def shard_shape(
    axes: Sequence[str | None], shape: Sequence[int], mesh: Mapping[str, int]
) -> tuple[int, ...]:
    """The part of an array that one device holds."""
    sizes = list(shape)
    for index, axis in enumerate(axes):
        for name in mesh_axes(axis, shape[index], mesh):
            sizes[index] //= mesh[name]
    return tuple(sizes)
