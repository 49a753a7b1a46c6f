"""Slicewise's own files, as they were when the command began."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
_VARIABLE = re.compile(rb"""["']([A-Z][A-Z0-9_]*)["']""")
# The code that tracing runs. The variables of `joining` name the job, and differ at each start.
_TRACED = re.compile(r"(model|ops|parallel|spec|training)/(?!joining).*\.py")
_at_start: dict[str, bytes] = {}


class OwnSource(NamedTuple):
    digest: str
    variables: set[str]  # of the environment, that it may read


def note_source() -> None:
    """Before the package's code is imported. If some already is, a script may have changed it."""
    if "jax" not in sys.modules and "slicewise.spec.config" not in sys.modules:
        with suppress(OSError):
            _at_start.update(_read())


def is_unedited() -> bool:
    """After an edit, a module may have been imported in its old form or in its new."""
    try:
        return _read() == _at_start
    except OSError:  # as when an editor is replacing a file
        return False


@cache
def own_source() -> OwnSource | None:
    """None if it was not noted."""
    if not _at_start:
        return None
    digest, variables = hashlib.sha256(), set()
    for name, content in sorted(_at_start.items()):
        digest.update(b"%s %d %s" % (os.fsencode(name), len(content), content))
        if _TRACED.fullmatch(name):
            variables |= {word.decode() for word in _VARIABLE.findall(content)}
    return OwnSource(digest.hexdigest(), variables)


def _read() -> dict[str, bytes]:
    """Native libraries and tables too, but not what Python and editors leave."""
    found = {}
    for folder, below, names in os.walk(_PACKAGE, followlinks=True):
        below[:] = [name for name in below if name != "__pycache__" and name[0] != "."]
        for path in (os.path.join(folder, name) for name in names if name[0] != "."):
            with open(path, "rb") as file:
                found[path[len(str(_PACKAGE)) + 1 :]] = file.read()
    return found
