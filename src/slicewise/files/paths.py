"""What is done alike to a path on a disk and to an address in a bucket."""

import filecmp
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from slicewise.files.bucket import BucketPath
from slicewise.files.clients import StorageError
from slicewise.files.in_use import hold_for_good
from slicewise.spec.errors import InputError

AnyPath = Path | BucketPath
IO_THREADS = 8  # files that a host reads or writes together


def in_bucket(name: object) -> bool:
    return str(name)[:5].lower() in ("gs://", "s3://")


def locate(name: str | os.PathLike[str] | BucketPath) -> AnyPath:
    """What a user's path or address means, from any working folder."""
    text = str(name) if isinstance(name, BucketPath) else os.fspath(name)
    if in_bucket(text) and (parts := [part for part in text[5:].split("/") if part]):
        return BucketPath(text[:5].lower() + "/".join(parts))
    if re.match(r"\w+://", text):
        raise InputError(f"{text} can't be opened; give a path, gs://BUCKET/... or s3://BUCKET/...")
    return Path(os.path.abspath(os.path.expanduser(text)))


def is_file(path: AnyPath) -> bool:
    """False for a name that the system refuses, on which `Path.is_file` raises."""
    return os.path.isfile(path) if isinstance(path, Path) else path.is_file()


def is_folder(path: AnyPath) -> bool:
    return os.path.isdir(path) if isinstance(path, Path) else path.is_dir()


def files_in(folder: AnyPath) -> dict[str, AnyPath]:
    """At any depth, by their names from the folder on."""
    if isinstance(folder, BucketPath):
        return {file.url[len(folder.url) + 1 :]: file for file in folder.files()}
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def version_of(file: Any) -> tuple[Any, ...]:
    """What changes whenever its content does. `ctime` shows an edit that kept the date."""
    if not isinstance(file, Path):
        return file.stat()
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def read_range(file: AnyPath, start: int, stop: int) -> bytes:
    """Fewer bytes if the file ends before `stop`."""
    if stop <= start:
        return b""
    if isinstance(file, BucketPath):
        return file.read_bytes(start, stop)
    with open(file, "rb") as opened:
        opened.seek(start)
        return opened.read(stop - start)


def write_whole(path: AnyPath, content: bytes) -> None:
    """A reader finds the old content or the new, after a kill or a power cut too."""
    if isinstance(path, BucketPath):
        return path.write_bytes(content)
    with drafted(path) as draft:
        draft.write_bytes(content)
    return None


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file or a folder to make, which takes the path's place if the block ends well."""
    # Containers that share a disk may have the same process id.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        draft.replace(path)
    finally:
        if draft.is_dir():
            remove_folder(draft)
        else:
            draft.unlink(missing_ok=True)


def sync(path: AnyPath) -> None:
    """A file's content, or a folder's list of names, from memory to the disk."""
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_folder(folder: AnyPath) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(BucketPath.unlink, folder.files()))


def download(source: BucketPath, target: Path) -> None:
    draft = target.with_name(f".{target.name}.draft")
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open() as remote, draft.open("wb") as local:
        shutil.copyfileobj(remote, local, 2**24)
    sync(draft)
    draft.replace(target)


def download_once(source: BucketPath, target: Path) -> None:
    """Of two processes on a machine, one does it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if not target.exists():
            download(source, target)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    """Of a file that is never changed in place. On one disk the two then share their room."""
    if isinstance(target, BucketPath):
        if isinstance(source, Path) or source.url[:5] == target.url[:5]:
            return target.copy_from(source)
        with tempfile.TemporaryDirectory() as folder:  # from one cloud to another
            download(source, local := Path(folder, source.name))
            return target.copy_from(local)
    if isinstance(source, BucketPath):
        return download(source, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
    return sync(target)


def fetched(folder: AnyPath, names: Collection[str]) -> Path:
    """The folder on this machine, with those of the files that it has. A copy is named after the
    versions of all that the folder holds, as the hub's are after a commit."""
    if isinstance(folder, Path):
        return folder
    files = [file for file in folder.glob("*") if file.is_file()]
    copy = held_copy([(file.url, *file.stat()) for file in files])
    with writing(copy, "SLICEWISE_CACHE moves it"):
        copy.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")), ThreadPoolExecutor(IO_THREADS) as pool:
            wanted = [f for f in files if f.name in names and not (copy / f.name).exists()]
            list(pool.map(download, wanted, [copy / file.name for file in wanted]))
    return copy


def copy_of(file: AnyPath) -> Path:
    """A small file on this machine, under its own name."""
    if isinstance(file, Path):
        return file
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{file} does not exist; check the address") from None
    copy = held_copy(content) / file.name
    with writing(copy, "SLICEWISE_CACHE moves it"):
        if not copy.exists():
            write_whole(copy, content)
    return copy


def held_copy(facts: object) -> Path:
    """The folder for copies of a bucket's files, which is this process's until it ends."""
    folder = cache_root() / "files" / digest(facts)
    hold_for_good(folder)
    return folder


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@contextmanager
def writing(
    path: object, remedy: str = "make room, and the same command goes on"
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path} can't be written: {error.strerror or error}; {remedy}"
        ) from error


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "slicewise")
    return Path(os.path.expanduser(os.getenv("SLICEWISE_CACHE") or usual))


def same_content(first: AnyPath, second: AnyPath) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    in_buckets = isinstance(first, BucketPath) and isinstance(second, BucketPath)
    return in_buckets and first.stat() == second.stat()
