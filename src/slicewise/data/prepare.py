"""Tokenize files into a store, once."""

import errno
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from slicewise.data.prefetch import prefetch
from slicewise.data.readers import Piece, holds_lists, read_pieces
from slicewise.data.sources import Part
from slicewise.data.store import MANIFEST, VERSION, StoreWriter, Tokens, TokenStore
from slicewise.data.supervised import Supervised
from slicewise.data.tokenizer import Tokenizer
from slicewise.files.bucket import BucketPath
from slicewise.files.lease import RENEWAL_SECONDS, Lease
from slicewise.files.places import Place, locate, remove_folder
from slicewise.spec.cache import cache_root
from slicewise.spec.config import DataConfig
from slicewise.spec.errors import InputError, RunError

# Takes a label and a total, and gives a function to call with the amount done and a remark.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int, str], None]]]
Reader = Callable[[Place], Iterator[tuple[Any, int]]]  # things with a `text`, and the bytes read
Encoder = Callable[[list[Any]], Tokens]

_GROUP_CHARACTERS = 2**21  # tokenized in one call, on every core
_WORKERS = 2  # one keeps the cores busy while the other turns its result into an array


def find_store(part: Part, data: DataConfig, tokenizer: Tokenizer) -> TokenStore | None:
    with suppress(OSError, ValueError, TypeError):
        return TokenStore(_address(part, data, tokenizer))
    return None


def check_files(part: Part, data: DataConfig, tokenizer: Tokenizer) -> None:
    """Read the start of every file, so that a wrong last one isn't found after hours of work."""
    read, _ = _reading(part, data, tokenizer)
    if not sum(next(read(file), None) is not None for file in part.files):
        raise InputError(f"{part.name} is empty, or only blank; give data with text in it")


def build_store(
    part: Part, data: DataConfig, tokenizer: Tokenizer, progress: Progress
) -> TokenStore:
    """Built aside, and put in place when whole. Of two processes, one builds and one waits."""
    folder = _address(part, data, tokenizer)
    local = folder if isinstance(folder, Path) else cache_root() / "tokens" / folder.name
    bucket, draft = None if isinstance(folder, Path) else folder, local.with_suffix(".partial")
    try:
        local.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(local.with_suffix(".lock")), ExitStack() as stack:
            if bucket:
                lease = Lease(bucket.with_suffix(".lock"))
                while not (bucket / MANIFEST).exists() and not lease.take():
                    time.sleep(RENEWAL_SECONDS)
                stack.callback(lease.release)
            if store := find_store(part, data, tokenizer):
                return store
            remove_folder(draft)
            draft.mkdir()
            stack.callback(remove_folder, draft)
            _tokenize(part, data, tokenizer, StoreWriter(draft, tokenizer.size, bucket), progress)
            if not bucket:
                remove_folder(local)
                draft.rename(local)
    except OSError as error:
        raise (RunError if error.errno == errno.ENOSPC else InputError)(
            f"can't write the token store in {local.parent}: {error.strerror}; "
            f"set {'SLICEWISE_CACHE' if bucket else 'data.cache'} to a writable folder with room"
        ) from None
    return TokenStore(folder)


def _address(part: Part, data: DataConfig, tokenizer: Tokenizer) -> Place:
    """Named after all that decides its contents. `ctime` shows an edit that kept the date."""

    def version(file: Place) -> tuple[Any, ...]:
        if isinstance(file, BucketPath):
            return file.stat()
        stat = file.stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    files = [(str(file), *version(file)) for file in part.files]
    chats = [data.prompt_field, tokenizer.chat_template, tokenizer.special_tokens]
    inputs = json.dumps([VERSION, tokenizer.fingerprint, data.field, chats, files])
    name = hashlib.sha256(inputs.encode()).hexdigest()[:24]
    return locate(data.cache or cache_root()) / "tokens" / name


def _reading(part: Part, data: DataConfig, tokenizer: Tokenizer) -> tuple[Reader, Encoder]:
    if data.prompt_field or holds_lists(part.files[0], data.field):
        supervised = Supervised(data, tokenizer)
        return supervised.read, supervised.encode
    return partial(read_pieces, field=data.field), partial(encode_pieces, tokenizer=tokenizer)


def _tokenize(
    part: Part, data: DataConfig, tokenizer: Tokenizer, writer: StoreWriter, progress: Progress
) -> None:
    read, encode = _reading(part, data, tokenizer)
    groups = _groups(part.files, read)
    with progress("Tokenizing", sum(file.stat().st_size for file in part.files)) as advance:
        for run, done in prefetch(lambda g: (encode(g[0]), g[1]), groups, _WORKERS, _WORKERS):
            writer.append(run)
            advance(done, f"{writer.tokens:,} tokens")
    writer.finish()


def _groups(files: Sequence[Place], reader: Reader) -> Iterator[tuple[list[Any], int]]:
    """Enough texts for one call of the tokenizer, and the bytes of the files read so far."""
    group: list[Any] = []
    characters = before = 0
    for file in files:
        for piece, read in reader(file):
            if characters >= _GROUP_CHARACTERS:
                yield group, before + read
                group, characters = [], 0
            group.append(piece)
            characters += len(piece.text) + 64  # a short text costs more than its length
        before += file.stat().st_size
    yield group, before


def encode_pieces(pieces: list[Piece], tokenizer: Tokenizer) -> Tokens:
    # Many tokenizers treat the start of a text specially, by adding or stripping a space. So a
    # piece that continues a document is tokenized after a stand-in word, which is then dropped.
    joins = [not piece.first and piece.text[0].isspace() for piece in pieces]
    texts = ["a" * join + piece.text for join, piece in zip(joins, pieces, strict=True)]
    stand_in, *encoded = tokenizer.encode(["a", *texts])
    start, end = np.array(tokenizer.start, np.uint32), np.array(tokenizer.end, np.uint32)
    runs, starts, count = [], [], 0
    for piece, join, ids in zip(pieces, joins, encoded, strict=True):
        text = np.asarray(ids, np.uint32)[len(stand_in) * join :]
        run = [start] * piece.first + [text] + [end] * piece.last
        length = sum(map(len, run))
        if piece.first and length:
            starts.append(count)
        runs += run
        count += length
    text_bytes = sum(len(piece.text.encode()) for piece in pieces)
    return Tokens(np.concatenate(runs), np.array(starts, np.int64), text_bytes)
