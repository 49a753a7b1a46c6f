"""The token store: immutable, memory-mapped shards, and a manifest that is written last."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

VERSION = 1
SHARD_TOKENS = 2**27
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    version: int
    dtype: str
    shard_tokens: int
    tokens: int
    documents: int
    text_bytes: int
    fingerprint: str  # of the tokens and the documents' starts, and so not of paths or dates
    sizes: dict[str, int]  # of every file, in bytes


class TokenStore:
    """All documents, end to end, and where each starts."""

    def __init__(self, folder: Path) -> None:
        """Raises OSError or ValueError unless the store is whole."""
        self.folder = folder
        self.manifest = Manifest(**json.loads((folder / MANIFEST).read_bytes()))
        for name, size in self.manifest.sizes.items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} has the wrong size")
        self.tokens, self.fingerprint = self.manifest.tokens, self.manifest.fingerprint
        # Each mapping holds a file open, and a large store has more shards than a process may open.
        self._shard = lru_cache(maxsize=64)(self._map)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens in a range, and for each whether it starts a document."""
        tokens, opens = np.empty(stop - start, np.int32), np.zeros(stop - start, bool)
        size = self.manifest.shard_tokens
        for index in range(start // size, -(-stop // size)):
            ids, starts = self._shard(index)
            low, high = max(start - index * size, 0), min(stop - index * size, size)
            shift = index * size - start
            tokens[low + shift : high + shift] = ids[low:high]
            first, last = starts.searchsorted(np.array([low, high], starts.dtype))
            opens[starts[first:last].astype(np.int64) + shift] = True
        return tokens, opens

    def _map(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        def mapped(name: str, dtype: str) -> np.ndarray:
            if not self.manifest.sizes[name]:  # the middle of one long document has no starts
                return np.empty(0, dtype)
            return np.asarray(np.memmap(self.folder / name, dtype, "r"))

        tokens, starts = _names(index)
        return mapped(tokens, self.manifest.dtype), mapped(starts, "<u4")


class StoreWriter:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder, self.dtype = folder, "<u2" if vocab_size <= 2**16 else "<u4"
        self.tokens = self.documents = self.text_bytes = 0
        self._digests = hashlib.sha256(), hashlib.sha256()

    def append(self, tokens: np.ndarray, starts: np.ndarray, text_bytes: int) -> None:
        """Add tokens. `starts` are the indices, among them, at which documents begin."""
        tokens, starts = tokens.astype(self.dtype, copy=False), starts.astype("<i8") + self.tokens
        self._digests[0].update(tokens.tobytes())
        self._digests[1].update(starts.tobytes())
        self.documents += len(starts)
        self.text_bytes += text_bytes
        while len(tokens):
            index, used = divmod(self.tokens, SHARD_TOKENS)
            taken, tokens = tokens[: SHARD_TOKENS - used], tokens[SHARD_TOKENS - used :]
            inside = (starts[starts // SHARD_TOKENS == index] % SHARD_TOKENS).astype("<u4")
            for name, values in zip(_names(index), (taken, inside), strict=True):
                with (self.folder / name).open("ab") as file:
                    file.write(values.tobytes())
            self.tokens += len(taken)

    def finish(self) -> None:
        sizes = {}
        for path in sorted(self.folder.glob("*.bin")):
            with path.open("ab") as file:
                os.fsync(file.fileno())  # or a power cut could leave the manifest without its data
                sizes[path.name] = file.tell()
        fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in self._digests))
        manifest = Manifest(
            version=VERSION,
            dtype=self.dtype,
            shard_tokens=SHARD_TOKENS,
            tokens=self.tokens,
            documents=self.documents,
            text_bytes=self.text_bytes,
            fingerprint=fingerprint.hexdigest()[:16],
            sizes=sizes,
        )
        (self.folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2))


def _names(index: int) -> tuple[str, str]:
    return f"tokens-{index:05}.bin", f"starts-{index:05}.bin"
