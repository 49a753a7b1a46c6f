"""Keep what is evaluated out of what is trained on."""

import filecmp
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from slicewise.data.sources import Part
from slicewise.files.bucket import BucketPath
from slicewise.files.paths import AnyPath
from slicewise.spec.errors import InputError


def kept_apart(trained: list[Part], evaluated: list[Part]) -> list[Part]:
    """The training parts, with no file of `data.eval` and no copy of one.

    Where both keys name just the same files, or copies, the user has asked for the loss on those.
    """
    if not evaluated:
        _refuse_shared_files(trained)
        return trained
    if _real_files(trained) == (theirs := _real_files(evaluated)):
        return trained
    by_size = defaultdict(list)
    for file in theirs:
        by_size[file.stat().st_size].append(file)
    twins = {
        file: {one for one in by_size[file.stat().st_size] if _same(file, one)}
        for part in trained
        for file in part.files
    }
    if all(twins.values()) and set().union(*twins.values()) == theirs:
        return trained

    def without(part: Part) -> Part:
        held = [file for file in part.files if twins[file]]
        if held and len(held) == len(part.files):
            raise InputError(
                f"all of {part.name} in data.train is in data.eval too, and would not be held out; "
                "take it out of one of them"
            )
        files = tuple(file for file in part.files if file not in held)
        return replace(part, files=files, skipped=(*part.skipped, *held))

    return [without(part) for part in trained]


def _refuse_shared_files(parts: list[Part]) -> None:
    """Each part holds out a share of its own, which the other would train on."""
    owners: dict[AnyPath, Part] = {}
    for part in parts if parts[1:] else ():
        for file in part.files:
            if (other := owners.setdefault(file.resolve(), part)) is not part:
                raise InputError(
                    f"{file} is in both {other.name} and {part.name} of data.train, so one would "
                    "train on what the other holds out; give it to one of them, or set data.eval"
                )


def _real_files(parts: list[Part]) -> set[AnyPath]:
    return {file.resolve() for part in parts for file in part.files}


def _same(first: AnyPath, second: AnyPath) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    in_buckets = isinstance(first, BucketPath) and isinstance(second, BucketPath)
    return in_buckets and first.stat() == second.stat()
