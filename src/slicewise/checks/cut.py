"""A config cut down to a size that is tested in seconds, with all that could be wrong left in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from slicewise.checks.blocks import lone_blocks
from slicewise.intake.request import Request
from slicewise.intake.resolve import open_frozen
from slicewise.model.layer import Rows
from slicewise.parallel.devices import Device
from slicewise.parallel.mesh import count_slices, make_mesh
from slicewise.spec.axes import MESH_AXES, RULES, degree
from slicewise.spec.config import ComputeConfig, Config, DcnConfig, IciConfig, MeshConfig
from slicewise.spec.errors import InputError
from slicewise.spec.mesh import batch_shards, check_model, divisors, mesh_shape, stages
from slicewise.spec.model import BlockOptions, ModelConfig
from slicewise.spec.objectives import class_of
from slicewise.training.program import Program

Shape = Mapping[str, int]

# They differ, so that no transposed matrix fits by chance.
_WIDTH, _VOCABULARY, _BIGRAM_ROWS = 128, 512, 768
_INNER = {"mlp_width": 320, "expert_width": 192, "shared_width": 256, "shared_kv_mlp_width": 384}
_INNER |= {"latent_rank": 64, "query_rank": 192, "layer_embedding_width": 64}
_SEQ_LEN = 128
_LAYERS = 4  # a model with no more keeps them all
_FEATURES = 2048  # of all heads together, past which a CPU takes too long


def laid_out(request: Request, devices: Sequence[Device]) -> tuple[Config, Shape, Shape | None]:
    """The config as `train` would run it here, and its mesh. Where that needs more devices than
    these, as much of it as they hold, and then the smallest mesh that the config allows."""

    def shape_of(config: Config) -> Shape:
        config = config.at(request.done + 1)
        return mesh_shape(config, len(devices), count_slices(config.mesh, devices))

    try:
        config = request.laid_out(shape_of).running
        return config.at(request.done + 1), shape_of(config), None
    except InputError:
        config = request.config.at(request.done + 1)
        ici, dcn = (
            abs(math.prod(one.model_dump().values())) for one in (config.mesh.ici, config.mesh.dcn)
        )
        slices = config.mesh.slices or dcn
        if ici * slices <= len(devices):
            raise
    wanted = mesh_shape(config, ici * slices, slices)
    return config, _shrunk(wanted, devices), wanted


def cut_program(config: Config, shape: Shape, devices: Sequence[Device]) -> Program:
    count, context, interleave = stages(shape), degree(shape, "context"), config.compute.interleave
    seq_len = min(config.data.seq_len, context * max(-(-_SEQ_LEN // context), 16))
    accumulate, chunks = min(config.optim.accumulate, 2), min(interleave, 2)
    microbatches = min(config.compute.microbatches or count, count) if count > 1 else None
    # Two rows at a time on a device, so that examples which interact have the chance to.
    batch_size = batch_shards(shape) * accumulate * max(microbatches or 1, 2)

    def cut(model: ModelConfig) -> ModelConfig:
        small = _shortened(_narrowed(model, shape, seq_len), count * chunks if count > 1 else 1)
        # A plugin may take the width for that of all heads together, where it is so.
        features = small.heads * small.head_dim
        square = model.width == model.heads * model.head_dim and features <= _FEATURES
        if square and features != small.width and not _plugins_take(small, seq_len, devices):
            small = small.model_copy(update={"width": features})
        if class_of(config, "batches"):  # which may hold any of the real tokens
            return small.model_copy(update={"vocab_size": model.vocab_size})
        return small

    sources = open_frozen(config, lambda model: check_model(model, shape, interleave), False)
    # A program asks a source only for its shape, until its weights are read, and these never are.
    frozen: Any = {n: one and SimpleNamespace(model=cut(one.model)) for n, one in sources.items()}
    small = (
        config.model_copy(update={"model": cut(config.model), "mesh": _mesh_config(shape)})
        .replace(
            "data", seq_len=seq_len, batch_size=batch_size, start_batch_size=None, ramp_steps=0
        )
        .replace("optim", accumulate=accumulate)
        .replace("compute", microbatches=microbatches, interleave=chunks, executable=None)
    )
    program = Program(small, make_mesh(shape, devices), frozen)
    # One device takes the same batches, an example at a time.
    return replace(program, fixed_packing=program.packing._replace(together=1))


def with_all_layers(small: ModelConfig, whole: ModelConfig) -> ModelConfig:
    keys = (
        *("layers", "layer_kinds", "experts_every", "dense_layers"),
        *("window_pattern", "rope_pattern", "shared_kv_layers"),
    )
    return small.model_copy(update={key: getattr(whole, key) for key in keys})


def _plugins_take(model: ModelConfig, seq_len: int, devices: Sequence[Device]) -> bool:
    mesh = make_mesh(dict.fromkeys(MESH_AXES, 1), devices[:1]).abstract_mesh
    compute = ComputeConfig(dtype="float32", attention="reference")
    x, ids = np.zeros((2, seq_len, model.width), np.float32), np.zeros((2, seq_len), np.int32)
    rows: Any = ids, ids, ids > 0
    try:
        for block in lone_blocks(model, compute):
            if block.is_plugin:
                setting = jax.eval_shape(lambda block=block: block.settings()[0])
                with jax.sharding.use_abstract_mesh(mesh):
                    jax.eval_shape(block.__call__, setting, x, Rows(*rows))
    except Exception:  # which the checks will meet and report, if the width was not the cause
        return False
    return True


def _narrowed(model: ModelConfig, shape: Shape, seq_len: int) -> ModelConfig:
    """Each size still divides over the mesh axes that it did."""
    tensor = shape["tensor"]
    shards = tensor * math.prod(shape[axis] for axis in RULES["width"])
    vocab_size = _cut(model.vocab_size, _VOCABULARY, tensor)
    if model.vocab_size % tensor and not vocab_size % tensor:  # it is padded
        vocab_size += 1
    # A token has a choice among the experts of its groups.
    in_group = -(-model.experts_per_token // model.groups_per_token) + 1
    experts = max(8, 2 * model.experts_per_token, model.expert_groups * in_group)
    unit = math.lcm(2 * degree(shape, "expert"), model.expert_groups)
    sizes = {
        **{key: _cut(getattr(model, key), n, math.lcm(64, tensor)) for key, n in _INNER.items()},
        **_fewer_heads(model, tensor),
        **_nearer(model, max(seq_len // 4, 2)),
        "width": _cut(model.width, _WIDTH, math.lcm(_WIDTH, shards)),
        "experts": _cut(model.experts, experts, unit),
        "shared_experts": min(model.shared_experts, 2),
        "mtp_layers": min(model.mtp_layers, 2),
        "vocab_size": vocab_size,
        "bigram_rows": _cut(model.bigram_rows, _BIGRAM_ROWS, tensor),
    }
    return model.model_copy(update=sizes)


def _fewer_heads(model: ModelConfig, tensor: int) -> dict[str, Any]:
    """Each kind of key head is still shared by as many heads."""

    def fewer(counts: dict[str, int], head_dim: int) -> dict[str, int]:
        groups = math.gcd(*counts.values())
        features = max(counts.values()) // groups * head_dim  # of the heads in one group
        # With two key heads, a query can meet the wrong one.
        fewest = max(-(-_WIDTH // features), 2 if 2 * features <= _FEATURES else 1)
        return {key: n // groups * _cut(groups, fewest, tensor) for key, n in counts.items()}

    counts = model.model_dump(include={"heads", "kv_heads", "global_kv_heads"}, exclude_none=True)
    keys: dict[str, Any] = fewer(counts, model.head_dim)
    if own := (options := model.options.model_dump()).get("deltanet"):
        own |= fewer({key: own[key] for key in ("key_heads", "value_heads")}, own["value_dim"])
        keys["options"] = BlockOptions(**options)
    return keys


def _nearer(model: ModelConfig, distance: int) -> dict[str, Any]:
    """What starts only far into a document starts within a short row."""
    period = min(model.query_temperature.period, distance)
    keys = {
        "window": min(model.window, distance),
        "query_temperature": model.query_temperature.model_copy(update={"period": period}),
    }
    for key in ("rope_scaling", "local_rope_scaling"):
        if (scaling := getattr(model, key)).follows_length:
            context = min(scaling.original_positions, distance)
            keys[key] = scaling.model_copy(update={"original_positions": context})
    return keys


def _cut(size: int, least: int, unit: int) -> int:
    unit = math.gcd(size, unit)
    return min(size, least + -least % unit)


def _shortened(model: ModelConfig, chunks: int) -> ModelConfig:
    """A layer of each kind, window and RoPE in every chunk of a pipeline; or two, if few differ."""
    layers = list(zip(model.kinds, model.windows, model.rotates, strict=True))
    copies = 2 if chunks == 1 and 2 * len(set(layers)) <= _LAYERS else 1
    kept = [n for n, layer in enumerate(layers) if layers[:n].count(layer) < copies] * chunks
    if chunks > 1 and model.kinds != model.kinds[: model.layers // chunks] * chunks:
        kept.insert(0, kept[0])  # so that these chunks differ too
    if model.layers <= max(len(kept), _LAYERS):
        return model
    pattern = {
        "layers": len(kept),
        "layer_kinds": tuple("+".join(model.named_kinds[n]) for n in kept),
        "experts_every": 1,
        "dense_layers": tuple(i for i, n in enumerate(kept) if n not in model.sparse_layers),
        "window_pattern": "".join("L" if model.windows[n] else "G" for n in kept),
        "rope_pattern": "".join("R" if model.rotates[n] else "N" for n in kept),
        "shared_kv_layers": sum(n >= model.layers - model.shared_kv_layers for n in kept),
    }
    return model.model_copy(update=pattern)


def _shrunk(wanted: Shape, devices: Sequence[Device]) -> Shape:
    """First as many of its axes as fit, and then as much of each."""
    shape, slices = dict.fromkeys(MESH_AXES, 1), count_slices(MeshConfig(), devices)
    dcn = [axis for axis in MESH_AXES if axis.startswith("dcn_")]
    ici = [axis for axis in MESH_AXES if axis not in dcn]
    networks = [(ici, len(devices) // slices, "fsdp"), (dcn, slices, "dcn_data")]
    if devices[0].platform == "cpu" and slices == 1:  # simulated devices can be cut into slices
        networks = [(dcn + ici, len(devices), "fsdp")]
    for axes, left, rest in networks:
        for whole in (False, True):
            for axis in reversed(axes):
                common = math.gcd(wanted[axis] // shape[axis], left)
                factor = common if whole or common == 1 else divisors(common)[1]
                shape[axis], left = shape[axis] * factor, left // factor
        shape[rest] *= left
    return shape


def _mesh_config(shape: Shape) -> MeshConfig:
    ici = {axis: n for axis, n in shape.items() if not axis.startswith("dcn_")}
    dcn = {axis.removeprefix("dcn_"): n for axis, n in shape.items() if axis not in ici}
    return MeshConfig(slices=math.prod(dcn.values()), ici=IciConfig(**ici), dcn=DcnConfig(**dcn))


def on_one_device(program: Program) -> Program:
    """On this host's first device, with each example as a microbatch of its own."""
    shape, config = dict.fromkeys(MESH_AXES, 1), program.config
    config = config.model_copy(update={"mesh": _mesh_config(shape)})
    config = config.replace("optim", accumulate=config.data.batch_size)
    config = config.replace("compute", microbatches=None, interleave=1)
    return replace(program, config=config, mesh=make_mesh(shape, program.mesh.local_devices[:1]))


def in_float32(program: Program) -> Program:
    """Narrower types would hide a small fault in their rounding, and 8-bit scales depend on the
    tokens that share them. The kernels' checks and the step's test those."""
    wanted = program.config.compute.attention
    attention = "auto" if wanted == "cudnn" else wanted  # which takes no float32
    config = program.config.replace(
        "compute", dtype="float32", quantize="none", attention=attention
    )
    return replace(program, config=config)
