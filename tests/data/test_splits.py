"""Data sets lie in the hub's cache here, as after a download, and the hub is never asked."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from support import corpus_of, documents_of, train

from slicewise import InputError

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/part-*.jsonl}
  - {split: validation, path: [en/held.jsonl]}
- config_name: de
  data_dir: de
---
"""
LISTED = ["en/part-0.jsonl", "en/part-1.jsonl", "en/held.jsonl", "de/all.jsonl"]
UNLISTED = ["data/train-0.jsonl", "data/val/0.jsonl", "constrained.jsonl", "test.jsonl"]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, files in (("listed", LISTED), ("unlisted", UNLISTED), ("plain", ["a.jsonl"])):
        cached = tmp_path / "hub" / f"datasets--org--{name}"
        write(cached / "refs/main", commit := "a" * 40)
        for folder in (cached / "snapshots" / commit, Path(name)):
            write(folder / "README.md", CARD if name == "listed" else "# No configs")
            for file in files:
                write(folder / file, json.dumps({"text": file}))


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def texts_of(source):
    return [bytes(document[:-1]).decode() for document in documents_of(source)]


@pytest.mark.parametrize("place", ["hf://datasets/org/", ""])
@pytest.mark.parametrize(
    "name, files",
    [
        ("listed:en:train", LISTED[:2]),
        ("listed:en:validation", LISTED[2:3]),
        ("listed:de:train", LISTED[3:]),
        ("listed/en/part-*", LISTED[:2]),
        ("unlisted:train", UNLISTED[:1]),
        ("unlisted:data:validation", UNLISTED[1:2]),
        ("plain", ["a.jsonl"]),
    ],
)
def test_a_subset_and_a_split_choose_their_files(place, name, files):
    assert texts_of(place + name) == files


@pytest.mark.parametrize(
    "name, message",
    [
        ("org/listed", "should name a subset.*en, de"),
        ("org/listed:en:test", "no split test; use one of train, validation"),
        ("org/listed:en:train[:10%]", "a split is taken whole"),
        ("org/plain:test", "matches no data file"),
        ("org/absent", "the hub can't be reached"),
        ("", "should be hf://datasets/ORG/NAME"),
    ],
)
def test_a_wrong_choice_is_named(name, message):
    with pytest.raises(InputError, match=message):
        corpus_of(f"hf://datasets/{name}")


def test_a_data_set_saved_to_disk_gives_one_split_and_none_of_its_caches():
    write(Path("saved/dataset_dict.json"), '{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        for paper in ("state.json", "dataset_info.json"):
            write(Path("saved", split, paper), "{}")
        for name in ("data-00000-of-00001.arrow", "cache-0a1b2c3d4e5f6071.arrow"):
            table = pa.table({"text": [split]})
            with pa.ipc.new_stream(f"saved/{split}/{name}", table.schema) as file:
                file.write_table(table)
    assert texts_of("saved") == texts_of("saved/train") == ["train"]
    assert texts_of("saved:test") == ["test"]


def test_a_run_stays_on_the_commit_that_it_began_with(tmp_path):
    keys = ["run.dir=run", "data.train=hf://datasets/org/listed:en:train", "data.eval=synthetic"]
    train(*keys, "run.steps=1")
    assert f"listed@{'a' * 40}:en:train" in Path("run/config.yaml").read_text()
    cached = tmp_path / "hub/datasets--org--listed"
    shutil.copytree(cached / "snapshots" / ("a" * 40), newer := cached / "snapshots" / ("b" * 40))
    write(newer / LISTED[0], json.dumps({"text": "edited"}))
    write(cached / "refs/main", newer.name)
    assert texts_of("hf://datasets/org/listed:en:train")[0] == "edited"
    assert train(*keys, "run.steps=2")["steps"] == 2
