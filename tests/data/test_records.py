import gzip
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from support import corpus_of, documents_of, prose, shared_file, train
from tensorboardX.record_writer import RecordWriter

from slicewise import InputError

TEXTS = ["first\nline", "naïve 日本 😀", prose(3000)]
EXPECTED = [[*text.encode(), 256] for text in TEXTS]


def field(number, content):
    """A protobuf field with a length, as the encoding's specification gives it."""
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def example(text, name="text"):
    numbers = field(1, b"id") + field(2, field(3, field(1, b"\x07")))
    words = field(1, name.encode()) + field(2, field(1, field(1, text.encode())))
    return field(1, field(1, numbers) + field(1, words))


def tfrecord(name, records):
    writer = RecordWriter(name)  # TensorBoard's event files are TFRecord files
    for record in records:
        writer.write(record)
    writer.close()
    return name


def arrayrecord(name, records, options="group_size:1"):
    library = pytest.importorskip("array_record.python.array_record_module")
    writer = library.ArrayRecordWriter(name, options)
    for record in records:
        writer.write(record)
    writer.close()
    return name


@pytest.mark.parametrize(
    "write, name",
    [
        (tfrecord, "c4-train.tfrecord-00000-of-01024"),
        (tfrecord, "A.TFRECORDS"),
        (arrayrecord, "c4-train.array_record-00000-of-00002"),
        (arrayrecord, "a.arrayrecord"),
    ],
)
def test_records_give_their_texts_in_a_folder_and_under_any_name(write, name):
    Path("d").mkdir()
    write(f"d/{name}", map(example, TEXTS))
    assert documents_of("d") == EXPECTED
    assert documents_of(Path("d", name).rename("shard-0")) == EXPECTED


def test_compressed_and_grouped_records_give_the_same():
    plain = Path(tfrecord("a", map(example, TEXTS))).read_bytes()
    Path("a.tfrecord.gz").write_bytes(gzip.compress(plain))
    assert documents_of("a.tfrecord.gz") == EXPECTED
    assert documents_of(arrayrecord("b", map(example, TEXTS), "group_size:2")) == EXPECTED


@pytest.mark.parametrize("write", [tfrecord, arrayrecord])
@pytest.mark.parametrize("damage", ["flipped", "cut", "no example"])
def test_a_damaged_record_is_an_error_that_names_the_file(write, damage):
    records = [*map(example, TEXTS), *[b"\xff\xff"] * (damage == "no example")]
    file = Path(write(f"bad.{write.__name__}", records))
    content = bytearray(file.read_bytes())
    content[1000] ^= damage == "flipped"
    file.write_bytes(content[:1200] if damage == "cut" else content)
    with pytest.raises(InputError, match=rf"{file}, record \d: truncated or damaged"):
        corpus_of(str(file))


def test_a_missing_feature_and_one_of_numbers_are_named():
    tfrecord("a.tfrecord", [example("a", "body")])
    with pytest.raises(InputError, match="record 1: there is no field 'text', only 'id', 'body'"):
        corpus_of("a.tfrecord")
    with pytest.raises(InputError, match=r"record 1: 'id' holds .* not text"):
        corpus_of("a.tfrecord", field="id")


def test_a_prompt_and_its_completion_can_be_features():
    record = example("2+2=", "prompt") + example("4", "completion")  # protobuf merges the two
    tfrecord("a.tfrecord", [record])
    assert documents_of("a.tfrecord", prompt_field="prompt") == [[*b"2+2=4", 256]]


def test_a_missing_extra_is_named(monkeypatch):
    arrayrecord("a", [example("text")])
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(InputError, match=r"pip install 'slicewise\[arrayrecord\]'"):
        corpus_of("a")


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_streams_and_files_give_their_rows(writer):
    table = pa.table({"id": [1, 2, 3], "text": TEXTS})
    with writer("a.arrow", table.schema) as file:
        file.write_table(table, 2)
    assert documents_of("a.arrow") == EXPECTED


@pytest.mark.slow
def test_c4_as_maxtext_ships_it_trains():
    file = shared_file("c4/c4-validation.array_record-00000-of-00002")
    assert len(documents_of(file)) == 100
    assert train(f"data.train={file}", "run.steps=20")["eval_loss"] < 5
