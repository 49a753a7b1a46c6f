"""The files of a Hugging Face data set, on the hub or on a disk, chosen by subset and split."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from slicewise.data.hub import download
from slicewise.spec.errors import InputError

_ON_HUB = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+(?:@[\w.-]+)?)(?:/(.*)|:(.*))?")
# What a file's name or folder says of its split, where the data set's card says nothing.
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def is_data_set(name: str) -> bool:
    folder, colon, _ = os.path.expanduser(name).partition(":")
    saved = os.path.isfile(os.path.join(folder, "dataset_dict.json"))
    chosen = bool(colon) and os.path.isdir(folder) and not os.path.exists(name)
    return name.startswith("hf://") or saved or chosen


def data_set_files(name: str) -> list[Path]:
    """`hf://datasets/ORG/NAME` or a folder, and then `:SPLIT` or `:SUBSET:SPLIT`, or a pattern."""
    if remote := _ON_HUB.fullmatch(name):
        place, pattern, choice = remote.groups()
    elif name.startswith("hf://"):
        raise InputError(
            f"{name} should be hf://datasets/ORG/NAME, with :SPLIT or /PATTERN after it"
        )
    else:
        (place, _, choice), pattern = os.path.expanduser(name).partition(":"), None

    def fetch(patterns: list[str]) -> dict[str, Path]:
        wanted = [one.replace("**/", "*") for one in patterns]
        folder = download(place, wanted, progress=True, kind="dataset") if remote else place
        found = (glob.glob(one, root_dir=folder, recursive=True) for one in patterns)
        return {file: Path(folder, file) for files in found for file in files}

    subset, _, split = (choice or "train").rpartition(":")
    if not re.fullmatch(r"\w+", split):
        raise InputError(f"{name}: a split is taken whole; give its name, such as train")
    if pattern:
        files = fetch([pattern, f"{pattern}/**"])
    elif patterns := _listed(fetch(["README.md"]).get("README.md"), name, subset, split):
        files = fetch(patterns)
    else:
        inside, words = f"{subset}/" * bool(subset), _SPLITS.get(split, split)
        named = [f"{inside}**/*{one}*{below}" for one in words.split("|") for below in ("", "/**")]
        own = re.compile(rf"(^|[-._ /\d])({words})[-._ /\d]")
        files = {key: file for key, file in fetch(named).items() if own.search(key)}
        files = files or (fetch([f"{inside}**"]) if split == "train" else {})
    return sorted(file for file in files.values() if file.is_file())


def _listed(card: Path | None, name: str, subset: str, split: str) -> list[str]:
    """The patterns in the `configs` at the top of its README."""
    from huggingface_hub import metadata_load

    def paths(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    try:
        configs = (metadata_load(card) or {}).get("configs") if card else None
        if not (subsets := {one["config_name"]: one for one in configs or ()}):
            return []
        usual = [n for n, one in subsets.items() if one.get("default") or n == "default"]
        chosen = subsets.get(subset or (usual or [*subsets] * (len(subsets) == 1) or [""])[0])
        if not chosen:
            raise InputError(
                f"{name} should name a subset, as in NAME:SUBSET:SPLIT; it has "
                + ", ".join([*map(str, subsets)][:20])
            )
        entries = paths(chosen.get("data_files") or "**")
        splits = {one["split"]: one["path"] for one in entries if isinstance(one, dict)}
        if split not in (splits := splits or {"train": entries}):
            raise InputError(f"{name} has no split {split}; use one of {', '.join(splits)}")
        patterns = [os.path.join(chosen.get("data_dir", ""), one) for one in paths(splits[split])]
        # The card is someone else's, and may not choose among this machine's other files.
        return [one for one in patterns if not os.path.isabs(one) and ".." not in Path(one).parts]
    except InputError:
        raise
    except Exception as error:  # a card can hold anything
        raise InputError(f"{name}: its README.md is damaged ({error}); give a pattern") from None
