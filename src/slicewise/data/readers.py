"""A data file as a stream of rows, or of text. Any error names the place that was being read."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from slicewise.data.formats import check_expansion, identify
from slicewise.data.records import array_records, example_fields
from slicewise.files.paths import AnyPath
from slicewise.files.tfrecord import tf_records
from slicewise.spec import limits
from slicewise.spec.errors import InputError

Row = dict[str, Any]
_Choose = Callable[[list[str]], list[str]]  # the columns to read, from those of a table
_UNITS = {"text": "line", "jsonl": "line", "tfrecord": "record", "arrayrecord": "record"}
_CHUNK = 2**16


@contextmanager
def open_data(path: AnyPath) -> Iterator["DataFile"]:
    """What the caller raises about a row is given the row's place too."""
    data = None
    try:
        with path.open("rb") as file:
            yield (data := DataFile(file, path.name))
    except (InputError, UnicodeError, OverflowError, OSError, pa.ArrowException) as error:
        place = f", {_UNITS.get(data.format, 'row')} {data.number}" if data and data.number else ""
        raise InputError(f"{path}{place}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    match error:
        case InputError():
            return str(error)
        case UnicodeEncodeError() if (half := error.object[error.start]) < "\udc80":
            return f"{half!a} is half of a character; remove it"  # from one of JSON's escapes
        case UnicodeError():
            return "not UTF-8 text; save the file as UTF-8"
        case OverflowError():
            return (
                f"longer than the limit of {limits.DOCUMENT // limits.MIB} MiB; split it, or save "
                "it as a text file, which has no limit"
            )
        case PermissionError():
            return "it can't be read; check its permissions"
    return f"truncated or damaged ({str(error).strip()}); copy or download the file again"


class DataFile:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.format, self._stream = identify(file, name)
        self.tell = file.tell  # the bytes read so far
        self.number = 0  # of the line, row or record at hand

    def text(self) -> Iterator[str]:
        """A text file, in chunks."""
        self.number = 1
        while chunk := self._stream.read(_CHUNK):
            try:
                chunk.encode()
            except UnicodeEncodeError as error:
                self.number += chunk.count("\n", 0, error.start)
                raise
            yield chunk
            self.number += chunk.count("\n")

    def rows(self, fields: list[str], optional: Collection[str] = ()) -> Iterator[Row]:
        """Each has these fields, the optional ones if the file does, and maybe others."""
        match self.format:
            case "jsonl":
                rows = _json_lines(self._stream)
            case "json":
                rows = _json_array(self._stream)
            case "parquet" | "arrow":
                rows = _table(self.format, self._stream, fields, optional)
            case "tfrecord":
                rows = map(example_fields, tf_records(self._stream))
            case "arrayrecord":
                rows = map(example_fields, array_records(self._stream))
            case _:
                raise InputError(f"plain text has no fields; give rows with {' and '.join(fields)}")
        self.number = 1
        for row in rows:
            if row is not None:
                if not isinstance(row, dict):
                    raise InputError(f'not a JSON object, such as {{"{fields[-1]}": "..."}}')
                _require(fields, row)
                yield row
            self.number += 1


def _json_lines(stream: Any) -> Iterator[Any]:
    while line := stream.readline(limits.DOCUMENT + 1):
        if len(line) > limits.DOCUMENT:
            raise OverflowError
        # Files joined with `cat` have a byte order mark at each seam.
        line = line.strip().lstrip("\ufeff")
        yield _json(line) if line else None


def _json_array(stream: Any) -> Iterator[Any]:
    text = stream.read(limits.DOCUMENT + 1)
    if len(text) > limits.DOCUMENT:
        most = limits.DOCUMENT // limits.MIB
        raise InputError(f"a JSON array is read whole, up to {most} MiB; save it as JSON Lines")
    return iter(_json(text))


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = error if "\n" in text else getattr(error, "msg", error)
        raise InputError(
            f"not valid JSON ({cause}); give one whole object on each line, or one array of them"
        ) from None


def _table(
    kind: str, file: BinaryIO, fields: list[str], optional: Collection[str]
) -> Iterator[Row]:
    def choose(names: list[str]) -> list[str]:
        _require(fields, names)
        return [name for name in names if name in (*fields, *optional)]

    size, unpacked = file.seek(0, 2), 0
    file.seek(0)
    for batch in _parquet(file, choose, size) if kind == "parquet" else _arrow(file, choose):
        unpacked += batch.nbytes
        check_expansion(unpacked, size)
        for row in batch.to_pylist():
            if any(isinstance(v, str | bytes) and len(v) > limits.DOCUMENT for v in row.values()):
                raise OverflowError
            yield {name: _without_nulls(value) for name, value in row.items()}


def _parquet(file: BinaryIO, choose: _Choose, size: int) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = choose(table.schema_arrow.names)
    groups = [table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)]
    check_expansion(sum(groups), size)
    # One value may be as large as its row group, and stand in every row.
    rows = min(max(4 * limits.DOCUMENT // max([*groups, 1]), 1), 256)
    return table.iter_batches(rows, columns=columns, use_threads=False)


def _arrow(file: BinaryIO, choose: _Choose) -> Iterator[Any]:
    """Hugging Face's data sets are saved as Arrow streams, and Feather files have an index."""
    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    table = pa.ipc.open_file(file) if indexed else pa.ipc.open_stream(file)
    columns = choose(table.schema.names)
    batches = map(table.get_batch, range(table.num_record_batches)) if indexed else table
    return (batch.select(columns) for batch in batches)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):  # Arrow's map type
        return _without_nulls(dict(value))
    return [_without_nulls(part) for part in value]


def _require(fields: list[str], present: Collection[str]) -> None:
    for field in fields:
        if field not in present:
            remedy = "set data.field to the one with the text"
            if "messages" in present:
                remedy = "for chats, set data.field=messages"
            elif "prompt" in present and "completion" in present:
                remedy = "to train on the completions, set data.prompt_field=prompt"
            elif len(fields) > 1:
                remedy = "set data.prompt_field and data.field to two of them"
            names = ", ".join(map(repr, present)) or "none"
            raise InputError(f"there is no field {field!r}, only {names}; {remedy}")
