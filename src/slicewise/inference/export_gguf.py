"""Any MODEL that llama.cpp can compute, as one GGUF file, written a tensor at a time."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType, LlamaFileType

from slicewise.data.chat import turn_end
from slicewise.data.progress import Progress
from slicewise.data.tokenizer import load_tokenizer
from slicewise.data.tokenizer_gguf import vocabulary
from slicewise.families.llama_cpp import TENSOR_NAMES, Architecture, choose_architecture
from slicewise.families.source import Source, open_source, stop_tokens
from slicewise.families.tower import describe_tower
from slicewise.files.paths import locate
from slicewise.inference.export_draft import export_draft
from slicewise.inference.export_weights import converted, planned_tensors, published_dtype
from slicewise.model.rope import frequencies
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import precision_name
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import parameter_count, parameter_table
from slicewise.spec.positions import RopeScaling

_TYPES = {
    "float32": (Kind.F32, LlamaFileType.ALL_F32),
    "bfloat16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "float16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_SPELLINGS = {"f32": "float32", "f16": "float16", "int8": "q8_0", "q8": "q8_0"}
_FLOATS: dict[Kind, Any] = {Kind.F32: np.float32, Kind.BF16: jnp.bfloat16, Kind.F16: np.float16}
_Q8_BLOCK = gguf.GGML_QUANT_SIZES[Kind.Q8_0][0]


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: Kind
    pieces: Iterable[np.ndarray]  # in float32: the whole, or an expert at a time


def export_gguf(name: str, target: str, dtype: str | None, progress: Progress) -> dict[str, Any]:
    asked = precision_name(dtype or "")
    if (asked := _SPELLINGS.get(asked, asked)) and asked not in _TYPES:
        raise InputError(
            f"--dtype {dtype} should be one of {', '.join(_TYPES)}; "
            "llama.cpp's llama-quantize makes other types from the file"
        )
    with export_draft(target, is_folder=False) as draft:
        source = open_source(name)
        model, dtype = source.model, asked or published_dtype(source)
        family = source.origin.get("config", {}).get("model_type") or model.name
        architecture, context = choose_architecture(model, source.context, family)
        words, notes = _vocabulary(source)
        kind, file_type = _TYPES[dtype]
        metadata = {
            "general.name": Path(source.name.partition("@")[0]).resolve().name,
            "general.file_type": int(file_type),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"{architecture.name}.{key}": x for key, x in architecture.metadata.items()},
            **{f"tokenizer.{key}": value for key, value in words.items()},
        }
        tensors = _tensors(source, architecture, kind)
        _write(draft, architecture.name, metadata, tensors, progress)
    if context < source.context:
        notes.append(
            f"llama.cpp's {architecture.name} has no window, so the file's context is the "
            f"window's {context:,} tokens, and not {source.context:,}"
        )
    if kind == Kind.Q8_0 and (wide := sum(one.kind == Kind.F16 for one in tensors.values())):
        notes.append(f"{wide} matrices are in float16, as their rows don't divide by {_Q8_BLOCK}")
    if describe_tower(source):
        notes.append("This is the text model alone, without its tower")
    about = {"family": architecture.name, "dtype": dtype, "parameters": parameter_count(model)}
    return {"file": str(locate(target)), **about, "context": context, "notes": notes}


def _vocabulary(source: Source) -> tuple[dict[str, Any], list[str]]:
    if not source.tokenizer:
        raise InputError(f"{source.name} has no tokenizer; put a tokenizer.json in it")
    tokenizer = load_tokenizer(source.tokenizer).portable
    ends = turn_end(tokenizer) + stop_tokens(source)
    return vocabulary(tokenizer, source.model.vocab_size, ends)


def _tensors(source: Source, architecture: Architecture, kind: Kind) -> dict[str, _Tensor]:
    model, table = source.model, parameter_table(source.model)
    planned = planned_tensors(source, TENSOR_NAMES, np.dtype(np.float32), asked=True)

    def pieces(name: str, path: str) -> Iterator[np.ndarray]:
        own = table[path].name.removesuffix("_bias")
        for piece in planned[name].pieces:
            if architecture.interleaved and own in ("query", "key"):
                halves = piece.reshape(-1, 2, model.head_dim // 2, *piece.shape[1:])
                piece = halves.swapaxes(1, 2).reshape(piece.shape)
            yield piece + 1 if model.norm == "rmsnorm1p" and table[path].role == "scale" else piece

    tensors = {}
    for one in TENSOR_NAMES.tensors(model):
        own = Kind.F16 if kind == Kind.Q8_0 and one.shape[-1] % _Q8_BLOCK else kind
        if len(one.shape) == 1 or table[one.paths[0]].role == "router":
            own = Kind.F32
        tensors[one.name] = _Tensor(one.shape, own, pieces(one.name, one.paths[0]))
    if model.rope_scaling.type == "llama3":
        slowing = _slowing(model)
        tensors["rope_freqs.weight"] = _Tensor(slowing.shape, Kind.F32, [slowing])
    return tensors


def _slowing(model: ModelConfig) -> np.ndarray:
    """What each of RoPE's frequencies is divided by."""
    size, theta = model.head_dim, model.rope_theta
    return frequencies(size, theta, RopeScaling()) / frequencies(size, theta, model.rope_scaling)


def _write(
    file: Path,
    architecture: str,
    metadata: dict[str, Any],
    tensors: dict[str, _Tensor],
    progress: Progress,
) -> None:
    with closing(gguf.GGUFWriter(file, architecture)) as writer:
        for key, value in metadata.items():
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, one in tensors.items():
            shape = gguf.quant_shape_to_byte_shape(one.shape, one.kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), one.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Exporting", len(tensors)) as advance:
            for done, (name, one) in enumerate(tensors.items(), 1):
                parts = [_encoded(name, piece, one.kind) for piece in one.pieces]
                writer.write_tensor_data(np.concatenate(parts) if parts[1:] else parts[0])
                advance(done, "")


def _encoded(name: str, values: np.ndarray, kind: Kind) -> np.ndarray:
    if kind in _FLOATS:
        return converted(name, values, np.dtype(_FLOATS[kind])).view(np.uint8)
    return gguf.quantize(values, kind)
