"""Tokenizers behind one interface: bytes, Hugging Face's tokenizer.json and SentencePiece."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slicewise.spec.errors import InputError

_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_SETTINGS = "tokenizer_config.json"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(ABC):
    """A document is stored as `start`, its text's tokens, and `end`."""

    size: int
    start: list[int]  # the beginning-of-text token, if the tokenizer puts one there
    end: list[int]  # the end-of-text token, if it has one
    files: dict[str, bytes]  # a folder with these opens as the same tokenizer

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        """The tokens of each text, with none added. Uses every core."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.size, self.start, self.end)).encode())
        for name, content in self.files.items():
            digest.update(content if name != _SETTINGS else b"")
        return digest.hexdigest()[:16]


class Bytes(Tokenizer):
    """A token for each byte of UTF-8, and one that ends a document."""

    def __init__(self) -> None:
        self.size, self.start, self.end, self.files = 257, [], [256], {}

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


class HuggingFace(Tokenizer):
    def __init__(self, content: bytes, settings: bytes) -> None:
        import tokenizers

        self.files = {"tokenizer.json": content, _SETTINGS: settings}
        self._model = model = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        # A saved tokenizer can carry both, and would then drop text or add tokens in silence.
        model.no_truncation()
        model.no_padding()
        self.size = max(model.get_vocab().values()) + 1
        probe = model.encode("a")
        self.start = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        named = json.loads(settings).get("eos_token")
        names = [named["content"] if isinstance(named, dict) else named] if named else _USUAL_ENDS
        self.end = [token for token in map(model.token_to_id, names) if token is not None][:1]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode(ids))


class SentencePiece(Tokenizer):
    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self.files = {"tokenizer.model": content}
        self._model = model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(content)
        self.size = model.vocab_size()
        self.start = [model.bos_id()] if model.bos_id() >= 0 else []
        self.end = [model.eos_id()] if model.eos_id() >= 0 else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._model.encode(texts, num_threads=os.cpu_count()))

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode(ids))


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a file, a folder that holds one, or a hub id."""
    if name.lower() == "bytes":
        return Bytes()
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        path = _download(name)
    if path.is_dir():
        found = [path / file for file in _FILES if (path / file).is_file()]
        if not found:
            raise InputError(f"data.tokenizer={name} holds none of {', '.join(_FILES)}")
        path = found[0]
    try:
        if path.suffix.lower() != ".json":
            return SentencePiece(path.read_bytes())
        settings = path.with_name(_SETTINGS)
        return HuggingFace(path.read_bytes(), settings.read_bytes() if settings.exists() else b"{}")
    except Exception as error:  # `tokenizers` raises plain Exception
        raise InputError(
            f"data.tokenizer={name} is not a tokenizer.json or a SentencePiece model "
            f"({str(error).strip()[:100]})"
        ) from None


def _download(name: str) -> Path:
    remedy = "use bytes, a tokenizer.json, a SentencePiece model or a hub id"
    if name.lower().endswith((".json", ".model")) or not re.fullmatch(
        r"\w[\w.-]*(/[\w.-]+)?", name
    ):
        raise InputError(f"data.tokenizer={name} does not exist; {remedy}")
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(file: str) -> Path | None:
        try:
            with disable_progress_bars():
                return Path(hf_hub_download(name, file))
        except errors.EntryNotFoundError:  # absent from the repository, or from the offline cache
            return None
        except errors.GatedRepoError:
            raise InputError(
                f"data.tokenizer={name} is gated; accept its terms on the hub, and set HF_TOKEN"
            ) from None
        except (OSError, ValueError):
            raise InputError(
                f"data.tokenizer={name} is not a file, and the hub does not offer it; {remedy} "
                "(a private one needs HF_TOKEN)"
            ) from None

    path = next(filter(None, map(fetch, _FILES)), None)
    if path is None:
        raise InputError(
            f"data.tokenizer={name} is not a file, and no tokenizer could be fetched by that "
            f"name; check the network, or {remedy}"
        )
    fetch(_SETTINGS)
    return path
