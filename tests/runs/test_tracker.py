"""W&B's real client and service, offline or against a server on loopback that lets nobody in."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from faults import before_steps
from support import ROOT, TINY, column, saved_steps, train

from slicewise import InputError
from slicewise.runs import tracker
from slicewise.runs.checkpoints import CheckpointFolder
from slicewise.spec.errors import Interrupted, RunError

KEYS = ["data.train=synthetic", "run.dir=r", "run.wandb=team/own"]


class Refusing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"MODE": "offline", "BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        settings |= {"ERROR_REPORTING": "false", "CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}
        # Its monitors of the system are no part of the test, and some look for a cloud.
        settings |= {"_DISABLE_STATS": "true", "_DISABLE_META": "true", "API_KEY": "0" * 40}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        yield
        server.shutdown()


def sent(file):
    """The records of an offline run, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, held = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        held, at = held + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(held)
            held = b""


def records():
    return [one for file in sorted(Path("r/wandb").glob("offline-*/*.wandb")) for one in sent(file)]


def losses_sent():
    items = [item for record in records() for item in record.history.item]
    return [json.loads(i.value_json) for i in items if "loss" in (i.key, *i.nested_key)]


def exit_codes():
    return [record.exit.exit_code for record in records() if record.HasField("exit")]


def started_processes():
    """Our process for W&B, and W&B's service under it, once that has opened the run."""
    own = next(p for p in psutil.Process().children() if tracker.__name__ in p.cmdline())
    while not any(Path("r/wandb").glob("offline-*/*.wandb")):
        with pytest.raises(psutil.TimeoutExpired):
            own.wait(0.05)
    return [own, *own.children(recursive=True)]


@pytest.mark.slow
def test_every_step_reaches_wandb_under_one_id_with_how_each_start_ended(wandb, monkeypatch):
    def stop(call, state):
        if call == 1:
            signal.raise_signal(signal.SIGTERM)
        return state

    def fail(*_):
        raise OSError("the last save is lost")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        before_steps(patch.setattr, stop)
        train(*KEYS, "run.steps=8")
    train(*KEYS, "run.steps=8")
    runs = {(r.run.entity, r.run.project, r.run.run_id) for r in records() if r.HasField("run")}
    assert runs == {("team", "own", json.loads(Path("r/run.json").read_text())["id"])}
    assert losses_sent() == column("r", "loss") and len(losses_sent()) == 8
    with monkeypatch.context() as patch, pytest.raises(RunError, match="the last save is lost"):
        before_steps(
            patch.setattr, lambda _, s: patch.setattr(CheckpointFolder, "commit", fail) or s
        )
        train(*KEYS, "run.steps=9")
    assert exit_codes() == [143, 0, 1]
    assert sum(record.HasField("preempting") for record in records()) == 1


@pytest.mark.slow
def test_a_run_that_is_killed_shows_as_failed(wandb):
    command = [sys.executable, ROOT / "tests/faults.py", "killed", "train", *TINY, *KEYS]
    # The pipe stays open until our process for W&B has ended too.
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert exit_codes() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP])
def test_a_run_saves_and_finishes_whatever_befalls_wandb(wandb, monkeypatch, number):
    hit = []

    def strike(call, state):
        if call == 2:
            hit.extend(started_processes())
            for process in hit:
                process.send_signal(number)
        return state

    monkeypatch.setattr(tracker, "_FINISH_SECONDS", 1)
    before_steps(monkeypatch.setattr, strike)
    try:  # more rows than a pipe holds
        assert train(*KEYS, "run.steps=400")["status"] == "finished"
    finally:
        for process in filter(psutil.Process.is_running, hit):
            process.kill()
    assert len(hit) > 1 and saved_steps("r")[-1] == 400


@pytest.mark.slow
def test_a_run_that_wandb_refuses_is_logged_offline(wandb, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "online")
    assert train(*KEYS, "run.steps=2")["status"] == "finished"
    assert losses_sent() == column("r", "loss") and "wandb sync" in capfd.readouterr().err


def test_a_missing_extra_is_named_before_the_run_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install 'slicewise\[wandb\]'"):
        train("run.dir=r", "run.wandb=own")
    assert not Path("r").exists()
