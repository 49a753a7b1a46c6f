"""Our event files, as TensorBoard's own readers see them."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest
from support import column
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from slicewise.runs import metrics
from slicewise.runs.metrics import MetricsWriter
from slicewise.runs.tracker import Tracker

FOLDER = SimpleNamespace(metrics=Path("metrics.jsonl"), tensorboard=Path("tensorboard"))
KEPT = [(1, 1.0), (2, 1.0), (3, 2.0), (4, 2.0)]


def write(after, last, loss):
    writer = MetricsWriter(FOLDER, after, Tracker())
    for step in range(after + 1, last + 1):
        writer.write({"step": step, "loss": loss, "mfu": None, "tokens": 10**13 * step})
    writer.sync()
    writer.close()


def write_over_a_kill():
    write(0, 6, 1.0)
    [file] = FOLDER.tensorboard.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    write(2, 4, 2.0)


def test_steps_that_were_lost_are_hidden_even_after_a_torn_record():
    write_over_a_kill()
    curve = EventAccumulator("tensorboard").Reload().Scalars("loss")
    assert [(point.step, point.value) for point in curve] == KEPT


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["true", "false"])
def test_the_server_shows_the_same_with_either_of_its_readers(fast):
    write_over_a_kill()
    options = ["--logdir=tensorboard", "--host=127.0.0.1", "--port=0", f"--load_fast={fast}"]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(w for line in server.stderr for w in line.split() if "//127." in w)

            def ask(path):
                with build_opener(ProxyHandler({})).open(f"{address}data/{path}") as answer:
                    return json.load(answer)

            curve = []
            for _ in range(600):  # it reads in the background
                if ask("plugin/scalars/tags").get("."):
                    curve = ask("plugin/scalars/scalars?run=.&tag=loss")
                if curve and curve[-1][1:] == [4, 2.0]:
                    break
                with pytest.raises(subprocess.TimeoutExpired):
                    server.wait(0.1)
        finally:
            server.kill()
    assert [(step, value) for _, step, value in curve] == KEPT


@pytest.mark.parametrize("when", ["at the start", "later"])
def test_the_log_goes_on_without_tensorboards_file(when, monkeypatch, capsys):
    def record(content, usual=metrics.as_record):
        if b"loss" in content:
            raise OSError("Stale file handle")
        return usual(content)

    if when == "later":
        monkeypatch.setattr(metrics, "as_record", record)
    else:
        FOLDER.tensorboard.write_text("a file in the folder's place")
    write(0, 3, 1.0)
    assert column(".", "step") == [1, 2, 3]
    assert capsys.readouterr().err.count("tensorboard gets no more rows") == 1
