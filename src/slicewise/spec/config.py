"""Every config key: its type, its range and its default."""

import bisect
import math
import re
from decimal import Decimal, InvalidOperation
from itertools import cycle, islice, pairwise
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from slicewise.spec import limits
from slicewise.spec.presets import PRESETS


def _whole_number(value: Any) -> Any:
    """Read `2e9` and `1_000` as the integers that they are."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
            if number.is_finite() and number.adjusted() < 30 and number == int(number):
                return int(number)
        except InvalidOperation:
            pass
    return value


def _choice(value: Any) -> Any:
    spellings = {"bf16": "bfloat16", "fp32": "float32", "f32": "float32"}
    if isinstance(value, str):
        return spellings.get(value.strip().lower(), value.strip().lower())
    return value


def _degree(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("must be 1 or more, or -1 for the devices that are left")
    return value


def _source(value: Any) -> Any:
    """Check a data source as a whole, where pydantic would report each type of the union."""
    if isinstance(value, dict) and value:
        return {path: _weight(path, weight) for path, weight in value.items()}
    paths = value if isinstance(value, list) else [value]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise ValueError("must be a path, a list [a, b] or a mixture {a: 0.7, b: 0.3}")
    return value


def _weight(path: str, weight: Any) -> float:
    try:
        if 0 < float(weight) < math.inf:
            return float(weight)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"needs a positive weight for {path}, as in {{a.txt: 0.7, b.txt: 0.3}}")


Whole = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Degree = Annotated[int, AfterValidator(_degree)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Source = Annotated[str | list[str] | dict[str, float], BeforeValidator(_source)]
AnyCase = BeforeValidator(_choice)


class Section(BaseModel):
    """Frozen, so that a section can be a static argument of a compiled function."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RunConfig(Section):
    dir: Text | None = None
    steps: Count | None = None
    tokens: Count | None = None
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    flops_convention: Annotated[Literal["causal", "palm"], AnyCase] = "causal"
    mllog: bool = False
    wandb: Text | None = None

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.tokens:
            raise ValueError("run.steps and run.tokens both set the run's length; give one")
        return self


def _default_mlp_width(model: dict[str, Any]) -> int:
    # A gated MLP has three matrices, not two: 8/3 of the width gives it the same size.
    if model["gated_mlp"]:
        return 64 * math.ceil(model["width"] * 8 / 3 / 64)
    return 4 * int(model["width"])


class RopeScaling(Section):
    """Frequencies that turn `slow_turns` times or fewer over `original_positions` are divided by
    `factor`. Those that turn `fast_turns` times or more are kept. `linear` divides them all."""

    type: Annotated[Literal["none", "linear", "llama3", "yarn"], AnyCase] = "none"
    factor: Positive = 1.0
    original_positions: Count = 8192
    slow_turns: Positive = 1.0
    fast_turns: Positive = Field(default_factory=lambda s: 32.0 if s["type"] == "yarn" else 4.0)
    truncate: bool = True
    attention_factor: Positive = Field(
        default_factory=lambda s: yarn_magnitude(s["factor"]) if s["type"] == "yarn" else 1.0
    )


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _listed(value: Any) -> Any:
    """`[a, b]` or `a,b`, as typed on a command line."""
    return re.findall(r"[^\s,\[\]]+", str(value)) if isinstance(value, str | int) else value


def _pattern(value: str) -> str:
    if not value or set(value.upper()) - {"L", "G"}:
        raise ValueError("must be letters for local and global layers, such as LLG")
    return value.upper()


class ModelConfig(Section):
    preset: Annotated[str | None, AnyCase] = None
    load: Text | None = None
    layers: Annotated[Count, Field(le=limits.LAYERS)] = 4
    width: Count = 128
    heads: Count = 4
    kv_heads: Count = Field(default_factory=lambda model: model["heads"])
    head_dim: Count = Field(default_factory=lambda model: model["width"] // model["heads"])
    gated_mlp: bool = True
    mlp_width: Count = Field(default_factory=_default_mlp_width)
    experts: Whole = 0
    experts_per_token: Count = Field(default_factory=lambda model: min(model["experts"] or 2, 2))
    expert_width: Count = Field(default_factory=lambda model: model["mlp_width"])
    shared_experts: Whole = 0
    experts_every: Count = 1
    dense_layers: Annotated[tuple[Whole, ...], BeforeValidator(_listed)] = ()
    normalize_gates: bool = True
    balance_loss: NonNegative = 0.01
    router_z_loss: NonNegative = 0.001
    activation: Annotated[Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"], AnyCase] = "silu"
    norm: Annotated[Literal["rmsnorm", "rmsnorm1p", "layernorm"], AnyCase] = "rmsnorm"
    norm_placement: Annotated[Literal["pre", "post", "both"], AnyCase] = "pre"
    qk_norm: Annotated[Literal["none", "head", "full"], AnyCase] = "none"
    norm_eps: Positive = 1e-5
    positions: Annotated[Literal["rope", "learned"], AnyCase] = "rope"
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling = RopeScaling()
    max_positions: Count = 2048
    window: Whole = 0
    window_pattern: Annotated[str, AfterValidator(_pattern)] = "L"
    local_rope_theta: Positive | None = None
    local_rope_scaling: RopeScaling = RopeScaling()
    attention_scale: Positive | None = None
    scale_attention_by_depth: bool = False
    attention_softcap: NonNegative = 0.0
    logit_softcap: NonNegative = 0.0
    scale_embeddings: bool = False
    bias: bool = False
    qkv_bias: bool = Field(default_factory=lambda model: model["bias"])
    out_bias: bool = Field(default_factory=lambda model: model["bias"])
    mlp_bias: bool = Field(default_factory=lambda model: model["bias"])
    attention_block: Annotated[Text, AnyCase] = "attention"
    mlp_block: Annotated[Text, AnyCase] = "mlp"
    vocab_size: Count = 257  # the `bytes` tokenizer's; another tokenizer brings its own
    tie_embeddings: bool = False
    mup_base_width: Whole = 0
    init_std: Positive = Field(
        default_factory=lambda model: math.sqrt(0.4 / (model["mup_base_width"] or model["width"]))
    )
    z_loss: NonNegative = 0.0

    @property
    def name(self) -> str:
        loaded = self.load and PurePath(self.load.partition("@")[0]).name
        return loaded or self.preset or f"decoder-{self.layers}x{self.width}"

    @property
    def windows(self) -> tuple[int, ...]:
        """For each layer, how many tokens a token sees, itself included; 0 for all before it."""
        letters = islice(cycle(self.window_pattern), self.layers)
        return tuple(self.window * (letter == "L") for letter in letters)

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        chosen = range(
            self.experts_every - 1, self.layers if self.experts else 0, self.experts_every
        )
        return tuple(layer for layer in chosen if layer not in self.dense_layers)

    def rope(self, local: bool) -> tuple[float, RopeScaling]:
        if local and self.local_rope_theta:
            return self.local_rope_theta, self.local_rope_scaling
        return self.rope_theta, self.rope_scaling

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("preset") is None:
            return keys
        name = _choice(str(keys["preset"]))
        if name not in PRESETS:
            raise ValueError(f"model.preset={name} is unknown; use one of {', '.join(PRESETS)}")
        return PRESETS[name] | keys

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if "head_dim" not in self.model_fields_set and self.width % self.heads:
            raise ValueError(
                f"model.width={self.width} does not divide into model.heads={self.heads}; "
                "change one of them, or set model.head_dim"
            )
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide into groups for "
                f"model.kv_heads={self.kv_heads}; use a divisor of {self.heads}"
            )
        if self.positions == "rope" and self.head_dim % 2:
            raise ValueError(f"RoPE rotates pairs, so model.head_dim={self.head_dim} must be even")
        if self.experts and self.experts_per_token > self.experts:
            raise ValueError(
                f"model.experts_per_token={self.experts_per_token} is more than "
                f"model.experts={self.experts}; lower it"
            )
        if "experts" in (self.attention_block, self.mlp_block):
            raise ValueError("experts are not chosen as a block; set model.experts")
        if self.shared_experts and not self.experts:
            raise ValueError("model.shared_experts stand beside routed ones; set model.experts")
        if self.local_rope_scaling.type != "none" and not self.local_rope_theta:
            raise ValueError("model.local_rope_scaling needs model.local_rope_theta")
        return self


class DataConfig(Section):
    train: Source = "stdlib"
    eval: Source | None = None
    tokenizer: Text = "bytes"
    chat_template: Text | None = None
    prompt_field: Text | None = None
    field: Text = Field(
        default_factory=lambda data: "completion" if data["prompt_field"] else "text"
    )
    seq_len: Count = 128
    batch_size: Count = 16
    start_batch_size: Count | None = None
    ramp_steps: Whole = 0
    cache: Text | None = None

    @property
    def ramp(self) -> list[tuple[int, int]]:
        """Each batch size, with the steps before it. It doubles at even intervals."""
        sizes = [self.start_batch_size or self.batch_size]
        while sizes[-1] < self.batch_size:
            sizes.append(min(2 * sizes[-1], self.batch_size))
        stages = max(len(sizes) - 1, 1)
        return [(self.ramp_steps * index // stages, size) for index, size in enumerate(sizes)]

    def examples_by(self, step: int) -> int:
        """In all steps up to this one."""
        growth = (
            (before, size - last) for (_, last), (before, size) in pairwise([(0, 0), *self.ramp])
        )
        return sum(max(step - before, 0) * more for before, more in growth)

    def batch_size_at(self, step: int) -> int:
        return self.examples_by(step) - self.examples_by(step - 1)

    @model_validator(mode="after")
    def _ramp_grows(self) -> Self:
        if bool(self.start_batch_size) != bool(self.ramp_steps):
            raise ValueError("a batch ramp needs both data.start_batch_size and data.ramp_steps")
        if (self.start_batch_size or 0) > self.batch_size:
            raise ValueError(
                f"data.start_batch_size={self.start_batch_size} is above "
                f"data.batch_size={self.batch_size}, which the ramp grows to; lower it"
            )
        return self


OPTIMIZERS = ("adamw", "muon", "sgd")


class OptimConfig(Section):
    name: Annotated[Text, AnyCase] = "adamw"
    lr: Positive = 3e-3  # where unset, `load_config` scales it to the model's width
    warmup_steps: Whole = 0  # where unset, `load_config` scales it to the run's length
    warmup_from_zero: bool = False
    schedule: Annotated[Literal["cosine", "linear", "constant", "wsd"], AnyCase] = "cosine"
    schedule_steps: Count | None = None
    final_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    decay_fraction: Annotated[float, Field(ge=0, le=1)] = 0.2
    weight_decay: NonNegative = 0.1
    decay_all: bool = False
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    eps: Positive = 1e-8
    momentum: Decay = Field(default_factory=lambda optim: 0.95 if optim["name"] == "muon" else 0.0)
    clip_norm: NonNegative = 1.0
    accumulate: Count = 1
    noise_scale: bool = False


def _targets(value: Any) -> Any:
    """PEFT's names for them are understood too."""
    short = {"q": "query", "k": "key", "v": "value", "o": "attention_out"}
    names = (str(name).lower().removesuffix("_proj") for name in _listed(value) or ())
    return tuple(sorted({short.get(name, name) for name in names} - {"all", "all-linear"}))


class LoraConfig(Section):
    rank: Whole = 0
    alpha: Positive | None = None
    targets: Annotated[tuple[str, ...], BeforeValidator(_targets)] = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class Degrees(Section):
    """The mesh axes on one network. One of them may be -1, and takes the devices that are left."""

    @model_validator(mode="before")
    @classmethod
    def _default_gives_way(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and any(str(degree) == "-1" for degree in keys.values()):
            return dict.fromkeys(cls.model_fields, 1) | keys
        return keys


class IciConfig(Degrees):
    data: Degree = 1
    fsdp: Degree = -1
    pipeline: Degree = 1
    expert: Degree = 1
    context: Degree = 1
    tensor: Degree = 1


class DcnConfig(Degrees):
    data: Degree = -1
    fsdp: Degree = 1
    pipeline: Degree = 1


class MeshConfig(Section):
    slices: Count | None = None
    ici: IciConfig = IciConfig()
    dcn: DcnConfig = DcnConfig()


_Remat = Literal["matmuls", "attention", "qkv", "full"]
_OffloadedRemat = Literal[
    "matmuls_offloaded", "attention_offloaded", "qkv_offloaded", "full_offloaded"
]


def _quantization(value: Any) -> Any:
    return _choice(value or "none")  # `none` is also how a key is unset


class ComputeConfig(Section):
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], AnyCase] = "auto"
    quantize: Annotated[Literal["none", "int8", "fp8"], BeforeValidator(_quantization)] = "none"
    remat: Annotated[Literal["none", _Remat, _OffloadedRemat], AnyCase] = "matmuls"
    offload_optimizer: bool = False
    microbatches: Count | None = None
    interleave: Count = 1
    attention: Annotated[Literal["auto", "blocked", "splash", "cudnn", "reference"], AnyCase] = (
        "auto"
    )
    executable: Text | None = None

    @property
    def precision(self) -> str:
        """Of the layers' matmuls."""
        return self.dtype if self.quantize == "none" else self.quantize


class ProfileConfig(Section):
    start: Whole = 0
    steps: Count = 3


class DilocoConfig(Section):
    sync_every: Whole = 0
    lr: Positive = 0.8
    momentum: Decay = 0.5


class EvalConfig(Section):
    every: Whole = 1000  # where unset, `load_config` shortens it to watch for a target
    target_loss: Positive | None = None


class CheckpointConfig(Section):
    every: Whole = 1000
    seconds: NonNegative = 1800.0
    keep: Count = 3
    keep_every: Whole = 0


class FaultsConfig(Section):
    bad_steps: Count = 5
    spikes: Annotated[Literal["ignore", "skip", "rollback"], AnyCase] = "ignore"
    spike_sigmas: Positive = 6.0
    checksum_every: Whole | None = None
    replay_every: Whole = 0
    hang_seconds: NonNegative | None = None


class Config(Section):
    version: Count = 1
    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    lora: LoraConfig = LoraConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    diloco: DilocoConfig = DilocoConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    faults: FaultsConfig = FaultsConfig()
    profile: ProfileConfig = ProfileConfig()

    @property
    def tokens_per_step(self) -> int:
        """After any ramp."""
        return self.data.batch_size * self.data.seq_len

    @property
    def steps(self) -> int:
        if self.run.tokens:
            most = self.data.ramp_steps + self.run.tokens // self.tokens_per_step + 1
            return bisect.bisect_left(range(most), self.run.tokens, key=self.tokens_by)
        return self.run.steps or 240

    def tokens_by(self, step: int) -> int:
        return self.data.examples_by(step) * self.data.seq_len

    @property
    def context(self) -> int:
        """The most tokens that the model has learnt to see at once."""
        return max(self.data.seq_len, self.model.max_positions if self.model.load else 0)

    def replace(self, section: str, **keys: Any) -> Self:
        """A copy with derived values put into one section."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.version > 1:
            raise ValueError(f"this config has version {self.version}; upgrade Slicewise to use it")
        if self.model.mup_base_width and self.optim.name == "sgd":
            raise ValueError("model.mup_base_width has no rates for sgd; use adamw or muon")
        if self.model.positions == "learned" and self.data.seq_len > self.model.max_positions:
            raise ValueError(
                f"data.seq_len={self.data.seq_len} is past the model's "
                f"{self.model.max_positions} learned positions; raise model.max_positions"
            )
        return self
