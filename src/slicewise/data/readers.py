"""Files to documents, as a stream. A text file is one document, and so is a row of the others."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, BinaryIO, NamedTuple, TextIO

import pyarrow as pa

from slicewise.data.records import RIEGELI, array_records, example_fields
from slicewise.files.places import Place
from slicewise.files.tfrecord import tf_records
from slicewise.spec import limits
from slicewise.spec.errors import InputError

PIECE_CHARACTERS = 2**16

# The format is the last suffix, but for compression and a shard's or a copy's number.
_NAMES = {
    kind: re.compile(rf"\.({suffixes})(-\d+(-of-\d+)?| \(\d+\))?(\.gz|\.zstd?)?$", re.I)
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
    r"\.(csv|tsv|xlsx?|docx?|rtf|pdf|zip|tar|tgz|xz|bz2|7z|npy|bin)(\.gz|\.zstd?)?$", re.I
)
# Compression is told by a file's first bytes: browsers unpack downloads and keep their names.
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"P*M\x18": "zstd"}
_MAGIC = {b"PAR1\x15": "parquet", RIEGELI: "arrayrecord"}
_LAST_WORD_END = [re.compile(rf".*\S(?={space})", re.S) for space in (" ", r"\s")]


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    first: bool
    last: bool


def named_format(path: Place) -> str | None:
    return next((kind for kind, name in _NAMES.items() if name.search(path.name)), None)


class Row(NamedTuple):
    where: str
    values: dict[str, Any]


def read_pieces(path: Place, field: str) -> Iterator[tuple[Piece, int]]:
    """Each piece, with the number of the file's bytes read so far."""
    with _opened(path) as file:
        for record in _records(file, path, [field]):
            chunks = [_text(record, field)] if isinstance(record, Row) else record
            for piece in _cut(chunks):
                yield piece, file.tell()


def read_rows(path: Place, fields: list[str]) -> Iterator[tuple[Row, int]]:
    with _opened(path) as file:
        for record in _records(file, path, fields):
            if not isinstance(record, Row):
                raise InputError(f"{path} is plain text; give JSON Lines or Parquet with {fields}")
            yield record, file.tell()


def holds_lists(path: Place, field: str) -> bool:
    """Whether the field's first value is a list of objects, as a chat's messages are."""
    with _opened(path) as file:
        for record in _records(file, path, [field]):
            if not isinstance(record, Row):
                break
            if value := record.values[field]:
                return isinstance(value, list) and isinstance(value[0], dict)
    return False


@contextmanager
def _opened(path: Place) -> Iterator[BinaryIO]:
    if other := _OTHER_FORMATS.search(path.name):
        raise InputError(
            f"{path} is a .{other[1].lower()} file; unpack or convert it to text, "
            "JSON Lines or Parquet"
        )
    try:
        with path.open("rb") as file:
            yield file
    except UnicodeError:
        raise InputError(f"{path} has bytes that are not text; save it as UTF-8") from None
    except PermissionError:
        raise InputError(f"{path} can't be read; check its permissions") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path} is truncated or damaged ({str(error).strip()}); copy or download it again"
        ) from None


def _records(file: BinaryIO, path: Place, fields: list[str]) -> Iterator[Row | Iterable[str]]:
    """Rows that have these fields, or the one document of a text file, in chunks."""
    start = file.read(8)
    file.seek(0)
    if start.startswith(b"version ") and b"git-lfs" in file.read(64):
        raise InputError(f"{path} is a Git LFS pointer; fetch the file with: git lfs pull")
    file.seek(0)
    kind = named_format(path)
    compression = next((c for magic, c in _COMPRESSION.items() if start.startswith(magic)), None)
    kind = next((k for magic, k in _MAGIC.items() if start.startswith(magic)), kind)
    if kind in ("parquet", "arrow", "arrayrecord"):
        if compression:
            raise InputError(f"{path} is compressed as a whole; unpack it")
        if kind == "arrayrecord":
            yield from _examples(array_records(file), file, path, fields)
        else:
            yield from _table(kind, file, path, fields)
        return
    stream: Any = _Unpacked(file, compression, path) if compression else file
    head = (raw := io.BufferedReader(stream)).peek(256)
    # A record's length takes 8 bytes and its checksum 4, and a tf.Example starts with \n.
    if kind == "tfrecord" or (kind is None and re.match(rb"(?s).{4}\0{4}.{4}\n", head)):
        yield from _examples(tf_records(raw), file, path, fields)
        return
    encoding = json.detect_encoding(head[:4])
    # Line ends become \n and a byte order mark goes. Bad bytes stay, to be named with their line.
    text = io.TextIOWrapper(raw, encoding, "surrogateescape")
    # `shard-00.gz` names no format, and Notepad saves `a.jsonl` as `a.jsonl.txt`.
    unclear = kind is None or ".json" in path.name.lower()
    if kind == "jsonl" or (unclear and re.match(r'\s*\{\s*"', head.decode(encoding, "ignore"))):
        yield from _json_lines(text, path, fields)
    else:
        yield _chunks(text, path)


class _Unpacked(io.RawIOBase):
    def __init__(self, file: BinaryIO, compression: str, path: Place) -> None:
        self._file, self._path, self._size = file, path, 0
        self._stream = pa.CompressedInputStream(file, compression)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._size += (size := self._stream.readinto(buffer))
        _check_expansion(self._path, self._size, self._file.tell())
        return int(size)


def _check_expansion(path: Place, unpacked: int, packed: int) -> None:
    if unpacked > max(limits.FREE_EXPANSION, limits.EXPANSION * packed):
        raise InputError(
            f"{path} expands past the limit of {limits.EXPANSION} times its size; "
            "if that is as it should be, save its text uncompressed"
        )


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where}: longer than the limit of {limits.DOCUMENT // limits.MIB} MiB for a row; "
        "split it, or save it as a text file, which has no limit"
    )


def _chunks(text: TextIO, path: Place) -> Iterator[str]:
    line = 1
    while chunk := text.read(PIECE_CHARACTERS):
        try:
            chunk.encode()
        except UnicodeEncodeError as error:
            line += chunk.count("\n", 0, error.start)
            raise _not_text(f"{path}, line {line}", error) from None
        yield chunk
        line += chunk.count("\n")


def _text(row: Row, field: str) -> str:
    value = row.values[field]
    try:
        # Older Parquet writers don't mark their strings as such.
        text = value.decode() if isinstance(value, bytes) else "" if value is None else value
        if isinstance(text, str):
            text.encode()
            return text
    except UnicodeEncodeError as error:
        raise _not_text(row.where, error) from None
    raise InputError(
        f"{row.where}: {field!r} holds a value of type {type(value).__name__}, not text; "
        "set data.field to a field of strings"
    )


def _not_text(where: str, error: UnicodeEncodeError) -> InputError:
    if (half := error.object[error.start]) < "\udc80":  # from JSON's escapes, not from a bad byte
        return InputError(f"{where}: {half!a} is half of a character; remove it")
    return InputError(f"{where}: not UTF-8 text; save the file as UTF-8")


def _json_lines(lines: TextIO, path: Place, fields: list[str]) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: lines.readline(limits.DOCUMENT + 1), ""), 1):
        if len(line) > limits.DOCUMENT:
            raise _too_long(f"{path}, line {number}")
        # Files joined with `cat` have a byte order mark at each seam.
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', error)}); "
                "JSON Lines has one whole object on each line"
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f"{path}, line {number}: not a JSON object; "
                f'JSON Lines has one on each line, such as {{"{fields[-1]}": "..."}}'
            )
        _require(f"{path}, line {number}", fields, row)
        yield Row(f"{path}, line {number}", row)


def _examples(
    records: Iterator[bytes], file: BinaryIO, path: Place, fields: list[str]
) -> Iterator[Row]:
    size = 0
    for number in count(1):
        where = f"{path}, record {number}"
        try:
            if (record := next(records, None)) is None:
                return
            values = example_fields(record)
        except OverflowError:
            raise _too_long(where) from None
        except OSError as error:
            raise OSError(f"record {number}: {error}") from None
        _check_expansion(path, size := size + len(record), file.tell())
        _require(where, fields, values)
        yield Row(where, values)


def _table(kind: str, file: BinaryIO, path: Place, fields: list[str]) -> Iterator[Row]:
    whole, size, numbers = file.seek(0, 2), 0, count(1)
    file.seek(0)
    for rows in (_parquet if kind == "parquet" else _arrow)(file, path, fields):
        _check_expansion(path, size := size + rows.nbytes, whole)
        for row, number in zip(rows.to_pylist(), numbers, strict=False):
            if any(isinstance(v, str | bytes) and len(v) > limits.DOCUMENT for v in row.values()):
                raise _too_long(f"{path}, row {number}")
            yield Row(f"{path}, row {number}", {name: _present(one) for name, one in row.items()})


def _parquet(file: BinaryIO, path: Place, fields: list[str]) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = _columns(path, fields, table.schema_arrow.names)
    sizes = [table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)]
    _check_expansion(path, sum(sizes), file.seek(0, 2))
    # One value may be as large as its row group, and stand in every row.
    rows = min(max(4 * limits.DOCUMENT // max([*sizes, 1]), 1), 256)
    return table.iter_batches(rows, columns=columns, use_threads=False)


def _arrow(file: BinaryIO, path: Place, fields: list[str]) -> Iterator[Any]:
    """Hugging Face's data sets are saved as Arrow streams, and Feather files have an index."""
    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    table = (pa.ipc.open_file if indexed else pa.ipc.open_stream)(file)
    columns = _columns(path, fields, table.schema.names)
    batches = map(table.get_batch, range(table.num_record_batches)) if indexed else table
    return (rows.select(columns) for rows in batches)


def _columns(path: Place, fields: list[str], names: list[str]) -> list[str]:
    _require(str(path), fields, names)
    return fields + ["tools"] * ("tools" in names)


def _present(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _present(part) for key, part in value.items() if part is not None}
    return [_present(part) for part in value] if isinstance(value, list) else value


def _require(where: str, fields: list[str], present: Collection[str]) -> None:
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
            raise InputError(f"{where} has no field {field!r}, only {names}; {remedy}")


def _cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cut where a word ends, which is between tokens. A blank document gives no piece."""
    held, first = "", True
    for chunk in chunks:
        held, start = held + chunk, 0
        while len(held) - start > PIECE_CHARACTERS:
            limit = start + PIECE_CHARACTERS
            ends = (pattern.match(held, start, limit) for pattern in _LAST_WORD_END)
            stop = next((end.end() for end in ends if end), limit)
            yield Piece(held[start:stop], first, last=False)
            start, first = stop, False
        held = held[start:]
    if not first or held.strip():
        yield Piece(held, first, last=True)
