"""A config cut down to a size that is tested in seconds, with all that could be wrong left in."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from slicewise.checks.blocks import lone_blocks
from slicewise.families.request import Request
from slicewise.families.resolve import open_frozen
from slicewise.model.layer import Rows
from slicewise.parallel.devices import Device
from slicewise.parallel.mesh import count_slices, make_mesh
from slicewise.spec.axes import MESH_AXES, RULES, degree
from slicewise.spec.config import ComputeConfig, Config, DcnConfig, IciConfig, MeshConfig
from slicewise.spec.errors import InputError
from slicewise.spec.mesh import batch_shards, check_model, divisors, mesh_shape, stages
from slicewise.spec.model import ModelConfig
from slicewise.spec.objectives import OBJECTIVES
from slicewise.training.program import Program

Shape = Mapping[str, int]

# They differ, so that no transposed matrix fits by chance.
_WIDTH, _MLP_WIDTH, _EXPERT_WIDTH, _VOCABULARY = 128, 320, 192, 512
_BIGRAM_ROWS = 768
_SEQ_LEN = 128
_LAYERS = 4  # a model with no more keeps them all
_FEATURES = 2048  # of all heads together, past which a CPU takes too long


def laid_out(request: Request, devices: Sequence[Device]) -> tuple[Config, Shape, Shape | None]:
    """The config as `train` would run it here, and its mesh. Where that needs more devices than
    these, as much of it as they hold, and then the smallest mesh that the config allows."""

    def shape_of(config: Config) -> Shape:
        return mesh_shape(config, len(devices), count_slices(config.mesh, devices))

    try:
        config = request.laid_out(shape_of).running
        return config, shape_of(config), None
    except InputError:
        config = request.config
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
        if OBJECTIVES[config.objective.name].batches:  # which may hold any of the real tokens
            return small.model_copy(update={"vocab_size": model.vocab_size})
        return small

    sources = open_frozen(config, lambda model: check_model(model, shape, interleave))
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
    return Program(small, make_mesh(shape, devices), frozen)


def with_all_layers(small: ModelConfig, whole: ModelConfig) -> ModelConfig:
    keys = ("layers", "layer_kinds", "experts_every", "dense_layers", "window_pattern")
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
    tensor, group = shape["tensor"], model.heads // model.kv_heads
    features = group * model.head_dim  # of the queries that share a key head
    # With two key heads, a query can meet the wrong one.
    fewest = max(-(-_WIDTH // features), 2 if 2 * features <= _FEATURES else 1)
    kv_heads = _cut(model.kv_heads, fewest, tensor)
    shards = tensor * math.prod(shape[axis] for axis in RULES["width"])
    width = _cut(model.width, _WIDTH, math.lcm(_WIDTH, shards))
    vocab_size = _cut(model.vocab_size, _VOCABULARY, tensor)
    if model.vocab_size % tensor and not vocab_size % tensor:  # it is padded
        vocab_size += 1
    sizes = {
        "width": width,
        "heads": group * kv_heads,
        "kv_heads": kv_heads,
        "mlp_width": _cut(model.mlp_width, _MLP_WIDTH, math.lcm(64, tensor)),
        "expert_width": _cut(model.expert_width, _EXPERT_WIDTH, math.lcm(64, tensor)),
        "experts": _cut(
            model.experts, max(8, 2 * model.experts_per_token), 2 * degree(shape, "expert")
        ),
        "shared_experts": min(model.shared_experts, 2),
        "vocab_size": vocab_size,
        "bigram_rows": _cut(model.bigram_rows, _BIGRAM_ROWS, tensor),
        "window": min(model.window, max(seq_len // 4, 2)),
    }
    return model.model_copy(update=sizes)


def _cut(size: int, least: int, unit: int) -> int:
    unit = math.gcd(size, unit)
    return min(size, least + -least % unit)


def _shortened(model: ModelConfig, chunks: int) -> ModelConfig:
    """A layer of each kind and window, in every chunk of a pipeline; or two, if there are few."""
    layers = list(zip(model.kinds, model.windows, strict=True))
    kept, seen = [], Counter[Any]()
    copies = 2 if chunks == 1 and 2 * len(set(layers)) <= _LAYERS else 1
    for layer in layers:
        seen[layer] += 1
        if seen[layer] <= copies:
            kept.append(layer)
    kept *= chunks
    if chunks > 1 and model.kinds != model.kinds[: model.layers // chunks] * chunks:
        kept.insert(0, kept[0])  # so that these chunks differ too
    if model.layers <= max(len(kept), _LAYERS):
        return model
    sparse = [kind.mlp == "experts" for kind, _ in kept]
    pattern = {
        "layers": len(kept),
        "layer_kinds": tuple("+".join(kind).removesuffix("+experts") for kind, _ in kept),
        "experts_every": 1,
        "dense_layers": tuple(n for n, is_sparse in enumerate(sparse) if not is_sparse),
        "window_pattern": "".join("L" if window else "G" for _, window in kept),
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
    return Program(config, make_mesh(shape, program.mesh.local_devices[:1]), program.frozen_sources)


def in_float32(program: Program) -> Program:
    """Narrower types would hide a small fault in their rounding, and 8-bit scales depend on the
    tokens that share them. The kernels' checks and the step's test those."""
    wanted = program.config.compute.attention
    attention = "auto" if wanted == "cudnn" else wanted  # which takes no float32
    config = program.config.replace(
        "compute", dtype="float32", quantize="none", attention=attention
    )
    return Program(config, program.mesh, program.frozen_sources)
