import bz2
import lzma
import os
from pathlib import Path

import pytest
from support import command_json, corpus_of, documents_of, start_command, wait_until, write_corpus

from slicewise import InputError, RunError
from slicewise.data import prepare, store


def refuse(*_):
    pytest.fail("tokenized again")


def test_a_store_is_reused_until_its_input_changes():
    path = Path("a.txt")
    path.write_text("one")
    first = corpus_of("a.txt")
    assert corpus_of("a.txt", progress=refuse).fingerprint == first.fingerprint
    stat = path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("two")  # the same size, and below the same date
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert documents_of("a.txt") == [[*b"two", 256]]
    assert corpus_of("a.txt").fingerprint != first.fingerprint


def test_shards_and_groups_change_neither_tokens_nor_fingerprint(monkeypatch):
    source = write_corpus()
    expected = documents_of(source), corpus_of(source).fingerprint
    monkeypatch.setattr(store, "SHARD_TOKENS", 16)
    monkeypatch.setattr(prepare, "_GROUP_CHARACTERS", 200)
    found = documents_of(source, cache="small"), corpus_of(source, cache="small").fingerprint
    assert found == expected
    assert len(list(Path("small").glob("tokens/*/tokens-*"))) > 64


def test_a_damaged_store_is_built_again():
    source = write_corpus()
    expected = documents_of(source)
    os.truncate(next(Path("cache").glob("tokens/*/tokens-*")), 10)
    assert documents_of(source) == expected


def test_a_killed_prepare_leaves_nothing_that_passes_for_a_store():
    Path("big.jsonl").write_text('{"text": "abc"}\n' * 400_000)
    process = start_command("prepare", "data.train=big.jsonl")
    wait_until(lambda: list(Path("cache").glob("tokens/*/tokens-*")), process)
    process.kill()
    process.communicate()
    assert not list(Path("cache").glob("tokens/*/manifest.json"))
    result = command_json("prepare", "data.train=big.jsonl")
    assert (result["documents"], result["tokens"]) == (400_000, 1_600_000)
    assert not list(Path("cache").glob("tokens/*.partial"))


@pytest.mark.parametrize("name", ["tokens", "starts"])
def test_a_zeroed_shard_is_built_again(name):
    source = write_corpus()
    expected, shard = documents_of(source), next(Path("cache").glob(f"tokens/*/{name}-*"))
    written = next(shard.parent.glob("checksums-*")).stat().st_ctime_ns
    while shard.stat().st_ctime_ns <= written:
        shard.write_bytes(bytes(shard.stat().st_size))
    assert documents_of(source) == expected


def test_damage_that_leaves_no_date_is_found_before_it_is_trained_on():
    source = write_corpus()
    expected, shard = documents_of(source), next(Path("cache").glob("tokens/*/tokens-*"))
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    next(shard.parent.glob("checksums-*")).touch()
    with pytest.raises(RunError, match="does not match its checksum"):
        documents_of(source)
    assert documents_of(source) == expected


@pytest.mark.parametrize(("suffix", "pack"), [("xz", lzma.compress), ("bz2", bz2.compress)])
def test_every_file_of_data_in_a_folder_is_read_or_refused(suffix, pack):
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_text("one")
    Path(f"corpus/b.jsonl.{suffix}").write_bytes(pack(b'{"text": "two"}\n'))
    assert documents_of("corpus") == [[*b"one", 256], [*b"two", 256]]
    Path("corpus/c.csv").write_text("text\nthree\n")
    with pytest.raises(InputError, match=r"c\.csv may be data"):
        corpus_of("corpus")
