"""The files that options such as --html name: checked before the work, and written after it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from slicewise.spec.errors import InputError

AnyPath = str | os.PathLike[str]


class Outputs:
    def __init__(self, inputs: Iterable[object], **by_option: AnyPath | None) -> None:
        self._files: dict[str, Path] = {}
        taken = [_resolved(one) for one in inputs if isinstance(one, str | os.PathLike)]
        for option, name in by_option.items():
            if name is None:
                continue
            self._files[option] = file = _resolved(name)
            if file in taken:
                raise InputError(f"--{option} {name} would overwrite an input or output; rename it")
            if file.is_dir() or not file.parent.is_dir():
                raise InputError(f"--{option} {name} should be a file in a folder that exists")
            taken.append(file)

    def write(self, **contents: Callable[[], str]) -> None:
        """Only those that were asked for are made."""
        for option, file in self._files.items():
            try:
                file.write_text(contents[option](), "utf-8")
            except OSError as error:
                raise InputError(f"--{option} {file} can't be written: {error.strerror}") from None


def _resolved(name: AnyPath) -> Path:
    return Path(os.path.expanduser(name)).resolve()
