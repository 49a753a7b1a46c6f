import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bucket_support import Server, free_ports
from model_support import llama_tensors, write_model
from store_support import answer, contents, flat, write_first_store, write_llm_c, write_megatron
from support import (
    TINY,
    column,
    corpus_of,
    documents_of,
    finish,
    mesh_of,
    prose,
    rows_of,
    saved_weights,
    start_command,
    train,
    wait_until,
    write_corpus,
)

import slicewise
from slicewise import InputError
from slicewise.data import own_store
from slicewise.data.corpus import tokenizer_for
from slicewise.data.datasets import TrainSet
from slicewise.data.order import Mixture
from slicewise.data.tokenizer import Bytes
from slicewise.files import clients, lease, orbax_format
from slicewise.files.clients import StorageError
from slicewise.files.paths import files_in, locate
from slicewise.runs.folder import RunFolder
from slicewise.spec.config import DataConfig
from slicewise.storage.probe import prove_saving

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("server", ["s3", "gs"], indirect=True)
FLAT = ["optim.schedule=constant", "optim.warmup_steps=1"]


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    running = {}

    def of(scheme):
        if scheme not in running:
            server = Server(scheme, tmp_path_factory.mktemp(scheme))
            server.start()
            running[scheme] = server
        return running[scheme]

    yield of
    for server in running.values():
        server.stop()


@pytest.fixture
def server(servers, request, monkeypatch):
    server = servers(getattr(request, "param", "s3"))
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def bucket(server):
    url = f"{server.scheme}://b{uuid.uuid4().hex[:8]}"
    clients.request("mkdir", url, url[5:])
    return locate(url)


def upload(bucket, *files):
    for file in files:
        (bucket / str(file)).copy_from(Path(file))


def downloaded(folder, name):
    for key, file in files_in(folder).items():
        Path(name, key).parent.mkdir(parents=True, exist_ok=True)
        Path(name, key).write_bytes(file.read_bytes())
    return name


def flip_a_bit(folder):
    file = max(folder.files(), key=lambda file: file.stat().st_size)
    content = file.read_bytes()
    file.write_bytes(bytes([content[0] ^ 1]) + content[1:])


@both
def test_data_and_its_token_store_in_a_bucket_are_as_on_a_disk(bucket, monkeypatch):
    Path("d/a").mkdir(parents=True)
    files = [write_corpus(f"d/{name}.jsonl", seed=len(name)) for name in ("a/b", "a-b", ".hidden")]
    pq.write_table(pa.table({"text": ["one", "two"]}), "d/c.parquet")
    Path("d/README.md").write_text("not data")
    Path("d/long.txt.gz").write_bytes(gzip.compress(prose(300).encode()))
    upload(bucket, *files, "d/c.parquet", "d/README.md", "d/long.txt.gz")
    for source in ("d", "d/*.jsonl", "d/**/*b.jsonl", "d/c.parquet"):
        assert documents_of(f"{bucket}/{source}") == documents_of(source)

    keys = {"cache": f"{bucket}/cache"}
    assert documents_of(f"{bucket}/d", **keys) == documents_of("d")
    monkeypatch.setenv("SLICEWISE_CACHE", "another host")
    monkeypatch.setattr(own_store, "COPIED_TOKENS", 0)
    local = corpus_of("d", cache="c").spans[0]
    span = corpus_of(f"{bucket}/d", progress=pytest.fail, **keys).spans[0]
    np.testing.assert_array_equal(span.store.read(990, 2100), local.store.read(990, 2100))
    assert not Path("another host").exists()
    batches = [TrainSet([one], Mixture([1]), 16, 0).batch(range(40)) for one in (span, local)]
    np.testing.assert_array_equal(*batches)

    (bucket / "d/a-b.jsonl").write_text('{"text": "changed"}\n')
    assert [*b"changed", 256] in documents_of(f"{bucket}/d", **keys)
    for missing in ("e", "d/*.txt"):
        with pytest.raises(InputError, match="no file matches"):
            corpus_of(f"{bucket}/{missing}")


def test_shares_fill_a_bucket_whose_store_is_then_read_with_no_files(bucket, monkeypatch):
    files = [write_corpus(f"{n}.jsonl", seed=50 * n) for n in range(3)]
    upload(bucket, *files)
    keys = ["prepare", f"data.train={bucket}/*.jsonl", f"data.cache={bucket}/cache"]
    *_, last = [answer(*keys, f"--shard={n}/2") for n in range(2)]
    folder = locate(last["stores"][0])
    assert last["finished"] and not list(Path("cache").glob("drafts/*/"))
    subset = documents_of(files[1:])
    with monkeypatch.context() as patch:
        patch.setattr(Bytes, "encode", pytest.fail)
        assert documents_of(f"{bucket}/[12].jsonl", cache=f"{bucket}/cache") == subset
    assert len(answer("cache", f"data.cache={bucket}/cache")["entries"]) == 2
    (bucket / files[0]).unlink()
    store, expected = corpus_of(str(folder)).spans[0].store, documents_of(files)
    assert contents(store) == expected and not list(Path("cache").glob("files/*/tokens-*"))
    assert contents(store) == expected and len(list(Path("cache").glob("files/*/tokens-*"))) == 3
    for copy in Path("cache").glob("files/*/tokens-*"):
        copy.write_bytes(bytes(copy.stat().st_size))
    assert contents(store) == expected
    (folder / "tokens-00002.bin").write_bytes(b"cut")
    with pytest.raises(slicewise.RunError, match="is cut short"):
        contents(store)


def test_a_row_of_any_kind_of_store_takes_few_more_bytes_than_its_own(bucket, monkeypatch):
    generator = np.random.default_rng(0)
    texts = [bytes(generator.integers(97, 123, n, "u1")) for n in generator.integers(1, 300, 5000)]
    Path("a.jsonl").write_text("".join(f'{{"text": "{text.decode()}"}}\n' for text in texts))
    local, expected = corpus_of("a.jsonl").spans[0].store, [[*text, 256] for text in texts]
    shutil.copytree(local.folder, "kinds/own")
    write_first_store("kinds/first", expected, 2**18)
    write_megatron("kinds/megatron", expected)
    write_llm_c("kinds/llm.bin", flat(expected)[0])
    upload(bucket, *files_in(Path("kinds")).values())
    monkeypatch.setattr(own_store, "COPIED_TOKENS", 0)
    sizes, read = [], type(bucket).read_bytes

    def counted(*arguments):
        sizes.append(len(content := read(*arguments)))
        return content

    monkeypatch.setattr(type(bucket), "read_bytes", counted)
    for name, length, requests in (
        ("own", 64, 2),
        ("llm.bin", 64, 1),
        ("first", 1024, 4),
        ("megatron", 1024, 4),
    ):
        store = corpus_of(f"{bucket}/kinds/{name}").spans[0].store
        sizes.clear()
        for start in range(5, local.tokens - length, local.tokens // 20)[:20]:
            np.testing.assert_array_equal(
                *(s.read(start, start + length + 1) for s in (store, local))
            )
        assert len(sizes) <= 20 * requests and sum(sizes) <= 2 * 20 * 2 * length, name


def test_a_tokenizer_a_template_and_a_table_are_read_from_a_bucket(bucket):
    for name, content in Bytes().portable.files.items():
        (bucket / "words" / name).write_bytes(content)
    (bucket / "chat.jinja").write_text("{{ messages }}")
    for name in ("words", "words/tokenizer.json"):
        data = DataConfig(tokenizer=f"{bucket}/{name}", chat_template=f"{bucket}/chat.jinja")
        tokenizer = tokenizer_for(data)
        assert (tokenizer.encode(["ab"]), tokenizer.chat_template) == ([[97, 98]], "{{ messages }}")
    (bucket / "words/additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert tokenizer_for(DataConfig(tokenizer=f"{bucket}/words")).tool_template == "{{ tools }}"
    with pytest.raises(InputError, match="does not exist"):
        tokenizer_for(DataConfig(tokenizer=f"{bucket}/other.json"))
    (bucket / "own.csv").write_text("name,accelerator,chips,minutes_to_train\nmine,v6e,8,5\n")
    assert answer("analyze", bucket / "own.csv")["systems"][0]["chips"] == 8


@both
def test_a_run_in_a_bucket_is_as_one_on_a_disk_to_every_command(server, bucket, monkeypatch):
    upload(bucket, write_corpus())
    keys = [*FLAT, "checkpoint.every=2", "checkpoint.keep=2", f"data.train={bucket}/corpus.jsonl"]
    run = bucket / "runs" / "first"
    train(*keys, "run.dir=whole", "run.steps=7")
    train(*keys, f"run.dir={run}", "run.steps=6")
    assert list(RunFolder(run).saved.steps()) == [6, 4]

    # A flipped bit, and what a kill leaves of a later save.
    flip_a_bit(run / "checkpoints/6")
    (run / "checkpoints/8/weights/_METADATA").write_text("{}")
    RunFolder(run).record("failure", 1, error="seen from outside")
    monkeypatch.setenv("SLICEWISE_CACHE", "another host")
    slicewise.train(f"{run}/config.yaml", ["run.steps=7"], devices=1, quiet=True)
    downloaded(run, "copy")
    assert sorted(os.listdir("copy/checkpoints")) == ["6", "6.damaged", "7"]
    assert column("copy", "loss") == column("whole", "loss")
    events = [row["event"] for row in rows_of("copy", "events.jsonl")]
    kinds = ("start", "stop", "failure", "damage")
    assert [e for e in events if e in kinds] == [
        "start",
        "stop",
        "failure",
        "damage",
        "start",
        "stop",
    ]
    assert Path("copy/report.html").exists() and any(Path("copy/tensorboard").iterdir())
    for same in (str(run), "copy"):
        jax.tree.map(np.testing.assert_array_equal, saved_weights(same), saved_weights("whole"))

    (system,) = answer("analyze", bucket)["systems"]
    assert (
        system["tokens_per_second"] == answer("analyze", "copy")["systems"][0]["tokens_per_second"]
    )
    answer("export", run, bucket / "exported")
    if server.scheme == "gs":
        return  # the rest asks nothing new of a client
    scored = ["--data", bucket / "corpus.jsonl", "--seq-len=16", "--dtype=float32"]
    loss = answer("eval", "whole", *scored)["loss"]
    assert answer("eval", bucket / "exported", *scored)["loss"] == pytest.approx(loss, rel=1e-5)
    assert answer("eval", run / "checkpoints/6", *scored)["loss"] > loss
    sampled = ["--prompt=the", "--max-tokens=4", "--temperature=0"]
    assert (
        answer("generate", run, *sampled)["text"] == answer("generate", "whole", *sampled)["text"]
    )
    for name, base in {"a": "whole", "b": run, "c": bucket / "exported"}.items():
        train(*keys, f"model.load={base}", f"run.dir={name}", "run.steps=1", "data.tokenizer=bytes")
    assert column("a", "loss") == column("b", "loss") == pytest.approx(column("c", "loss"))


@both
def test_a_gguf_file_in_a_bucket_has_the_bytes_of_a_local_one(bucket):
    answer("export", base := write_model(), "model.gguf")
    answer("export", base, bucket / "model.gguf")
    assert [file.name for file in bucket.glob("*")] == ["model.gguf"]
    assert (bucket / "model.gguf").read_bytes() == Path("model.gguf").read_bytes()


@both
def test_one_writer_holds_a_run_and_one_that_was_frozen_stops(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 300)
    first = RunFolder(bucket / "run")
    monkeypatch.setenv("SLICEWISE_CACHE", "another host")
    second = RunFolder(bucket / "run")
    with first.locked(), pytest.raises(InputError, match="another process"), second.locked():
        pass
    with second.locked():  # at once, or the test would take five minutes
        pass

    monkeypatch.setattr(lease.Lease, "_renew", lambda self: None)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.3)
    with pytest.raises(StorageError, match="taken over"), first.locked():
        with second.locked():
            second.record("start")
        first.record("stop")
    assert json.loads((bucket / "run/events.jsonl").read_bytes())["event"] == "start"


def test_of_many_that_ask_for_a_lease_at_once_one_gets_it(bucket):
    leases = [lease.Lease(bucket / "lock") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lease.Lease.take, leases)) == 1
    for one in leases:
        one.release()


@both
def test_a_trial_checkpoint_leaves_a_bucket_empty(bucket):
    prove_saving(RunFolder(bucket / "run"), mesh_of(fsdp=2), "check")
    assert not bucket.files()


def test_a_run_whose_arrays_the_bucket_would_refuse_does_not_start(bucket, monkeypatch):
    """Arrays go through TensorStore, which looks for credentials by itself."""
    usual, anonymous = orbax_format.kvstore, {"aws_credentials": {"type": "anonymous"}}
    monkeypatch.setattr(orbax_format, "kvstore", lambda url: usual(url) | anonymous)
    with pytest.raises(InputError, match="a checkpoint can't be written"):
        train(f"run.dir={bucket}/run")
    assert not bucket.files()


def test_what_cannot_work_is_refused_by_name(bucket, monkeypatch):
    for address, message in {
        "az://box/run": "give a path, gs://",
        "s3://": "give a path, gs://",
        f"{bucket}/nothing": "does not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            slicewise.load(address)
    (bucket / "mine/config.yaml").write_text("a: 1")
    with pytest.raises(InputError, match=r"would overwrite its config\.yaml"):
        train(f"run.dir={bucket}/mine")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    _, errors = finish(start_command("analyze", bucket / "run"), 2)
    assert "was refused" in errors and "AWS_ACCESS_KEY_ID" in errors


def test_a_run_outlasts_a_short_outage_and_reports_a_long_one(server, bucket, monkeypatch):
    keys = [*FLAT, f"data.train={write_corpus()}", "checkpoint.every=2", "checkpoint.keep=1"]
    run, steps = RunFolder(bucket / "run"), []

    def outages():
        wait_until(lambda: time.sleep(0.2) or run.latest_step, server.process)
        server.stop()
        time.sleep(2)
        server.start()
        steps.append(run.latest_step)
        wait_until(lambda: time.sleep(0.2) or run.latest_step > steps[0] + 2, server.process)
        monkeypatch.setenv("SLICEWISE_STORAGE_PATIENCE", "1")
        wait_until(lambda: time.sleep(0.2) or run.latest_step > steps[0] + 4, server.process)
        steps.append(run.latest_step)
        server.stop()

    with ThreadPoolExecutor() as pool:
        faults = pool.submit(outages)
        with pytest.raises(StorageError, match=re.escape(str(bucket))) as failure:
            train(*keys, f"run.dir={run.path}", "run.steps=200")
        faults.result()
    server.start()
    monkeypatch.delenv("SLICEWISE_STORAGE_PATIENCE")
    assert failure.value.code == 75 and run.latest_step >= steps[1]

    length = f"run.steps={run.latest_step + 1}"
    train(*keys, f"run.dir={run.path}", length)
    train(*keys, "run.dir=whole", length, "checkpoint.every=0")
    assert column(downloaded(run.path, "copy"), "loss") == column("whole", "loss")


def test_two_hosts_with_no_disk_in_common_are_killed_and_resume_from_empty_folders(bucket):
    upload(bucket, write_corpus())
    run = RunFolder(bucket / "run")
    keys = [*TINY, *FLAT, f"data.train={bucket}/corpus.jsonl", f"data.cache={bucket}/cache"]
    keys += [f"run.dir={run.path}", "checkpoint.every=5", "checkpoint.keep=2"]

    def hosts(steps):
        job = {"SLICEWISE_COORDINATOR": f"127.0.0.1:{free_ports(1)[0]}", "SLICEWISE_HOSTS": "2"}
        for host in "01":
            home = tempfile.mkdtemp(dir=Path.cwd())
            own = job | {"SLICEWISE_HOST_ID": host, "SLICEWISE_CACHE": home}
            arguments = ["train", "--devices=1", *keys, f"run.steps={steps}"]
            yield start_command(*arguments, cwd=home, env=os.environ | own)

    first = list(hosts(10**6))
    try:
        wait_until(lambda: time.sleep(0.2) or run.latest_step >= 10, first[0])
    finally:
        for process in first:
            process.kill()
            process.communicate()
    newest = run.latest_step
    steps = newest + 2
    flip_a_bit(run.saved[newest] / "optimizer/ocdbt.process_1/d")
    said = [" ".join(finish(process)[0].split()) for process in list(hosts(steps))]
    assert re.search(rf"step {newest} is damaged .* resumed after step {newest - 5}", said[0])
    assert column(downloaded(run.path, "copy"), "step") == list(range(1, steps + 1))
    train(*keys, "run.dir=whole", f"run.steps={steps}", "checkpoint.every=0")
    assert column("copy", "loss") == pytest.approx(column("whole", "loss"), rel=1e-5)


def test_four_hosts_move_each_byte_once_and_agree_on_what_is_damaged(server, bucket):
    """What each host does and checks is in `four_hosts.py`."""
    shapes = {name: [4 * n for n in one.shape] for name, one in llama_tensors().items()}
    tensors = {name: np.random.default_rng(0).random(shapes[name], np.float32) for name in shapes}
    tensors = {name: one + n for n, (name, one) in enumerate(tensors.items())}
    write_model("base", tensors, hidden_size=128, intermediate_size=192, vocab_size=1028)
    upload(bucket, *Path("base").iterdir())
    script = [sys.executable, Path(__file__).with_name("four_hosts.py"), str(bucket)]
    ports = [str(server.port), str(free_ports(1)[0])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([*script, *ports, n], env=environment, **options) for n in "0123"]
    try:
        said = [finish(host)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    moved = json.loads(said[0].splitlines()[-1])
    assert all(1 <= moved[name] <= 1.1 for name in ("save", "restart")), moved
    assert 1 <= moved["load"] <= 1.25, moved  # a small model's requests have headers to match
    assert not any(Path("cache").rglob("*.safetensors"))


@both
def test_a_maxtext_checkpoint_in_a_bucket_gives_its_logits(bucket):
    shutil.unpack_archive(Path(__file__).parents[1] / "maxtext/recorded.zip", "all")
    shutil.copytree("all/default", "old/checkpoints/9")
    upload(bucket, *(file for file in Path("old").rglob("*") if file.is_file()))
    model, theirs = slicewise.load(f"{bucket}/old", devices=1), np.load("all/default.npz")
    np.testing.assert_allclose(model.logits(theirs["tokens"]), theirs["logits"], rtol=0, atol=1e-4)
