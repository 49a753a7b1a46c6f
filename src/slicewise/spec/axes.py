"""The one table from logical axes to mesh axes."""

from collections.abc import Mapping

# Outermost first. Only the `dcn_` axes cross slices.
MESH_AXES = (
    *("dcn_data", "dcn_fsdp", "dcn_pipeline"),
    *("pipeline", "data", "fsdp", "expert", "context", "tensor"),
)

# Along these, devices can each work on their own rows through a whole step before they exchange.
REPLICA_AXES = ("dcn_data", "dcn_fsdp", "data")

_EXAMPLES = (*REPLICA_AXES, "fsdp", "expert")
_STAGES = ("dcn_pipeline", "pipeline")

RULES: dict[str | None, tuple[str, ...]] = {
    # Weights. With `dcn_fsdp` last, a gather over DCN alone leaves whole ICI shards.
    "layers": _STAGES,
    "width": ("fsdp", "expert", "context", "dcn_fsdp"),
    "experts": ("expert",),
    "expert_width": ("fsdp", "context", "dcn_fsdp"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    # Activations. In the decoder, a sequence's stripes are rows too. Before and after a pipeline,
    # its stages share the rows.
    "examples": _EXAMPLES,
    "batch": (*_EXAMPLES, "context", *_STAGES),
    "features": ("tensor",),
    "tokens": ("tensor",),  # of a sequence, where a token's features are needed whole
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
