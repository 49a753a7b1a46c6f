"""The TFRecord format: a length N and N bytes, each followed by its checksum."""

import io
import struct
from collections.abc import Iterator

import google_crc32c

from slicewise.spec import limits


def as_record(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def tf_records(stream: io.BufferedReader) -> Iterator[bytes]:
    def checked(size: int) -> bytes:
        if _checksum(content := stream.read(size)) != stream.read(4):
            raise OSError("its checksum is wrong")
        return content

    while stream.peek(1):
        (size,) = struct.unpack("<Q", checked(8))
        if size > limits.DOCUMENT:
            raise OverflowError
        yield checked(size)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
