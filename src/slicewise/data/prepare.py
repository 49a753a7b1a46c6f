"""Tokenize files into a store, once."""

import errno
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from slicewise.data.documents import Documents
from slicewise.data.prefetch import prefetch
from slicewise.data.readers import open_data
from slicewise.data.sources import Part
from slicewise.data.store import MANIFEST, VERSION, StoreWriter, Tokens, TokenStore
from slicewise.data.supervised import Supervised, holds_chats
from slicewise.data.tokenizer import Tokenizer
from slicewise.files.bucket import BucketPath
from slicewise.files.lease import RENEWAL_SECONDS, Lease
from slicewise.files.places import Place, locate, remove_folder
from slicewise.spec.cache import cache_root
from slicewise.spec.config import DataConfig
from slicewise.spec.errors import InputError, RunError

# Takes a label and a total, and gives a function to call with the amount done and a remark.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int, str], None]]]

_GROUP_CHARACTERS = 2**21  # tokenized in one call, on every core
_WORKERS = 2  # one keeps the cores busy while the other turns its result into an array


class Preparation:
    """One part's way from its files to its store."""

    def __init__(self, part: Part, data: DataConfig, tokenizer: Tokenizer) -> None:
        """Unless the store exists, the start of every file is read. A wrong last one is then not
        found after hours of work."""
        self._files, self._data, self._tokenizer = part.files, data, tokenizer
        self._folder = locate(data.cache or cache_root()) / "tokens" / self._name()
        self._found = self._find()
        if not self._found and not sum(map(self._has_text, part.files)):
            raise InputError(f"{part.name} is empty, or only blank; give data with text in it")

    def store(self, progress: Progress) -> TokenStore:
        """Built aside, and put in place when whole. Of two processes, one builds and one waits."""
        if self._found:
            return self._found
        folder = self._folder
        bucket = folder if isinstance(folder, BucketPath) else None
        local = folder if isinstance(folder, Path) else cache_root() / "tokens" / folder.name
        draft = local.with_suffix(".partial")
        try:
            local.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(local.with_suffix(".lock")), ExitStack() as stack:
                if bucket:
                    lease = Lease(bucket.with_suffix(".lock"))
                    while not (bucket / MANIFEST).exists() and not lease.take():
                        time.sleep(RENEWAL_SECONDS)
                    stack.callback(lease.release)
                if store := self._find():
                    return store
                remove_folder(draft)
                draft.mkdir()
                stack.callback(remove_folder, draft)
                self._tokenize(StoreWriter(draft, self._tokenizer.size, bucket), progress)
                if not bucket:
                    remove_folder(local)
                    draft.rename(local)
        except OSError as error:
            raise (RunError if error.errno == errno.ENOSPC else InputError)(
                f"can't write the token store in {local.parent}: {error.strerror}; set "
                f"{'SLICEWISE_CACHE' if bucket else 'data.cache'} to a writable folder with room"
            ) from None
        return TokenStore(folder)

    def _name(self) -> str:
        """From all that decides the store's contents."""
        data, tokenizer = self._data, self._tokenizer
        files = [(str(file), *_version(file)) for file in self._files]
        chats = [data.prompt_field, tokenizer.chat_template, tokenizer.special_tokens]
        inputs = json.dumps([VERSION, tokenizer.fingerprint, data.field, chats, files])
        return hashlib.sha256(inputs.encode()).hexdigest()[:24]

    def _find(self) -> TokenStore | None:
        with suppress(OSError, ValueError, TypeError):
            return TokenStore(self._folder)
        return None

    @cached_property
    def _kind(self) -> Documents | Supervised:
        """Either one reads texts from a file, and encodes a list of them."""
        if self._data.prompt_field or holds_chats(self._files[0], self._data.field):
            return Supervised(self._data, self._tokenizer)
        return Documents(self._data.field, self._tokenizer)

    def _has_text(self, path: Place) -> bool:
        read = self._kind.read
        with open_data(path) as file:
            return next(read(file), None) is not None

    def _tokenize(self, writer: StoreWriter, progress: Progress) -> None:
        def encode(group: tuple[list[Any], int]) -> tuple[Tokens, int]:
            return self._kind.encode(group[0]), group[1]

        with progress("Tokenizing", sum(file.stat().st_size for file in self._files)) as advance:
            for tokens, done in prefetch(encode, self._groups(), _WORKERS, _WORKERS):
                writer.append(tokens)
                advance(done, f"{writer.tokens:,} tokens")
        writer.finish()

    def _groups(self) -> Iterator[tuple[list[Any], int]]:
        """Enough texts for one call of the tokenizer, and the bytes of the files read so far."""
        group: list[Any] = []
        characters = before = 0
        for path in self._files:
            with open_data(path) as file:
                for one in self._kind.read(file):
                    if characters >= _GROUP_CHARACTERS:
                        yield group, before + file.tell()
                        group, characters = [], 0
                    group.append(one)
                    characters += len(one.text) + 64  # a short text costs more than its length
            before += path.stat().st_size
        yield group, before


def _version(file: Place) -> tuple[Any, ...]:
    """`ctime` shows an edit that kept the date."""
    if isinstance(file, BucketPath):
        return file.stat()
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
