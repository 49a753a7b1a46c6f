"""`metrics.jsonl`, with each step once, and the same for TensorBoard."""

import json
import math
import mmap
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_float
from pathlib import Path
from typing import Any, BinaryIO

from slicewise.files.paths import writing
from slicewise.files.tfrecord import as_record
from slicewise.runs.folder import RunFolder
from slicewise.runs.tracker import Tracker

Row = dict[str, Any]


class MetricsWriter:
    def __init__(self, folder: RunFolder, step: int, tracker: Tracker) -> None:
        """Go on after `step`. Later rows are of steps that were lost, and are dropped."""
        self._path, self._tracker = folder.metrics, tracker
        with writing(self._path):
            self._file = self._path.open("ab")
            self._file.truncate(_end_of(self._path, step))
        self._board = _Board(folder.tensorboard, step)

    def write(self, row: Row) -> None:
        row = _finite(row)
        with writing(self._path):
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
        self._board.write(row)
        self._tracker.log(row)

    def sync(self) -> None:
        """Before a checkpoint, so that none exists whose steps could go missing from the log."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # only what `write` has already failed on is left to write
            self._file.close()
        self._board.close()


class _Board:
    """TensorBoard's event file, which a run can do without. Its three kinds of `Event` are encoded
    here: tensorboardX is slow to import, and a full disk kills its thread, which hangs the run."""

    def __init__(self, folder: Path, step: int) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        with self._or_given_up():
            folder.mkdir(exist_ok=True)
            self._file = (folder / f"events.out.tfevents.{time.time():f}").open("ab")
        self._add(_field(3, b"brain.Event:2"))  # file_version
        # A session_log with the status START, which hides lost steps.
        self._add(_field(2, step + 1) + _field(7, _field(1, 1)))

    def write(self, row: Row) -> None:
        values = [
            _field(
                1, _field(1, key.encode()) + b"\x15" + bytes(c_float(value))
            )  # tag, simple_value
            for key, value in row.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._add(_field(2, row["step"]) + _field(5, b"".join(values)))  # step, summary

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def _add(self, fields: bytes) -> None:
        if self._file:
            with self._or_given_up():
                self._file.write(as_record(struct.pack("<Bd", 0x09, time.time()) + fields))
                self._file.flush()

    @contextmanager
    def _or_given_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            print(f"{self._folder} gets no more rows ({error}); the run goes on", file=sys.stderr)


def _field(number: int, value: int | bytes) -> bytes:
    """In Protocol Buffers' encoding: a whole number, or a text or a message after its length."""
    if isinstance(value, int):
        return bytes([number << 3]) + _varint(value)
    return bytes([number << 3 | 2]) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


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
