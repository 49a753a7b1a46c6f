"""Tokenizers behind one interface: bytes, tokenizer.json, SentencePiece and tiktoken."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from slicewise.data import portable
from slicewise.data.hub import download, is_hub_id
from slicewise.files.places import fetched, is_file, locate
from slicewise.spec.errors import InputError

MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model")
SETTINGS, TEMPLATE, _SPECIAL = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
)
FILES = (*MODELS, SETTINGS, TEMPLATE, _SPECIAL)
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(ABC):
    """A document is stored as `start`, its text's tokens, and `end`."""

    size: int
    start: list[int]  # the beginning-of-text token, if the tokenizer puts one there
    end: list[int]  # the end-of-text token, if it has one

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files  # a folder with these opens as the same tokenizer
        # Older tokenizers name their special tokens in a file of their own.
        found = (json.loads(files.get(name, b"{}")) for name in (_SPECIAL, SETTINGS))
        self.settings = {k: v for one in found for k, v in one.items() if v is not None}

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        """The tokens of each text, with none added. Uses every core."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _as_json(self) -> tuple[str, dict[str, Any]]:
        """An equal tokenizer.json, and the settings that go with it."""

    @cached_property
    def portable(self) -> "HuggingFace":
        """The same tokens in the form that transformers loads, and that chats need."""
        model, settings = self._as_json()
        files = {name: self.files[name] for name in (TEMPLATE,) if name in self.files}
        # Some servers read only the settings, where a replaced template must not live on.
        dropped = {"auto_map", *["chat_template"] * (TEMPLATE in files)}
        kept = {k: v for k, v in (self.settings | settings).items() if k not in dropped}
        files[SETTINGS] = json.dumps(kept, indent=2).encode()
        return HuggingFace(files | {MODELS[0]: model.encode()})

    @property
    def chat_template(self) -> str | None:
        if TEMPLATE in self.files:
            return self.files[TEMPLATE].decode("utf-8-sig").replace("\r\n", "\n")
        found = self.settings.get("chat_template")
        if isinstance(found, list):
            return next((one["template"] for one in found if one["name"] == "default"), None)
        return found

    @property
    def special_tokens(self) -> dict[str, str]:
        named = {k: v for k, v in self.settings.items() if k.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.size, self.start, self.end)).encode())
        for name in MODELS:
            digest.update(self.files.get(name, b""))
        return digest.hexdigest()[:16]


class Bytes(Tokenizer):
    """A token for each byte of UTF-8, and one that ends a document."""

    def __init__(self, files: dict[str, bytes] | None = None) -> None:
        super().__init__(files or {})
        self.size, self.start, self.end = 257, [], [256]

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def _as_json(self) -> tuple[str, dict[str, Any]]:
        return portable.from_bytes()


class HuggingFace(Tokenizer):
    def __init__(self, files: dict[str, bytes]) -> None:
        import tokenizers

        super().__init__(files)
        self.model = model = tokenizers.Tokenizer.from_str(files[MODELS[0]].decode("utf-8-sig"))
        # A saved tokenizer can carry both, and would then drop text or add tokens in silence.
        model.no_truncation()
        model.no_padding()
        added = self.settings.get("added_tokens_decoder", {})
        for number, token in sorted((int(number), token) for number, token in added.items()):
            if model.id_to_token(number) is None:  # transformers adds these too
                model.add_tokens([tokenizers.AddedToken(**token)])
        self.size = max(model.get_vocab().values()) + 1
        probe = model.encode("a")
        self.start = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        named = self.special_tokens.get("eos_token")
        found = map(model.token_to_id, [named] if named else _USUAL_ENDS)
        self.end = [token for token in found if token is not None][:1]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self.model.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.model.decode(ids))

    def _as_json(self) -> tuple[str, dict[str, Any]]:
        ids = {"bos_token": self.start, "eos_token": self.end}
        ends = {name: self.model.id_to_token(own[0]) for name, own in ids.items() if own}
        return self.files[MODELS[0]].decode("utf-8-sig"), portable.GENERIC | ends | self.settings


class SentencePiece(Tokenizer):
    def __init__(self, files: dict[str, bytes]) -> None:
        import sentencepiece

        super().__init__(files)
        self._model = model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(files[MODELS[1]])
        self.size = model.vocab_size()
        starts = model.bos_id() >= 0 and self.settings.get("add_bos_token", True)
        self.start = [model.bos_id()] if starts else []
        self.end = [model.eos_id()] if model.eos_id() >= 0 else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._model.encode(texts, num_threads=os.cpu_count()))

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode(ids))

    def _as_json(self) -> tuple[str, dict[str, Any]]:
        model, settings = portable.from_sentencepiece(self.files[MODELS[1]], self.start, self.end)
        return model, settings | self.special_tokens


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a file, a folder that holds one, a run folder or a hub id."""
    if name.lower() == "bytes":
        return Bytes()
    place = locate(name)
    in_run = is_file(place / "run.json")
    if isinstance(place, Path):
        path = place
    elif place.is_dir():
        path = fetched(place / "tokenizer" if in_run else place, FILES)
    else:
        path = fetched(place.parent, [place.name, *FILES]) / place.name
    if not os.path.exists(path):
        if name.lower().endswith((".json", ".model", ".tiktoken")) or not is_hub_id(name):
            raise InputError(
                f"data.tokenizer={name} does not exist; "
                "use bytes, a tokenizer.json, a SentencePiece or tiktoken file, or a hub id"
            )
        path = download(name, FILES)
    folder = path if path.is_dir() else path.parent
    folder = folder / "tokenizer" if in_run and path == place else folder
    model = next((folder / n for n in MODELS if (folder / n).is_file()), None)
    model = model if path.is_dir() else path
    if model is None and not in_run:
        raise InputError(f"data.tokenizer={name} holds none of {', '.join(MODELS)}")
    try:
        beside = (folder / name for name in (SETTINGS, TEMPLATE, _SPECIAL))
        files = {file.name: file.read_bytes() for file in beside if file.is_file()}
        if model is None:
            return Bytes(files)
        content = model.read_bytes()
        if model.suffix.lower() == ".json":
            return HuggingFace(files | {MODELS[0]: content})
        if ranks := re.match(rb"(?:\xef\xbb\xbf)?([\w+/]+=* \d+\s.*)", content, re.S):
            return HuggingFace(files | {MODELS[0]: portable.from_tiktoken(ranks[1]).encode()})
        pieces = SentencePiece(files | {MODELS[1]: content})
        # Only the portable form can hold tokens that the settings add, as a chat model's do.
        added = map(int, pieces.settings.get("added_tokens_decoder", ()))
        return pieces.portable if max(added, default=0) >= pieces.size else pieces
    except Exception as error:  # `tokenizers` raises plain Exception
        raise InputError(
            f"data.tokenizer={name} is not a tokenizer.json or a SentencePiece or tiktoken file, "
            f"or has damaged settings beside it ({str(error).strip()[:100]})"
        ) from None
