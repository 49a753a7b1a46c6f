"""An address in a bucket, with as much of `pathlib.Path` as Slicewise uses."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from slicewise.files.clients import is_zonal, request
from slicewise.spec.errors import InputError


class Stat(NamedTuple):
    st_size: int
    version: str  # changes whenever the content does


@dataclass(frozen=True)
class BucketPath:
    """No `os.PathLike`, so it can't be taken for a folder named `s3:`. Unlike fsspec's own
    `exists`, it never takes an outage for a missing file, which could start a run afresh."""

    url: str
    listed: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __lt__(self, other: object) -> bool:
        """As paths sort, so that the same files make the same corpus on a disk and here."""
        return self.url.split("/") < str(other).split("/")

    def joinpath(self, *names: str) -> "BucketPath":
        return BucketPath("/".join((self.url, *names)))

    __truediv__ = joinpath

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parents(self) -> list["BucketPath"]:
        parts = self.url.split("/")
        return [BucketPath("/".join(parts[:count])) for count in range(len(parts) - 1, 2, -1)]

    @property
    def parent(self) -> "BucketPath":
        return next(iter(self.parents), self)

    def with_suffix(self, suffix: str) -> "BucketPath":
        return self.parent / PurePosixPath(self.name).with_suffix(suffix).name

    def resolve(self) -> "BucketPath":
        return self

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> Stat:
        about = self.listed or self._ask("info")
        return Stat(about["size"], str(about.get("ETag") or about.get("generation")))

    def glob(self, pattern: str) -> list["BucketPath"]:
        """Among its own entries."""
        return [one for one in self._list("ls") if fnmatchcase(one.name, pattern)]

    def files(self) -> list["BucketPath"]:
        """At any depth."""
        return [one for one in self._list("find") if one.is_file()]

    def open(self, mode: str = "rb") -> BinaryIO:
        assert mode == "rb", "an object is written whole"
        from fsspec.spec import AbstractBufferedFile

        size = self.stat().st_size
        file = AbstractBufferedFile(_Requests(), self.url, cache_type="none", size=size)
        return io.BufferedReader(file, 2**22)

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self._ask("cat_file", start=start, end=stop)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def write_bytes(self, content: bytes, exclusive: bool = False) -> None:
        self._write("pipe_file", self.url, content, mode="create" if exclusive else "overwrite")

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def copy_from(self, source: "Path | BucketPath") -> None:
        self._write("put_file" if isinstance(source, Path) else "cp_file", str(source), self.url)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there once something is in it."""

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._ask("rm_file")

    def _ask(self, method: str, **options: Any) -> Any:
        return request(method, self.url, self.url, **options)

    def _write(self, method: str, *arguments: Any, **options: Any) -> None:
        if is_zonal(self.url):
            raise InputError(
                f"{self.url} is in a zonal bucket, where a file can be seen half written, and so a "
                "kill could damage it; write to a regional bucket or to a disk"
            )
        try:
            request(method, self.url, *arguments, **options)
        except FileNotFoundError:
            bucket = [self, *self.parents][-1]
            raise InputError(f"the bucket {bucket} does not exist; create it first") from None

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self.listed or self._ask("info"))["type"]
        return None

    def _list(self, method: str) -> list["BucketPath"]:
        try:
            found = self._ask(method, detail=True)
        except FileNotFoundError:
            return []
        scheme, entries = self.url[:5], found.values() if isinstance(found, dict) else found
        # Consoles make a folder by writing an empty object whose name ends in a slash.
        paths = (BucketPath(scheme + one["name"], one) for one in entries if one["name"][-1] != "/")
        return sorted(path for path in paths if path.url.startswith(f"{self.url}/"))


class _Requests:
    """What fsspec's file asks of a file system. Through `request`, so that a long file survives a
    dropped connection, and an outage is not raised as an OSError."""

    def cat_file(self, url: str, start: int, end: int) -> bytes:
        return BucketPath(url).read_bytes(start, end)

    def info(self, url: str) -> dict[str, Any]:
        return request("info", url, url)
