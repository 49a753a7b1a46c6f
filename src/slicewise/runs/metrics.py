"""`metrics.jsonl`, with each step once, and the same for TensorBoard and Weights & Biases."""

import json
import math
import mmap
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from slicewise.files.paths import writing
from slicewise.files.tfrecord import as_record
from slicewise.runs.folder import RunFolder
from slicewise.spec.errors import RunError, import_extra

Row = dict[str, Any]


class MetricsWriter:
    """tensorboardX's own writer has a thread that a full disk kills, after which a run hangs."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        """Go on after `step`. Later rows are of steps that were lost, and are dropped."""
        from tensorboardX.proto.event_pb2 import Event

        self._event, self._path = Event, folder.metrics
        self._tracker = open_tracker(folder)
        with writing(self._path):
            self._file = self._path.open("ab")
            self._file.truncate(_end_of(self._path, step))
            folder.tensorboard.mkdir(exist_ok=True)
            self._board = (folder.tensorboard / f"events.out.tfevents.{time.time():f}").open("ab")
            self._show(file_version="brain.Event:2")
            self._show(step=step + 1, session_log={"status": "START"})  # which hides lost steps

    def write(self, row: Row) -> None:
        row = _finite(row)
        scalars = [
            {"tag": key, "simple_value": value}
            for key, value in row.items()
            if key != "step" and isinstance(value, int | float)
        ]
        with writing(self._path):
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
            self._show(step=row["step"], summary={"value": scalars})
        if self._tracker:
            self._tracker.log({key: value for key, value in row.items() if value is not None})

    def sync(self) -> None:
        """Before a checkpoint, so that none exists whose steps could go missing from the log."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        for file in (self._file, self._board):
            with suppress(OSError):  # only what `write` has already failed on is left to write
                file.close()
        if self._tracker:
            self._tracker.finish()

    def _show(self, **fields: Any) -> None:
        content = self._event(wall_time=time.time(), **fields).SerializeToString()
        self._board.write(as_record(content))
        self._board.flush()


def recent_rows(path: Path, step: int) -> list[Row]:
    """The last thousand or so rows up to `step`, in a time that doesn't grow with the run."""
    end = _end_of(path, step)
    if not end:
        return []
    start = max(end - 2**18, 0)
    with path.open("rb") as file:
        file.seek(start)
        lines = file.read(end - start).splitlines()
    if start:
        del lines[0]  # it may be the end of a row
    return [json.loads(line) for line in lines]


def _finite(value: Any) -> Any:
    """JSON has no NaN, and many readers refuse Python's spelling of it."""
    if isinstance(value, dict):
        return {key: _finite(one) for key, one in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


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


def import_wandb() -> Any:
    return import_extra("wandb", "wandb", "run.wandb")


def open_tracker(folder: RunFolder) -> Any:
    """A run keeps its id, and so its page, over resumes. W&B's own variables set all else."""
    if not (config := folder.config()).run.wandb:
        return None
    wandb, (entity, _, project) = import_wandb(), config.run.wandb.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            id=folder.info()["id"],
            resume="allow",
            name=os.getenv("WANDB_NAME") or folder.path.name,
            dir=os.getenv("WANDB_DIR") or folder.metrics.parent,
            config=config.model_dump(mode="json"),
            settings={"console": "off", "quiet": True},
        )
    except wandb.Error as error:
        raise RunError(
            f"run.wandb={config.run.wandb}: {error}; run wandb login, or set WANDB_MODE=offline"
        ) from None
    # W&B's own count can't go back, as ours does after a failure.
    run.define_metric("*", step_metric="step")
    return run
