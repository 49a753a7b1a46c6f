"""What the names of files and folders say of the split that they belong to."""

import os
import re
from collections import defaultdict

from slicewise.data.formats import named_format
from slicewise.files.paths import AnyPath

WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_WORD = re.compile(
    r"(?<![^-._ \d])(?:{})(?![^-._ \d])".format("|".join(f"(?P<{s}>{w})" for s, w in WORDS.items()))
)
_WHOLE_NAME = re.compile(r"(validation|valid|val|test|eval)([-_.]?\d+(-of-\d+)?)?(\.\w+)+")
_SHARD = re.compile(r"[-._ ]*(\d+(-of-\d+)?(-[\da-f]{8,})?)?")
_PROSE = re.compile(r"\.(md|markdown|rst)\b")


def split_named(name: str) -> str | None:
    return word.lastgroup if (word := _WORD.search(name.lower())) else None


def one_split(files: list[AnyPath], evaluated: bool) -> list[AnyPath]:
    """To train on: all but the held-out splits. To be `evaluated`: all but the training split, and
    but a test split that has a validation split beside it. If that leaves none, all."""
    top = os.path.commonpath([f"/{file.parent}" for file in files])
    paths = {file: tuple(os.path.relpath(f"/{file}", top).lower().split("/")) for file in files}
    folders = {path[:depth] for path in paths.values() for depth in range(1, len(path))}
    splits = _splits(dict.fromkeys(folders, False) | dict.fromkeys(paths.values(), True))
    validated = {entry[:-1] for entry, split in splits.items() if split == "validation"}

    def is_wanted(path: tuple[str, ...]) -> bool:
        own = [(splits.get(path[:depth]), path[: depth - 1]) for depth in range(1, len(path) + 1)]
        held = [(split, folder) for split, folder in own if split in ("validation", "test")]
        if not evaluated:
            return not held
        if held:
            return not any(split == "test" and folder in validated for split, folder in held)
        return all(split != "train" for split, _ in own)

    return [file for file in files if is_wanted(paths[file])] or files


def _splits(entries: dict[tuple[str, ...], bool]) -> dict[tuple[str, ...], str]:
    """Of those files (true) and folders that are splits.

    A file called just `test` or `val` is one. Otherwise it takes two in one folder, of
    which one says `train`. Titles have these words too, so folders and texts must be named alike.
    """
    alike: dict[object, dict[tuple[str, ...], str]] = defaultdict(dict)
    found = {}
    for entry, is_file in entries.items():
        name = entry[-1]
        if not (word := _WORD.search(name)) or (is_file and _PROSE.search(name)):
            continue
        split, rest = (
            str(word.lastgroup),
            (name[: word.start()], _SHARD.sub("", name[word.end() :])),
        )
        has_rows = is_file and named_format(name) not in (None, "text")
        alike[entry[:-1], None if has_rows else rest][entry] = split
        if is_file and named_format(name) and _WHOLE_NAME.fullmatch(name):
            found[entry] = split
    for group in alike.values():
        if "train" in group.values() and len(set(group.values())) > 1:
            found |= group
    return found
