"""A checksum of all of a model's weights, which is worked out once and by all hosts together."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from slicewise.families.source import Source, Trained
from slicewise.files.paths import IO_THREADS, digest, version_of, write_whole
from slicewise.spec.cache import cache_root

Gather = Callable[[Any], list[Any]]


def identity(source: Source, host: int = 0, gather: Gather = lambda own: [own]) -> str:
    """Each host reads a share. The result is cached until one of the files is touched."""
    if isinstance(source, Trained):
        return source.identity
    versions = [(str(file), *version_of(file)) for file in source.files]
    note, known = cache_root() / "identities" / digest([source.address, versions]), None
    with suppress(OSError):
        known = note.read_text()
    everyone = gather(known)
    if known and len(set(everyone)) == 1:
        return known
    share = [*enumerate(source.checksums())][host :: len(everyone)]
    with ThreadPoolExecutor(IO_THREADS) as pool:
        own = sum(pool.map(lambda part: int(digest((part[0], part[1]())), 16), share))
    found = digest(sum(gather(own)))  # a sum is the same for any number of hosts
    with suppress(OSError):  # without a cache it is only slower
        write_whole(note, found.encode())
    return found
