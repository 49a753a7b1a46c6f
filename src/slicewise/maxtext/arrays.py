"""The arrays of a MaxText checkpoint, under the names of our parameters. None is read yet."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import tensorstore as ts

from slicewise.files.orbax_format import Reader
from slicewise.files.paths import AnyPath
from slicewise.spec.errors import InputError

# By our parameter, and by its layer if it has one. Heads are still an axis of their own.
Arrays = dict[str, dict[int | None, Any]]

_MODULES = {
    "token_embedder": "embedding",
    "position_embedder": "positions",
    "logits_dense": "head",
    "decoder_norm": "final_norm",
    "pre_self_attention_layer_norm": "attention_norm",
    "pre_self_attention_norm": "attention_norm",
    "post_self_attention_norm": "attention_out_norm",
    "post_self_attention_layer_norm": "mlp_norm",
    "pre_ffw_norm": "mlp_norm",
    "mlp_layer_norm": "mlp_norm",
    "post_ffw_norm": "mlp_out_norm",
    "out": "attention_out",
    "wi_0": "gate",
    "wi_1": "up",
    "wi": "up",
    "wo": "down",
    **{name: name for name in ("query", "key", "value", "query_norm", "key_norm", "qkv_proj")},
}
_NAME = re.compile(r"(?:(?:params|model|base)\.)*((?:decoder|token_embedder)\..*?)(?:\.value)?")
_LAYER = re.compile(
    r"decoder\.(?:layers[._](?P<alone>\d+)|(?P<stack>layers|layers_remainder))\."
    r"(?:layers_(?P<turn>\d+)\.)?(?:\w+_(?P<half>local|global)\.)?"
)
_CYCLE = 6  # Gemma 3 scans its layers six at a time, and keeps those that are left apart


def open_arrays(items: AnyPath) -> Arrays:
    stored = _stored(items)
    if "decoder.decoder_norm.scale" not in stored:
        raise InputError("it is an Orbax checkpoint with no parameters of MaxText's")
    arrays: Arrays = defaultdict(dict)
    (width,) = stored["decoder.decoder_norm.scale"].shape
    # A scanned norm is [width, layers], unless param_scan_axis was 0.
    norms = [a for n, a in stored.items() if re.search(r"\.pre_self\w+\.scale", n) and a.ndim == 2]
    axis = int(bool(norms) and norms[0].shape[0] == width)
    for name, array in stored.items():
        *_, module, leaf = name.split(".")
        ours = _MODULES.get(re.sub("_(local|global)$", "", module))
        if (
            not ours
            or leaf not in ("kernel", "scale", "bias", "embedding")
            or "moe" in name.lower()
        ):
            raise InputError(
                f"it has {name}, and only unquantized dense models of the families in "
                "docs/maxtext.md are read; convert it with MaxText's to_huggingface"
            )
        layer_name = _LAYER.match(name)
        for layer, own in (
            _layers(layer_name, array, axis, norms) if layer_name else [(None, array)]
        ):
            for part, view in _unfused(ours, leaf, own):
                path = f"layers.{part}" if layer_name else part
                if leaf == "bias":
                    path += "_bias"
                arrays[path][layer] = view.T if part == "head" else view
    return dict(arrays)


def _layers(
    layer_name: re.Match[str], array: Any, axis: int, norms: list[Any]
) -> Iterator[tuple[int, Any]]:
    if layer_name["stack"] == "layers":
        turns = [(n, array[ts.d[axis][n]]) for n in range(array.shape[axis])]
    else:
        turns = [(int(layer_name["alone"] or (norms[0].shape[axis] if norms else 0)), array)]
    for number, own in turns:
        if layer_name["turn"]:
            yield _CYCLE * number + int(layer_name["turn"]), own
        elif layer_name["half"]:  # Gemma 2's layers come in pairs
            yield 2 * number + (layer_name["half"] == "global"), own
        else:
            yield number, own


def _unfused(name: str, leaf: str, array: Any) -> list[tuple[str, Any]]:
    axis = int(leaf == "kernel")
    if name == "qkv_proj" and array.ndim < axis + 3:
        raise InputError(
            "it was trained with fused_qkv, whose layout depends on a mesh that the checkpoint "
            "does not record; save it again from MaxText without that"
        )
    parts = {"qkv_proj": ("query", "key", "value"), "up": ("gate", "up")}.get(name)
    if not parts or array.ndim <= axis + 1:
        return [(name, array)]
    return [(part, array[ts.d[axis][n]]) for n, part in enumerate(parts)]


def _stored(items: AnyPath) -> dict[str, Any]:
    reader, opening = Reader(items), {}
    for name in reader.names:
        own = _NAME.fullmatch(name)
        if own and ".rngs." not in name:
            opening[own[1]] = reader.open(name)
    return {name: future.result() for name, future in opening.items()}
