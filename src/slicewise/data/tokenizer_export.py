"""A tokenizer's files in an export, with what transformers and llama.cpp's converter each read."""

import json
from typing import Any

from google.protobuf.message import DecodeError

from slicewise.data.tokenizer import MODELS, SETTINGS, HuggingFace

_PIECES = MODELS[1]
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_FLAGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def exported_files(tokenizer: HuggingFace) -> dict[str, bytes]:
    """Of a portable tokenizer. An empty template, which stands for none, is left out."""
    files = {name: content for name, content in tokenizer.files.items() if content}
    # transformers 4 would add `token_type_ids`, which a decoder refuses, or GPT-2 embeds.
    settings = tokenizer.settings | {"model_input_names": ["input_ids", "attention_mask"]}
    if pieces := _own_pieces(tokenizer):
        settings |= _for_llama_cpp(tokenizer, pieces)
    else:
        files.pop(_PIECES, None)
    return files | {SETTINGS: json.dumps(settings, indent=2).encode()}


def _own_pieces(tokenizer: HuggingFace) -> Any:
    """llama.cpp prefers a SentencePiece model to tokenizer.json, which lacks the pieces' scores.
    So a file of that name must be one, and must be this tokenizer's."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        proto = ModelProto.FromString(tokenizer.files.get(_PIECES, b""))
    except DecodeError:  # Llama 3's is a tiktoken file
        return None
    added = tokenizer.model.get_added_tokens_decoder()  # which may have been renamed
    same = (
        number in added or tokenizer.model.id_to_token(number) == one.piece
        for number, one in enumerate(proto.pieces)
    )
    numbers = range(len(proto.pieces), tokenizer.size)
    return proto if proto.pieces and all(same) and all(n in added for n in numbers) else None


def _for_llama_cpp(tokenizer: HuggingFace, proto: Any) -> dict[str, Any]:
    """Given a SentencePiece model, it takes all but the pieces from the settings."""
    added = sorted(tokenizer.model.get_added_tokens_decoder().items())
    listed = {str(n): {flag: getattr(token, flag) for flag in _FLAGS} for n, token in added}
    settings: dict[str, Any] = {"added_tokens_decoder": listed}
    # A tokenizer of a model's own class has these already, and is built anew if they are set.
    if tokenizer.settings["tokenizer_class"] in _GENERIC_CLASSES:
        if not tokenizer.start:
            settings["add_bos_token"] = False
        if not proto.normalizer_spec.add_dummy_prefix:
            settings["add_prefix_space"] = False
    return settings
