"""The one table from logical axes to mesh axes."""

from collections.abc import Mapping

# Outermost first. Only the `dcn_` axes cross slices.
MESH_AXES = ("dcn_data", "dcn_fsdp", "data", "fsdp", "tensor")

# Along these, devices can each work on their own rows through a whole step before they exchange.
REPLICA_AXES = ("dcn_data", "dcn_fsdp", "data")

RULES: dict[str | None, tuple[str, ...]] = {
    # Weights
    "layers": (),
    "width": ("fsdp", "dcn_fsdp"),  # in this order, a gather over DCN alone leaves whole ICI shards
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
    for name in RULES[axis]:
        degree = mesh.get(name, 1)
        if degree > 1 and size % degree == 0:
            used.append(name)
            size //= degree
    return tuple(used)
