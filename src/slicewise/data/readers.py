"""A data file, in any format, as a stream of rows or of text. An error names its place."""

import bz2
import io
import json
import lzma
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import IO, Any, BinaryIO

from slicewise.files.paths import AnyPath
from slicewise.files.tfrecord import tf_records
from slicewise.spec import limits
from slicewise.spec.errors import InputError, import_extra

Row = dict[str, Any]
_Choose = Callable[[list[str]], list[str]]  # the columns to read, from those of a table
_UNITS = {"text": "line", "jsonl": "line", "tfrecord": "record", "arrayrecord": "record"}
_CHUNK = 2**16

_COMPRESSED = r"\.(?:gz|zstd?|xz|bz2)"
# The format is the last suffix, but for compression and a shard's or a copy's number.
_NAMES = {
    kind: re.compile(rf"\.({suffixes})(-\d+(-of-\d+)?| \(\d+\))?({_COMPRESSED})?$", re.I)
    for kind, suffixes in {
        "parquet": "parquet|pq",
        "arrow": "arrow",
        "tfrecord": "tfrecords?|tfrec",
        "arrayrecord": "array_?records?",
        "jsonl": "jsonl|jsonlines|ndjson|json|jl",
        "text": "txt|text|md|markdown|rst",
    }.items()
}
_OTHER_FORMATS = re.compile(
    r"\.(csv|tsv|xlsx?|docx?|rtf|pdf|epub|warc|avro|orc|zip|tar|tgz|7z|rar|lz4|lzma|br|snappy"
    rf"|npy|bin)({_COMPRESSED})?$",
    re.I,
)
# Compression is told by a file's first bytes: browsers unpack downloads and keep their names.
_COMPRESSION = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"P*M\x18": "zstd",
    b"\xfd7zXZ\x00": "xz",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
}
_MAGIC = {b"PAR1\x15": "parquet", bytes.fromhex("83af70d10d884a3f"): "arrayrecord"}
# A record's length takes 8 bytes and its checksum 4, and a tf.Example starts with \n.
_TFRECORD = re.compile(rb".{4}\0{4}.{4}\n", re.S)

# The fields of tensorflow/core/example/{example,feature}.proto that can hold text.
_SCHEMA = """
name: "example"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type { name: "Feature" field { name: "texts" number: 1 type_name: "Texts" } }
message_type {
  name: "Texts" field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED }
}
"""


@contextmanager
def open_data(path: AnyPath) -> Iterator["DataFile"]:
    """What the caller raises about a row is given the row's place too."""
    data = None
    try:
        with path.open("rb") as file:
            yield (data := DataFile(file, path.name))
    except (InputError, UnicodeError, OverflowError, OSError, _arrow_error()) as error:
        place = f", {_UNITS.get(data.format, 'row')} {data.number}" if data and data.number else ""
        raise InputError(f"{path}{place}: {_explain(error)}") from None


def _arrow_error() -> type[Exception]:
    """PyArrow is imported only for a file that needs it."""
    return sys.modules["pyarrow"].ArrowException if "pyarrow" in sys.modules else OSError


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

    size, decompressed = file.seek(0, 2), 0
    file.seek(0)
    for batch in _parquet(file, choose, size) if kind == "parquet" else _arrow(file, choose):
        decompressed += batch.nbytes
        check_expansion(decompressed, size)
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
    import pyarrow as pa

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


def named_format(name: str) -> str | None:
    return next((kind for kind, pattern in _NAMES.items() if pattern.search(name)), None)


def is_compressed(name: str) -> bool:
    return bool(re.search(f"{_COMPRESSED}$", name, re.I))


def unread_format(name: str) -> str | None:
    """The suffix, of a file that may hold data in a format that there is no reader for."""
    return other[1].lower() if (other := _OTHER_FORMATS.search(name)) else None


def identify(file: BinaryIO, name: str) -> tuple[str, Any]:
    """The format, and a stream of the contents: of characters for text and JSON, else of bytes."""
    if other := unread_format(name):
        raise InputError(
            f"a .{other} file is not read; unpack or convert it to text, JSON Lines or Parquet"
        )
    start = file.read(64)
    file.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise InputError("only a Git LFS pointer; fetch the file with: git lfs pull")
    kind, compression = _marked(start, _MAGIC) or named_format(name), _marked(start, _COMPRESSION)
    if kind in ("parquet", "arrow", "arrayrecord"):
        if compression:
            raise InputError("this format can't be read while compressed as a whole; unpack it")
        return kind, file
    raw: Any = _Decompressed(file, compression) if compression else file
    stream = io.BufferedReader(raw)
    head = stream.peek(256)[:256]
    if kind == "tfrecord" or (kind is None and _TFRECORD.match(head)):
        return "tfrecord", stream
    # Line ends become \n and a byte order mark goes. Bad bytes stay, to be named with their line.
    text = io.TextIOWrapper(stream, json.detect_encoding(head), "surrogateescape")
    opening = "".join(head.decode(text.encoding, "ignore").split())
    # `shard-00.gz` names no format, and Notepad saves `a.jsonl` as `a.jsonl.txt`.
    unclear = kind is None or ".json" in name.lower()
    if kind == "jsonl" or (unclear and opening.startswith(('{"', '[{"'))):
        return "json" if opening.startswith("[") else "jsonl", text
    return "text", text


def check_expansion(decompressed: int, compressed: int) -> None:
    if decompressed > max(limits.FREE_EXPANSION, limits.EXPANSION * compressed):
        raise InputError(
            f"the file expands past the limit of {limits.EXPANSION} times its size; "
            "if that is as it should be, save its text uncompressed"
        )


def _marked(start: bytes, marks: dict[bytes, str]) -> str | None:
    return next((name for mark, name in marks.items() if start.startswith(mark)), None)


class _Decompressed(io.RawIOBase):
    def __init__(self, file: BinaryIO, compression: str) -> None:
        import pyarrow as pa

        self._file, self._size = file, 0
        decompress: Any = {"xz": lzma.LZMAFile, "bz2": bz2.BZ2File}.get(compression)
        self._stream = (
            decompress(file) if decompress else pa.CompressedInputStream(file, compression)
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size: int = self._stream.readinto(buffer)
        except (EOFError, lzma.LZMAError) as error:
            raise OSError(str(error)) from None
        self._size += size
        check_expansion(self._size, self._file.tell())
        return size


def array_records(file: IO[bytes]) -> Iterator[bytes]:
    name = "array_record.python.array_record_module"
    library = import_extra(name, "arrayrecord", "reading ArrayRecord files")
    with tempfile.NamedTemporaryFile() as copy:
        # The library takes only a path, which a file in a bucket lacks.
        if not (local := os.path.isfile(path := str(getattr(file, "name", "")))):
            shutil.copyfileobj(file, copy)
            copy.flush()
        try:
            with closing(library.ArrayRecordReader(path if local else copy.name)) as reader:
                size, count, decompressed = file.seek(0, 2), reader.num_records(), 0
                for index in range(count):
                    record = reader.read()
                    decompressed += len(record)
                    # The file's position tells the caller how far along this is.
                    check_expansion(decompressed, file.seek(size * (index + 1) // count))
                    yield record
        except (RuntimeError, IndexError) as error:
            raise OSError(str(error).partition(";")[0]) from None


def example_fields(record: bytes) -> dict[str, Any]:
    """A feature of one string is that string, and any other is a list."""
    from google.protobuf.message import DecodeError

    if len(record) > limits.DOCUMENT:
        raise OverflowError
    try:
        entries = _example().FromString(record).features.entries
    except DecodeError:
        raise OSError("it is not a tf.Example") from None
    found = {entry.key: list(entry.feature.texts.values) for entry in entries}
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()}


@cache
def _example() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
