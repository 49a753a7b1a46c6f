"""An export is written under a hidden name, and takes its own only when it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slicewise.files.paths import cache_root, files_in, locate, remove_folder, sync
from slicewise.spec.errors import InputError, RunError


@contextmanager
def drafted(target: str, is_folder: bool) -> Iterator[Path]:
    place = locate(target)
    if is_folder and (place.is_file() or any(place.glob("*"))):
        raise InputError(f"{target} is not empty; export to a new folder, or remove that one")
    if not is_folder and place.exists():
        raise InputError(f"{target} exists; export to a new file, or remove that one")
    final = place.resolve() if isinstance(place, Path) else cache_root() / "export"
    draft = final.with_name(f".{final.name}.partial-{os.getpid()}")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.mkdir() if is_folder else draft.touch()
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}") from None
    try:
        yield draft
        if isinstance(place, Path):
            for written in (*draft.rglob("*"), draft):
                sync(written)
            draft.replace(final)
        elif is_folder:  # the config goes last, so that a folder which has it has all
            for name in sorted(files_in(draft), key=lambda name: name == "config.json"):
                (place / name).copy_from(draft / name)
        else:
            place.copy_from(draft)
    except OSError as error:
        raise RunError(f"{target} was not written: {error}") from None
    finally:
        remove_folder(draft) if is_folder else draft.unlink(missing_ok=True)
