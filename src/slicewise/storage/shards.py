"""Tensors to safetensors files of a bounded size, with an index if there are several."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from slicewise.families.tensor_files import INDEX, SINGLE


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], limit: float) -> None:
    """One shard is in memory at a time."""
    names: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    size = total = 0

    def flush() -> None:
        write_tensors(folder / str(len(names)), held)
        names.append(list(held))
        held.clear()

    for name, array in tensors:
        if held and size + array.nbytes > limit:
            flush()
            size = 0
        held[name] = array.copy()  # in rows, and free of the stack that it was cut from
        size, total = size + array.nbytes, total + array.nbytes
    flush()
    count = len(names)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / (file if count > 1 else SINGLE))
    if count > 1:
        places = {name: file for file, own in zip(files, names, strict=True) for name in own}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def write_tensors(file: Path, tensors: dict[str, np.ndarray]) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # the library makes it private
