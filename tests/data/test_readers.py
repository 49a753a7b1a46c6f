import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import corpus_of, documents_of, prose

from slicewise import InputError

TEXTS = ["first\nline", "naïve 日本 \u2028 😀", prose(3000)]
EXPECTED = [[*text.encode(), 256] for text in TEXTS]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CLEAN = LINES.encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def parquet(column, name="text"):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({name: column}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


ROWS = {
    "a.jsonl": CLEAN,
    "A.JSONL": CLEAN,
    "a.ndjson": CLEAN,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "shard-00.gz": gzip.compress(CLEAN),
    "pzstd.jsonl.zst": b"P*M\x18\x04\0\0\0...." + zstd(CLEAN),
    "notepad.jsonl.txt": CLEAN,
    "my data [v2].jsonl": CLEAN,
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "no-last-newline.jsonl": CLEAN[:-1],
    "blank-rows.jsonl": b'\n{"text": ""}\n{"text": null}\n' + CLEAN.replace(b"\n", b"\n \n"),
    "c4.json.gz": gzip.compress(CLEAN),
    "a.jsonl (1).GZ": gzip.compress(CLEAN),
    "unpacked-by-a-browser.jsonl.gz": CLEAN,
    "two-members.jsonl.gz": gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
    "a.jsonl.zst": zstd(CLEAN),
    "two-frames.jsonl.zstd": zstd(CLEAN[:50]) + zstd(CLEAN[50:]),
    "a.parquet": parquet([TEXTS[0], None, *TEXTS[1:]]),
    "binary.PARQUET": parquet([text.encode() for text in TEXTS]),
    "no-suffix": parquet(TEXTS),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_as_people_save_them_give_the_same_tokens(name):
    assert documents_of(save(name, ROWS[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it_gives_the_same_tokens(encoding, newline):
    text = prose(40_000)  # several pieces
    content = text.replace("\n", newline).encode(encoding)
    assert documents_of(save("a.txt", content)) == [[*text.encode(), 256]]
    assert documents_of(save("a.txt.gz", gzip.compress(content))) == [[*text.encode(), 256]]


def test_folders_globs_and_lists_give_files_in_a_fixed_order():
    names = [
        save(f"d/{n}", t.encode()) for n, t in zip(["a.txt", "b/c.TXT", "z.md"], TEXTS, strict=True)
    ]
    save("d/.DS_Store", b"\xff")
    save("d/._a.txt", b"\xff")
    assert documents_of("d") == documents_of("d/**/*") == documents_of(names) == EXPECTED


def test_a_folder_reports_what_it_passes_over():
    for name in ("README.md", "dataset_info.json", "cover.png"):
        save(f"d/{name}", b"not data")
    save("d/empty.txt", b"")
    save("d/rows.jsonl", CLEAN)
    assert documents_of("d") == EXPECTED
    assert len(corpus_of("d").parts[0].skipped) == 4


def test_another_field_can_be_named():
    assert documents_of(save("a.parquet", parquet(TEXTS, "body")), field="body") == EXPECTED


BAD = {
    "empty.txt": (b"", "is empty"),
    "blank.txt": (b"\xef\xbb\xbf \n", "is empty"),
    "blank.jsonl": (b'{"text": ""}\n', "is empty"),
    "broken.jsonl": (CLEAN + b'\n{"text": "cut', "line 5: not valid JSON"),
    "strings.json": (b'[{"text": "a"}, "b"]', "row 2: not a JSON object"),
    "cut.json": (b'[\n{"text": "a"},\n{"te', "not valid JSON.*line 3"),
    "field.jsonl": (b'{"body": "a", "id": 1}', "no field 'text', only 'body', 'id'"),
    "number.jsonl": (b'{"text": 5}', "line 1: 'text' holds a value of type int"),
    "surrogate.jsonl": (b'{"text": "a\\n\\ud83d"}', "line 1: .* is half of a character"),
    "latin.txt": (b"one\n" * 40_000 + b"caf\xe9 au lait", "line 40001: not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(CLEAN)[:-20], "truncated"),
    "cut-trailer.jsonl.gz": (gzip.compress(CLEAN)[:-4], "truncated"),
    "cut.jsonl.zst": (zstd(CLEAN)[:-20], "truncated"),
    "cut.parquet": (parquet(TEXTS)[:-20], "truncated"),
    "field.parquet": (parquet(TEXTS, "body"), "no field 'text', only 'body'"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "table.csv": (b"text\na\n", "convert it"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        corpus_of(save(name, content))
    assert not [path for path in Path("cache").glob("tokens/*") if path.is_dir()]


def test_a_missing_file_suggests_its_neighbour():
    save("Corpus.txt", b"text")
    with pytest.raises(InputError, match=r"did you mean Corpus\.txt"):
        corpus_of("corpus.text")


def test_a_bad_last_file_is_found_before_the_first_is_tokenized():
    source = {save("a.jsonl", CLEAN): 1, save("z.jsonl", BAD["field.jsonl"][0]): 1}
    with pytest.raises(InputError, match=r"z\.jsonl"):
        corpus_of(source, progress=lambda *_: pytest.fail("tokenizing began"))


def test_a_folder_gives_each_document_once_and_none_of_the_evaluation_data():
    for name in ("a.jsonl", "a.jsonl~", "a.jsonl.bak", "runs/one/run.json", "runs/one/x.jsonl"):
        save(f"d/v2/{name}", CLEAN)
    save("d/v2/a.jsonl.gz", gzip.compress(CLEAN))
    Path("d/latest").symlink_to("v2")
    assert documents_of("d", eval=save("d/val.txt", b"unseen")) == EXPECTED


def test_prose_about_json_is_text():
    assert documents_of(save("notes.json.txt", b"hi")) == [[*b"hi", 256]]
