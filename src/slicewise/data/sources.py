"""From what `data.train` says to the files that it means."""

import difflib
import glob
import os
import re
import sysconfig
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from slicewise.data.formats import named_format
from slicewise.data.hub_data import data_set_files, is_data_set
from slicewise.files.bucket import BucketPath
from slicewise.files.places import Place, files_in, in_bucket, is_file, locate
from slicewise.spec.errors import InputError

Source = str | list[str] | dict[str, float]
BUILT_IN = ("stdlib", "synthetic")

# What lies beside data in a downloaded folder, without being data.
_PAPERWORK = re.compile(
    r"(readme|licen[sc]e|notice|changelog)(\.|$)|(dataset_(infos?|dict)|state|metadata)\.json$"
    r"|features\.json$|cache-[\da-f]+.*\.arrow$",
    re.I,
)
_WILDCARD = re.compile(r"[*?[]")
_NOT_PROSE = re.compile(
    r"(site|dist)-packages|tests?|idlelib|lib2to3|encodings|pydoc_data|config-.*|_sysconfigdata.*"
)


@dataclass(frozen=True)
class Part:
    """One member of a mixture, or all of a source that is not one."""

    name: str
    weight: float
    files: tuple[Place, ...]  # none for `synthetic`
    skipped: tuple[Place, ...] = ()


def find_parts(source: Source, avoided: Collection[Place] = ()) -> list[Part]:
    """A folder or a glob leaves out the `avoided` files, unless it has no others."""
    real = {file.resolve() for file in avoided}
    if isinstance(source, dict):
        return [_part([name], weight, real) for name, weight in source.items()]
    return [_part([source] if isinstance(source, str) else source, 1.0, real)]


def absolute(source: Source) -> Source:
    """The same source, for a config that is read from another working folder."""

    def one(name: str) -> str:
        if name in BUILT_IN:
            return name
        if "://" in name:
            return str(locate(name)) if in_bucket(name) else name
        path = os.path.expanduser(name)
        here = os.getcwd() if os.path.exists(path) else glob.escape(os.getcwd())
        return os.path.normpath(os.path.join(here, path))

    if isinstance(source, dict):
        return {one(name): weight for name, weight in source.items()}
    return one(source) if isinstance(source, str) else [one(name) for name in source]


def _part(names: list[str], weight: float, avoided: set[Place]) -> Part:
    if "synthetic" in names:
        if len(names) > 1:
            raise InputError("synthetic has no end, so it can't be in a list; use a mixture")
        return Part("synthetic", weight, ())
    files: list[Place] = []
    skipped: list[Place] = []
    for name in names:
        taken, left = (_stdlib(), []) if name == "stdlib" else _expand(name)
        kept = [file for file in taken if file.resolve() not in avoided] or taken
        files += kept
        skipped += left + sorted(set(taken) - set(kept))
    # A file counts once, however many links lead to it. A link's own name tells its format.
    unique: dict[Place, Place] = {}
    for file in files:
        unique.setdefault(
            file.resolve(), Path(os.path.abspath(file)) if isinstance(file, Path) else file
        )
    return Part(", ".join(names), weight, tuple(unique.values()), tuple(skipped))


def _expand(name: str) -> tuple[list[Place], list[Place]]:
    """The files to read, in an order that is the same everywhere, and those passed over."""
    if is_data_set(name):
        if not (chosen := _data_among(list(data_set_files(name)))):
            raise InputError(f"{name} matches no data file; check it against the data set's page")
        return chosen, []
    path = locate(name) if "://" in name else Path(os.path.expanduser(name))
    if is_file(path):
        if not path.stat().st_size:
            raise InputError(f"{name} is empty; give a file with text in it")
        return [path], []
    if isinstance(path, BucketPath):
        found = _objects(path)
        wanted = found if _WILDCARD.search(name) else _data_among(found)
    elif os.path.isdir(path):
        found = _matches(os.path.join(glob.escape(str(path)), "**"))
        wanted = _data_among(found)
    else:
        found = wanted = _matches(str(path))
        if not found:
            raise InputError(_not_found(name, path))
    taken = [file for file in wanted if file.stat().st_size]
    if not taken:
        raise InputError(
            f"{name} holds no text, JSON Lines, Parquet or other data file with anything in it; "
            "to read other files as text, use a glob such as 'src/**/*.py'"
        )
    return taken, sorted(set(found) - set(taken))


def _data_among(files: list[Place]) -> list[Place]:
    """Not paperwork, an archive that lies beside its contents, or what Slicewise itself wrote."""
    present = set(files)
    own = {f.parent for f in files if f.name == "run.json" or f.name == "tokens-00000.bin"}
    return [
        file
        for file in files
        if named_format(file.name)
        and not _PAPERWORK.match(file.name)
        and not (named_format(file.with_suffix("").name) and file.with_suffix("") in present)
        and own.isdisjoint(file.parents)
    ]


def _matches(pattern: str) -> list[Place]:
    # `glob` passes over hidden files, such as .DS_Store and the ._ copies that macOS leaves.
    return sorted(Path(name) for name in glob.glob(pattern, recursive=True) if os.path.isfile(name))


def _objects(address: BucketPath) -> list[Place]:
    """As `_matches`, from one listing of the folder before the first wildcard."""
    from fsspec.utils import glob_translate

    plain = (one for one in (address, *address.parents) if not _WILDCARD.search(one.url))
    top = next(plain, address)
    pattern = re.compile(glob_translate(address.url[len(top.url) + 1 :] or "**"))
    files = files_in(top).items()
    found = [file for name, file in files if pattern.match(name) and "/." not in f"/{name}"]
    if not found:
        raise InputError(f"no file matches {address}; check the bucket's name and the path in it")
    return found


def _not_found(name: str, path: Path) -> str:
    if os.path.exists(path):
        return f"{name} is not a regular file; save its contents to one"
    if "," in name:
        return f"no file matches {name}; write a list in brackets: '[{name}]'"
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    near = {entry.lower(): str(path.parent / entry) for entry in beside}
    near |= {built_in: built_in for built_in in BUILT_IN}
    close = difflib.get_close_matches(path.name.lower(), near, 1, cutoff=0.75)
    remedy = f"did you mean {near[close[0]]}?" if close else f"paths start from {os.getcwd()}"
    return f"no file matches {name}; {remedy}"


def _stdlib() -> list[Place]:
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if not _NOT_PROSE.fullmatch(name)]
        sources = [n for n in names if n.endswith(".py") and not _NOT_PROSE.fullmatch(n)]
        files += [Path(folder, name) for name in sources]
    return sorted(file for file in files if file.stat().st_size)
