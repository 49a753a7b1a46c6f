"""From the paths that a user gives to the systems in them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from slicewise.analysis.mlperf import is_checkers, read_result, result_files
from slicewise.analysis.run_folder import read_run
from slicewise.analysis.system import System
from slicewise.analysis.table import read_table
from slicewise.files.bucket import BucketPath
from slicewise.files.paths import AnyPath, copy_of, locate
from slicewise.spec.errors import InputError

_KINDS = "give run folders, MLPerf results or a CSV file"
_RUN_FILES = ("run.json", "metrics.jsonl", "events.jsonl", "config.yaml")


def read_systems(
    paths: Sequence[str | os.PathLike[str]], target_loss: float | None
) -> tuple[list[System], list[str]]:
    """The systems, and what is wrong with the paths that gave none. Each is read once."""
    given = {locate(path): os.fspath(path) for path in paths}
    local = [path for path in given if isinstance(path, Path)]
    for path, name in given.items():
        if not (os.path.exists(path) if isinstance(path, Path) else path.exists()):
            raise InputError(f"{name} does not exist; {_KINDS}")
    systems: dict[object, list[System]] = {}
    problems = []
    for path, name in given.items():
        try:
            found = dict(_read(path, local, target_loss))
            if not found:
                raise InputError(f"{name} holds no results; {_KINDS}")
            systems |= found
        except (InputError, OSError) as error:
            problems.append(str(error))
    if not any(systems.values()):
        raise InputError(problems[0] if problems else f"there is nothing to analyze; {_KINDS}")
    return [system for group in systems.values() for system in group], problems


def _read(
    path: AnyPath, given: list[Path], target_loss: float | None
) -> Iterator[tuple[object, list[System]]]:
    if isinstance(path, BucketPath):
        if path.is_file():
            yield from _read(copy_of(path), [], target_loss)
        elif (path / "run.json").exists():
            yield path, [read_run(path, target_loss)]
        else:
            for inner in filter(BucketPath.is_dir, path.glob("[!.]*")):
                yield from _read(inner, [], target_loss)
    elif path.is_dir():
        for folder, names in _walk(path):
            if "run.json" in names:
                yield folder.resolve(), [read_run(folder, target_loss)]
            elif (files := result_files(folder, names)) and (result := read_result(folder, files)):
                yield frozenset(file.resolve() for file in files), [result]
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    elif path.name in _RUN_FILES:
        raise InputError(f"{path} is one file of a run; give its folder, {path.parent}")
    elif _is_table(path):
        yield path.resolve(), read_table(path)
    else:
        # Logs that are named one by one, and lie in one folder, are the runs of one system.
        files = [p for p in given if p.parent == path.parent and p.is_file() and not _is_table(p)]
        files = [p for p in files if p.name not in _RUN_FILES and not is_checkers(p.name)] or [path]
        if path != files[0]:
            yield None, []
        elif result := read_result(path.parent, files):
            yield frozenset(file.resolve() for file in files), [result]
        else:
            raise InputError(f"{path} has no :::MLLOG line; if it is a table, name it .csv")


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        if os.path.realpath(folder) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        if {"results", "systems"} <= set(folders):  # a submitter, whose code lies beside them
            folders[:] = ["results"]
        leaf = "run.json" in names
        folders[:] = sorted(name for name in folders if not leaf and not name.startswith("."))
        yield Path(folder), names
