"""`metrics.jsonl`, with each step once, and the same figures for TensorBoard."""

import json
import math
import mmap
import os
from pathlib import Path
from typing import Any

from slicewise.runs.folder import RunFolder

Row = dict[str, Any]


class MetricsWriter:
    def __init__(self, folder: RunFolder, step: int) -> None:
        """Go on after `step`. Later rows are of steps that were lost, and are dropped."""
        from tensorboardX import SummaryWriter

        self._file = folder.metrics.open("ab", buffering=0)
        self._file.truncate(_end_of(folder.metrics, step))
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=step + 1, flush_secs=2)

    def write(self, row: Row) -> None:
        # JSON has no NaN, and many readers refuse Python's spelling of it.
        row = {key: None if _not_finite(value) else value for key, value in row.items()}
        self._file.write(json.dumps(row).encode() + b"\n")
        for key, value in row.items():
            if key != "step" and value is not None:
                self._board.add_scalar(key, value, row["step"])

    def sync(self) -> None:
        """Before a checkpoint, so that none exists whose steps could go missing from the log."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._board.close()


class NoMetrics:
    """For the hosts that don't log."""

    def write(self, row: Row) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


def recent_rows(path: Path, step: int) -> list[Row]:
    """The last thousand or so rows up to `step`, in a time that doesn't grow with the run."""
    end = _end_of(path, step)
    if not end:
        return []
    start = max(end - 2**18, 0)
    with path.open("rb") as file:
        file.seek(start)
        return [json.loads(line) for line in file.read(end - start).splitlines()[bool(start) :]]


def _not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _end_of(path: Path, step: int) -> int:
    """Where the last whole row at or before `step` ends."""
    if not path.exists() or not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            try:
                if json.loads(text[start:end])["step"] <= step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # what a crash left of a row
            end = start
        return end
