"""Data sets that stay on a stand-in for the hub, which records what is fetched."""

import hashlib
import io
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub_support import HubHandler, hub_at
from store_support import answer
from support import TINY, column, no_progress, prose, resume, train

from slicewise import InputError
from slicewise.data import hub_pieces
from slicewise.data.inspection import rows_of
from slicewise.intake.request import new_request, resolve_run
from slicewise.intake.with_data import with_data, with_tokenizer
from slicewise.runs.folder import RunFolder
from slicewise.spec.config_file import flatten
from slicewise.studies.grid import Grid
from slicewise.studies.trials import make_trials

COMMIT, NAME = "a" * 40, "hf://datasets/org/set"
_REQUEST = re.compile(r".*org/set/(revision|tree|resolve)/[^/]+/?(.*)")


class Handler(HubHandler):
    def answer(self):
        kind, name = map(unquote, _REQUEST.fullmatch(urlsplit(self.path).path).groups())
        hub, status, headers = self.server, 200, {}
        if kind == "revision":
            body = json.dumps({"id": "org/set", "sha": COMMIT}).encode()
        elif kind == "tree":
            about = [
                {"type": "file", "path": path, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for path, x in hub.files.items()
            ]
            body = json.dumps(about).encode()
        else:
            body = hub.files[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            if hub.ranges and (asked := self.headers["Range"]):
                first, last = map(int, re.findall(r"\d+", asked))
                status, headers["Content-Range"] = 206, f"bytes {first}-{last}/{len(body)}"
                body = body[first : last + 1]
            hub.sent[name] += len(body) * (self.command == "GET")
        return status, headers, body


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with hub_at(Handler, monkeypatch, tmp_path) as server:
        hub_pieces._remote.cache_clear()
        server.files, server.sent, server.ranges = {}, Counter(), True
        yield server


def texts(file, documents, words=30):
    return [f"<{file}.{n}> {prose(words, file * 1000 + n)}" for n in range(documents)]


def json_files(count, documents, words=30, field="text", wrap=str):
    lines = (
        "".join(json.dumps({field: wrap(text)}) + "\n" for text in texts(n, documents, words))
        for n in range(count)
    )
    return {f"data/train-{n:04}.jsonl": text.encode() for n, text in enumerate(lines)}


def parquet(rows, group):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": rows}), file, row_group_size=group, write_statistics=False)
    return file.getvalue()


def data_of(*keys):
    request = resolve_run(None, [*TINY, f"data.train={NAME}", "data.cache=cache", *keys])
    return with_data(*with_tokenizer(request), no_progress)[1]


def targets(data, steps):
    found = []
    for step in steps:
        rows = range(data.examples_before(step), data.examples_before(step + 1))
        batch = data.train_set(step).batch(rows)
        found += batch.targets[batch.loss_mask].tolist()
    return found


def held_out(data):
    return [ids.tolist() for ids in data.eval_set(1).spans[0].scored()]


def forget(hub):
    for folder in ("hub", "cache"):
        shutil.rmtree(folder)
    hub.sent.clear()
    hub_pieces._remote.cache_clear()


@pytest.mark.slow
def test_a_short_run_fetches_a_few_of_1000_files_and_a_longer_one_goes_on_alike(hub):
    hub.files = json_files(1000, 5, words=300)
    keys = (
        f"data.train={NAME}",
        "data.cache=cache",
        "optim.schedule=constant",
        "optim.warmup_steps=0",
    )
    train(*keys, "run.dir=run", "run.steps=100")
    assert len(hub.sent) == 4

    forget(hub)  # as on another machine
    resume("run.dir=run", "run.steps=250")
    assert 4 < len(hub.sent) <= 8
    train(*keys, "run.dir=straight", "run.steps=250")
    assert column("run", "loss") == column("straight", "loss")
    assert len(json.loads(Path("run/run.json").read_text())["phases"]) == 1


@pytest.mark.slow
def test_the_seed_chooses_the_files_and_not_the_held_out_text(hub):
    hub.files = json_files(200, 20)
    first = data_of("run.steps=5")
    fetched = {*hub.sent}
    other, longer = data_of("run.steps=5", "run.seed=1"), data_of("run.steps=200")
    assert len(fetched) == 4 and targets(first, [1]) != targets(other, [1])
    files = [{one[0].place.file for one in rows_of(x, 1, range(8))} for x in (first, other)]
    assert files[0].isdisjoint(files[1])
    assert sorted(int(name[-10:-6]) for name in fetched) == [
        12,
        44,
        57,
        134,
    ]  # part of the stored format
    assert held_out(first) == held_out(other) == held_out(longer)
    assert targets(first, range(1, 6)) == targets(longer, range(1, 6))
    assert targets(first, [199]) == targets(longer, [199])  # as after a rollback's skip

    hub.sent.clear()
    in_order = data_of("run.steps=5", "data.shuffle=false")
    assert [*hub.sent] and max(hub.sent) == "data/train-0001.jsonl"
    assert bytes(targets(in_order, [1])[:20]).decode() in texts(0, 1)[0]


@pytest.mark.parametrize(
    "phases", ["[]", "[{after: 9, data.seq_len: 24}, {after: 30, run.seed: 3}]"]
)
def test_an_epoch_has_every_token_once(hub, phases):
    hub.files = json_files(9, 6) | {"data/train-blank.jsonl": b"\n", "data/test.jsonl": b"{}"}
    data = data_of("data.stream=true", "run.steps=120", "data.batch_size=8", f"phases={phases}")
    every = [[*text.encode(), 256][1:] for n in range(9) for text in texts(n, 6)]
    scored = data.eval_set(1)
    batch = scored.batch(range(scored.rows))
    expected = Counter(token for one in every for token in one)
    expected.subtract(batch.targets[batch.loss_mask].tolist())
    read = targets(data, range(1, 121))
    assert Counter(read[: expected.total()]) == expected
    assert data.epochs()[0] == pytest.approx(len(read) / expected.total(), rel=0.01)


@pytest.mark.slow
def test_of_large_parquet_files_only_some_row_groups_are_fetched(hub, monkeypatch):
    monkeypatch.setattr(hub_pieces, "PIECE_BYTES", 2**15)
    hub.files = {f"{n}.parquet": parquet(texts(n, 3000, 100), 40) for n in range(3)}
    size = sum(map(len, hub.files.values()))
    wanted = targets(data_of("run.steps=20"), range(1, 21))
    assert hub.sent.total() < size / 4

    forget(hub)
    hub.ranges = False  # as a mirror may be
    assert targets(data_of("run.steps=20"), range(1, 21)) == wanted


@pytest.mark.slow
def test_the_pieces_of_parquet_files_have_each_row_once(hub, monkeypatch):
    monkeypatch.setattr(hub_pieces, "PIECE_BYTES", 2**15)
    groups = {0: 7, 1: 400, 2: 10**6}
    hub.files = {f"{n}.parquet": parquet(texts(n, 1000, 100), rows) for n, rows in groups.items()}
    streamed = data_of("run.steps=1").mixtures.sources.opened[0][0].parts[0].streamed
    rows = [row for file in streamed.some(10**9) for row in pq.read_table(file)["text"].to_pylist()]
    assert sorted(rows) == sorted(text for n in groups for text in texts(n, 1000, 100))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["long", "epochs", "told", "chats", "prepared"])
def test_what_is_taken_whole(hub, case):
    chat = {"field": "text", "wrap": lambda text: [{"role": "assistant", "content": text}]}
    hub.files = json_files(12, 4, **chat if case == "chats" else {})
    keys = {"long": ["run.steps=40"], "epochs": ["run.epochs=0.01"]}.get(case, ["run.steps=1"])
    keys += {"told": ["data.stream=false"], "chats": ["data.chat_template=simple"]}.get(case, [])
    if case == "prepared":
        assert answer("prepare", f"data.train={NAME}", "data.cache=cache")["documents"] == 48
    data = data_of(*keys, *["data.seq_len=512", "data.batch_size=1"] * (case == "chats"))
    assert len(hub.sent) == 12 and not data.mixtures.sources.instalments


@pytest.mark.slow
@pytest.mark.parametrize("longer", ["run.steps=40", "data.batch_size=320"])
def test_a_sweeps_short_and_long_trials_hold_out_the_same_text_and_are_found_again(hub, longer):
    hub.files = json_files(12, 4)
    fixed = [*TINY, f"data.train={NAME}", "data.cache=cache", "run.steps=1"]
    grid = Grid({}, fixed, {"length": {"short": [], "long": [longer]}})
    trials, again = (make_trials(grid, RunFolder("sweep"), no_progress) for _ in range(2))
    assert [one.folder.path for one in again] == [one.folder.path for one in trials]
    requests = (new_request(flatten(one.config.model_dump(mode="json"))) for one in trials)
    short, long = (held_out(with_data(*with_tokenizer(x), no_progress)[1]) for x in requests)
    assert short == long


@pytest.mark.slow
def test_prepare_with_a_length_fetches_what_that_run_needs_with_no_network(hub, monkeypatch):
    hub.files = json_files(100, 20)
    keys = *TINY, f"data.train={NAME}", "data.cache=cache", "run.steps=100"
    assert answer("prepare", *keys)["documents"] == 20 * len(hub.sent) < 200
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert len(targets(data_of("run.steps=100"), range(1, 101))) > 12_000


@pytest.mark.slow
def test_what_is_evaluated_is_never_streamed(hub):
    hub.files = json_files(8, 6)
    Path("copy.jsonl").write_bytes(hub.files["data/train-0003.jsonl"])
    evaluated = f"data.eval=[copy.jsonl, {NAME}/data/train-0005.jsonl]"
    data = data_of("data.stream=true", "run.steps=100", evaluated)
    files = {one.place.file for row in rows_of(data, 1, range(800)) for one in row}
    assert sorted(int(file[-7]) for file in files) == [0, 1, 2, 4, 6, 7]

    with pytest.raises(InputError, match="is in both"):
        data_of("data.stream=true", f"data.train={{{NAME}: 1, {NAME}/data/*.jsonl: 1}}")
    later = f"phases=[{{after: 1, data.train: {NAME}/data/train-0002.jsonl}}]"
    with pytest.raises(InputError, match="which this run has read in"):
        data_of("data.stream=true", "run.steps=2", later)
    with pytest.raises(InputError, match=r"has no run\.epochs"):
        data_of("data.stream=true", "run.epochs=1")


@pytest.mark.slow
def test_a_tokenizer_is_trained_on_a_few_files(hub):
    hub.files = dict.fromkeys(json_files(60, 0), json_files(1, 100, 300)["data/train-0000.jsonl"])
    hub.files = {name: text + b"\n" * n for n, (name, text) in enumerate(hub.files.items())}
    answer("tokenizer", "own", "--vocab-size", 270, "--sample-mib", 1, f"data.train={NAME}")
    assert 2**20 < hub.sent.total() < 2**21
