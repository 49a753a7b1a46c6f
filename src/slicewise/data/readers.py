"""Files to documents, as a stream. A text file is one document, and so is a row of the others."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import pyarrow as pa

from slicewise.spec.errors import InputError

PIECE_CHARACTERS = 2**16

# The format is the last suffix, but for compression and a copy's number: `a.jsonl (1).gz`.
_NAMES = {
    kind: re.compile(rf"\.({suffixes})( \(\d+\))?(\.gz|\.zstd?)?$", re.I)
    for kind, suffixes in {
        "parquet": "parquet|pq",
        "jsonl": "jsonl|jsonlines|ndjson|json|jl",
        "text": "txt|text|md|markdown|rst",
    }.items()
}
_OTHER_FORMATS = re.compile(
    r"\.(csv|tsv|xlsx?|docx?|rtf|pdf|zip|tar|tgz|xz|bz2|7z|arrow|npy|bin)(\.gz|\.zstd?)?$", re.I
)
# Compression is told by a file's first bytes: browsers unpack downloads and keep their names.
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"P*M\x18": "zstd"}
_LAST_WORD_END = [re.compile(rf".*\S(?={space})", re.S) for space in (" ", r"\s")]


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    first: bool
    last: bool


def named_format(path: Path) -> str | None:
    return next((kind for kind, name in _NAMES.items() if name.search(path.name)), None)


def read_pieces(path: Path, field: str) -> Iterator[tuple[Piece, int]]:
    """Each piece, with the number of the file's bytes read so far."""
    if other := _OTHER_FORMATS.search(path.name):
        raise InputError(
            f"{path} is a .{other[1].lower()} file; unpack or convert it to text, "
            "JSON Lines or Parquet"
        )
    try:
        with path.open("rb") as file:
            for document in _documents(file, path, field):
                for piece in _cut(document):
                    yield piece, file.tell()
    except UnicodeError:
        raise InputError(f"{path} has bytes that are not text; save it as UTF-8") from None
    except PermissionError:
        raise InputError(f"{path} can't be read; check its permissions") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path} is truncated or damaged ({str(error).strip()}); copy or download it again"
        ) from None


def _documents(file: BinaryIO, path: Path, field: str) -> Iterator[Iterable[str]]:
    start = file.read(8)
    file.seek(0)
    if start.startswith(b"version ") and b"git-lfs" in file.read(64):
        raise InputError(f"{path} is a Git LFS pointer; fetch the file with: git lfs pull")
    file.seek(0)
    kind = named_format(path)
    compression = next((c for magic, c in _COMPRESSION.items() if start.startswith(magic)), None)
    if kind == "parquet" and compression:
        raise InputError(f"{path} is a Parquet file in an archive; unpack it")
    if kind == "parquet" or start.startswith(b"PAR1\x15"):
        yield from ([text] for text in _parquet(file, path, field))
        return
    stream: Any = pa.CompressedInputStream(file, compression) if compression else file
    head = (raw := io.BufferedReader(stream)).peek(256)
    encoding = json.detect_encoding(head[:4])
    # Line ends become \n and a byte order mark goes. Bad bytes stay, to be named with their line.
    text = io.TextIOWrapper(raw, encoding, "surrogateescape")
    # `shard-00.gz` names no format, and Notepad saves `a.jsonl` as `a.jsonl.txt`.
    unclear = kind is None or ".json" in path.name.lower()
    if kind == "jsonl" or (unclear and re.match(r'\s*\{\s*"', head.decode(encoding, "ignore"))):
        yield from ([document] for document in _json_lines(text, path, field))
    else:
        yield _chunks(text, path)


def _chunks(text: TextIO, path: Path) -> Iterator[str]:
    line = 1
    while chunk := text.read(PIECE_CHARACTERS):
        yield _valid(chunk, path, line)
        line += chunk.count("\n")


def _valid(text: str, path: Path, line: int, one_line: bool = False) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += 0 if one_line else text.count("\n", 0, error.start)
        if (half := text[error.start]) < "\udc80":  # from JSON's escapes, and not from a bad byte
            raise InputError(
                f"{path}, line {line}: {half!a} is half of a character; remove it"
            ) from None
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text


def _json_lines(lines: TextIO, path: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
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
                f'JSON Lines has one on each line, such as {{"{field}": "..."}}'
            )
        if field not in row:
            raise _missing(f"{path}, line {number}", field, row)
        if not isinstance(row[field], str):
            _require_null(f"{path}, line {number}", field, row[field])
        yield _valid(row[field] or "", path, number, one_line=True)


def _parquet(file: BinaryIO, path: Path, field: str) -> Iterator[str]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    if field not in table.schema_arrow.names:
        raise _missing(str(path), field, table.schema_arrow.names)
    for rows in table.iter_batches(256, columns=[field], use_threads=False):
        column = rows.column(0)
        # Older writers don't mark their strings as such.
        texts = column.cast(pa.large_string()) if "binary" in str(column.type) else column
        for text in texts.to_pylist():
            if not isinstance(text, str):
                _require_null(str(path), field, text)
            yield text or ""


def _missing(where: str, field: str, present: Iterable[str]) -> InputError:
    return InputError(
        f"{where} has no field {field!r}, only {', '.join(map(repr, present)) or 'none'}; "
        "set data.field to the one with the text"
    )


def _require_null(where: str, field: str, value: Any) -> None:
    if value is not None:
        raise InputError(
            f"{where}: {field!r} holds a value of type {type(value).__name__}, not text; "
            "set data.field to a field of strings"
        )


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
