"""The token store: immutable, memory-mapped shards, and a manifest that is written last."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slicewise.files.bucket import BucketPath
from slicewise.files.places import Place, fetched, files_in, sync, write_whole

VERSION = 1
SHARD_TOKENS = 2**27
MANIFEST = "manifest.json"
COPIED_BYTES = 2**33  # of a store in a bucket; a larger one is read a row at a time


class Tokens(NamedTuple):
    """A run of tokens, on its way into a store."""

    ids: np.ndarray
    starts: np.ndarray  # the indices, among them, at which documents begin
    text_bytes: int
    trained: np.ndarray | None = None  # in supervised data, whether each is a target


@dataclass(frozen=True)
class Manifest:
    version: int
    dtype: str
    shard_tokens: int
    tokens: int
    documents: int
    text_bytes: int
    largest_token: int
    supervised: bool
    fingerprint: str  # of the tokens and the documents' starts, and so not of paths or dates
    sizes: dict[str, int]  # of every file, in bytes


class TokenStore:
    """All documents, end to end, and where each starts."""

    def __init__(self, folder: Place) -> None:
        """Raises OSError or ValueError unless the store is whole."""
        self.folder = folder
        self.manifest = Manifest(**json.loads((folder / MANIFEST).read_bytes()))
        sizes = {name: file.stat().st_size for name, file in files_in(folder).items()}
        if not self.manifest.sizes.items() <= sizes.items():
            raise ValueError(f"{folder} lacks a file, or has one of the wrong size")
        # Rows are shuffled over all shards, so a host would copy every one of them sooner or later.
        self.remote = isinstance(folder, BucketPath) and sum(sizes.values()) > COPIED_BYTES
        self.tokens, self.fingerprint = self.manifest.tokens, self.manifest.fingerprint
        # Each mapping holds a file open, and a large store has more shards than a process may open.
        self._shard = lru_cache(maxsize=64)(self._map)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens in a range, and for each whether it starts a document."""
        tokens, opens = np.empty(stop - start, np.int32), np.zeros(stop - start, bool)
        for (ids, starts, _), low, high, shift in self._stretches(start, stop):
            tokens[low + shift : high + shift] = ids[low:high]
            first, last = starts.searchsorted(np.array([low, high], starts.dtype))
            opens[starts[first:last].astype(np.int64) + shift] = True
        return tokens, opens

    def trained(self, start: int, stop: int) -> np.ndarray:
        stretches = self._stretches(start, stop)
        return np.concatenate([shard[2][low:high] for shard, low, high, _ in stretches])

    def edges(self) -> np.ndarray:
        """Each document's start, and the last one's end."""
        stretches = self._stretches(0, self.tokens)
        starts = [shard[1].astype(np.int64) + shift for shard, _, _, shift in stretches]
        return np.concatenate([*starts, [self.tokens]])

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[list[np.ndarray], int, int, int]]:
        """The shards under a range: each, its part of it, and the shift to the range's indices."""
        size = self.manifest.shard_tokens
        for index in range(start // size, -(-stop // size)):
            low, high = max(start - index * size, 0), min(stop - index * size, size)
            yield self._shard(index), low, high, index * size - start

    def _map(self, index: int) -> list[np.ndarray]:
        folder = self.folder if self.remote else fetched(self.folder, _names(index))

        def mapped(name: str, dtype: str) -> Any:
            if not self.manifest.sizes.get(name):  # the middle of a long document has no starts
                return np.empty(0, dtype)
            if isinstance(file := folder / name, Path):
                return np.asarray(np.memmap(file, dtype, "r"))
            searched = name.startswith("starts")
            return np.frombuffer(file.read_bytes(), dtype) if searched else _Ranges(file, dtype)

        return list(map(mapped, _names(index), (self.manifest.dtype, "<u4", "?")))


@dataclass(frozen=True)
class _Ranges:
    """An array in a bucket, of which a slice is a request."""

    file: BucketPath
    dtype: str

    def __getitem__(self, part: slice) -> np.ndarray:
        size = np.dtype(self.dtype).itemsize
        return np.frombuffer(self.file.read_bytes(part.start * size, part.stop * size), self.dtype)


class StoreWriter:
    def __init__(self, folder: Path, vocab_size: int, bucket: BucketPath | None = None) -> None:
        """With a `bucket`, each shard moves there when it is full, so the disk holds only one."""
        self.folder, self.dtype = folder, "<u2" if vocab_size <= 2**16 else "<u4"
        self.tokens = self.documents = self.text_bytes = self.largest_token = 0
        self._digests = [hashlib.sha256() for _ in _names(0)]
        self._supervised, self._bucket = False, bucket
        self._sizes: dict[str, int] = {}

    def append(self, run: Tokens) -> None:
        tokens, starts = (
            run.ids.astype(self.dtype, copy=False),
            run.starts.astype("<i8") + self.tokens,
        )
        masks = [] if run.trained is None else [run.trained]
        for digest, values in zip(self._digests, (tokens, starts, *masks), strict=False):
            digest.update(values.tobytes())
        self.documents += len(starts)
        self.text_bytes += run.text_bytes
        self.largest_token = int(tokens.max(initial=self.largest_token))
        self._supervised, done = bool(masks), 0
        while done < len(tokens):
            index, used = divmod(self.tokens, SHARD_TOKENS)
            taken = slice(done, min(done + SHARD_TOKENS - used, len(tokens)))
            inside = (starts[starts // SHARD_TOKENS == index] % SHARD_TOKENS).astype("<u4")
            parts = (tokens[taken], inside, *(mask[taken] for mask in masks))
            for name, values in zip(_names(index), parts, strict=False):
                with (self.folder / name).open("ab") as file:
                    file.write(values.tobytes())
            self.tokens, done = self.tokens + taken.stop - done, taken.stop
            if self.tokens % SHARD_TOKENS == 0:
                self._close_shard(index)

    def finish(self) -> None:
        self._close_shard(self.tokens // SHARD_TOKENS)
        fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in self._digests))
        manifest = Manifest(
            version=VERSION,
            dtype=self.dtype,
            shard_tokens=SHARD_TOKENS,
            tokens=self.tokens,
            documents=self.documents,
            text_bytes=self.text_bytes,
            largest_token=self.largest_token,
            supervised=self._supervised,
            fingerprint=fingerprint.hexdigest()[:16],
            sizes=self._sizes,
        )
        text = json.dumps(asdict(manifest), indent=2)
        write_whole((self._bucket or self.folder) / MANIFEST, text.encode())

    def _close_shard(self, index: int) -> None:
        for path in filter(Path.exists, map(self.folder.joinpath, _names(index))):
            self._sizes[path.name] = path.stat().st_size
            if self._bucket:
                (self._bucket / path.name).copy_from(path)
                path.unlink()
            else:
                sync(path)  # or a power cut could leave the manifest without its data


def _names(index: int) -> tuple[str, str, str]:
    return f"tokens-{index:05}.bin", f"starts-{index:05}.bin", f"trained-{index:05}.bin"
