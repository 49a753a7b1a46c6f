"""An export is written under a hidden name, and takes its own only when it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from slicewise.files.bucket import BucketPath
from slicewise.files.paths import cache_root, drafted, files_in, locate
from slicewise.spec.errors import InputError, RunError


@contextmanager
def export_draft(target: str, is_folder: bool) -> Iterator[Path]:
    place, began = locate(target), False
    if is_folder and (place.is_file() or any(place.glob("*"))):
        raise InputError(f"{target} is not empty; export to a new folder, or remove that one")
    if not is_folder and place.exists():
        raise InputError(f"{target} exists; export to a new file, or remove that one")
    try:
        with drafted(place.resolve()) if isinstance(place, Path) else _uploaded(place) as draft:
            draft.mkdir() if is_folder else draft.touch()
            began = True
            yield draft
    except OSError as error:
        if began:
            raise RunError(f"{target} was not written: {error}") from None
        raise InputError(f"{target} can't be written: {error.strerror}") from None


@contextmanager
def _uploaded(place: BucketPath) -> Iterator[Path]:
    cache_root().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export.", dir=cache_root()) as folder:
        yield (draft := Path(folder, "export"))
        if draft.is_file():
            place.copy_from(draft)
        else:  # the config goes last, so that a folder which has it has all
            for name in sorted(files_in(draft), key=lambda name: name == "config.json"):
                (place / name).copy_from(draft / name)
