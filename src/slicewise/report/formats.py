"""The kinds of file that commands write, and how to tell one that nobody has edited since."""

import csv
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from slicewise.spec import limits

_BLANK = "slicewise:" + "0" * 16
_CHECKSUM = re.compile(r"slicewise:[0-9a-f]{16}")
_OPENING_BYTES = 4096


class Format(NamedTuple):
    """A file holds a checksum of itself, so it is known wherever it is moved to."""

    opening: str  # a pattern for the start of every such file
    insert: Callable[[str, str], str]  # puts a checksum into a text
    needs_checksum: bool = False  # since an edit may well take it out, and leave the opening

    def signed(self, text: str) -> str:
        blank = self.insert(text, _BLANK)
        return blank.replace(_BLANK, _checksum(blank))

    def is_replaceable(self, path: Path, new: str | None = None) -> bool:
        """Without the `new` text, whether it may prove so."""
        with path.open("rb") as file:  # which may be a corpus, too large to read
            start = file.read(_OPENING_BYTES)
            if not re.match(self.opening, start.decode(errors="replace")):
                return False
            old = (start + file.read()).decode(errors="replace")
        if found := _CHECKSUM.search(old):
            return found[0] == _checksum(old.replace(found[0], _BLANK))
        return not self.needs_checksum or new is None or _fields(old) <= _fields(new)


def _checksum(text: str) -> str:
    return "slicewise:" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _fields(text: str) -> set[str]:
    return set(re.split("[,\n]", text))


def _comment(checksum: str) -> str:
    return f"Once edited, this file is never replaced ({checksum})."


def _as_second_line(text: str, checksum: str) -> str:
    return text.replace("\n", f"\n# {_comment(checksum)}\n", 1)


def _as_column(table: str, checksum: str) -> str:
    """CSV has no comments."""
    header, *rows = csv.reader(io.StringIO(table))
    file = io.StringIO()
    lines = [[*header, "checksum"], *([*row, checksum] for row in rows)]
    csv.writer(file, lineterminator="\n").writerows(lines)
    return file.getvalue()


PAGE = Format(
    r"(?s)<!doctype html>\n.*<title>.* · Slicewise</title>\n<style>",
    lambda page, checksum: f"{page}\n<!-- {_comment(checksum)} -->\n",
)
TABLE = Format("name,series,benchmark,accelerator,submitter,", _as_column, needs_checksum=True)
LAYOUT = Format(r"# Planned for \d+ x ", _as_second_line, needs_checksum=True)
JOB_CONFIG = Format(r"version: \d+\n(#.*\n)?run:\n  dir: ", _as_second_line)
JOB_SCRIPT = Format(
    r"#!/bin/bash\n(# .*\n)?#SBATCH .*\n#SBATCH --job-name=slicewise-.*\n(#SBATCH .*\n){2}[^#]",
    _as_second_line,
)


def is_saved_step(path: Path) -> bool:
    """Whether `compile --save` made this archive, and nothing has been added to it."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("header.json") as file:
            header = json.loads(file.read(limits.CONFIG))
            own = {"header.json", "outer", *header["figures"]}
            return "made_for" in header and own.issuperset(archive.namelist())
    except (ValueError, KeyError, TypeError, RuntimeError, zipfile.BadZipFile):
        return False
