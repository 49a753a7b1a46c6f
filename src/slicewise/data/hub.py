"""Files from the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from slicewise.spec.errors import InputError

_COMMIT = r"@[0-9a-f]{40}\b"


def is_hub_id(name: str) -> bool:
    """`org/name`, with an optional `@revision`."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", name))


def pinned(name: str, files: Sequence[str], kind: str = "model") -> str:
    """With the commit that its revision stands for today, at which the files are fetched."""
    if re.search(_COMMIT, name):
        return name
    return f"{name.partition('@')[0]}@{download(name, files, kind=kind).name}"


def unpinned(name: str) -> str:
    return re.sub(_COMMIT, "", name)


def download(name: str, files: Sequence[str], progress: bool = False, kind: str = "model") -> Path:
    """The cached folder, named after its commit, with those of the files that it has."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            shown = progress and not are_progress_bars_disabled()
            super().__init__(*arguments, **options | {"disable": None if shown else True})

    model, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                model,
                repo_type=kind,
                revision=revision or None,
                allow_patterns=list(files),
                tqdm_class=Bar,
            )
        )
    except (OSError, ValueError) as error:
        causes = (error, error.__cause__)
        status = {getattr(getattr(one, "response", None), "status_code", 0) for one in causes}
        if any(isinstance(one, errors.GatedRepoError) for one in causes):
            remedy = "is gated; accept its terms on its hub page, and set HF_TOKEN"
        elif any(isinstance(one, errors.RevisionNotFoundError) for one in causes):
            remedy = f"has no revision {revision}; give a branch, a tag or a commit"
        elif status & {401, 403, 404} or isinstance(error, errors.HFValidationError):
            remedy = (
                "is not on this disk, and the hub does not offer it; check the spelling, "
                f"and for a private {kind} set HF_TOKEN"
            )
        elif getattr(error, "errno", None):
            remedy = f"can't be downloaded ({error}); HF_HOME moves the cache"
        else:
            remedy = (
                "is not on this disk, and the hub can't be reached; check the path, the network "
                "and HF_HUB_OFFLINE, or download it elsewhere and give its folder"
            )
        raise InputError(f"{name} {remedy}") from None
