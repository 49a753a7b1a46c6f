"""The supervisor's rules, on real processes that play a script in place of training."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from support import TINY, rows_of

from slicewise import InputError, RunError, processes
from slicewise.launch import elastic, supervisor
from slicewise.launch.supervisor import LaunchOptions, supervise
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.spec.config_file import load_config
from slicewise.spec.errors import Interrupted

HOST = """
import json, os, signal, sys, time
from pathlib import Path
from slicewise.processes import Parent

parent = Parent(supervised=True)
options = dict(word.split("=", 1) for word in sys.argv if "=" in word)
host, hosts = int(options["--host-id"]), int(options["--hosts"])
start = Path("starts", options["--coordinator"])
start.mkdir(parents=True, exist_ok=True)
parent.send(dir="run")
cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
(start / str(host)).write_text(json.dumps({"keys": sys.argv, "cores": cores}))
while len([*start.iterdir()]) < hosts:
    time.sleep(0.01)

def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)

def fail(cause, code, step=None):
    parent.send(cause=cause, error=f"a made-up {cause}", step=step)
    os._exit(code)

def save():
    Path("saved").write_text(str(len(os.listdir("starts"))))

plays = json.loads(Path("plays").read_text())[len(os.listdir("starts")) - 1 :]
if not plays:
    parent.send(result={"status": "finished", "hosts": hosts})
    os._exit(0)
exec(plays[0].get(str(host), ""))
time.sleep(600)
"""


@pytest.fixture
def play(monkeypatch):
    """Each start has the code that some of its hosts run. The start after the last finishes."""
    Path("run").mkdir()
    Path("saved").write_text("0")
    monkeypatch.setattr(processes, "_SLICEWISE", (sys.executable, "-c", HOST))
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE_SECONDS", 0.01)
    saved = property(lambda _: int(Path("saved").read_text()))
    monkeypatch.setattr(RunFolder, "latest_step", saved)

    def run(*plays, hosts=2, **options):
        Path("plays").write_text(json.dumps(plays))
        return supervise([], load_config(None, TINY), LaunchOptions(hosts, **options), Terminal())

    return run


def starts():
    folders = sorted(Path("starts").iterdir(), key=lambda folder: folder.stat().st_mtime_ns)
    return [[json.loads(host.read_text()) for host in sorted(f.iterdir())] for f in folders]


def test_kills_and_freezes_are_recorded_and_retried_with_growing_pauses(play, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "_FROZEN_SECONDS", 2)
    lost = "fail('lost', 75)"  # what a host sees of another's death, here before the death itself
    result = play({0: lost, 1: "time.sleep(0.3); die()"}, {0: "die(signal.SIGSTOP)"})
    assert result["status"] == "finished"
    events = [(row["event"], row["host"], row["cause"]) for row in rows_of("run", "events.jsonl")]
    assert events == [("failure", 1, "killed"), ("failure", 0, "frozen")]
    said = capsys.readouterr().out
    assert "host 1 was killed by SIGKILL. Restart 1 of 10 from the start, in 0.01 s" in said
    assert "Restart 2 of 10 from the start, in 0.02 s" in said


def test_the_limit_on_restarts_counts_from_the_newest_checkpoint(play):
    stuck, moving = {1: "die()"}, {1: "save(); die()"}
    with pytest.raises(RunError, match=r"SIGKILL\. Stopped after 1 restart with no new checkpoint"):
        play(stuck, moving, moving, stuck, restarts=1)
    assert len(starts()) == 4


def test_bad_input_is_not_retried(play):
    with pytest.raises(InputError, match="a made-up input"):
        play({1: "fail('input', 2)"})
    assert len(starts()) == 1


def test_an_error_ends_the_job_only_when_it_comes_twice_at_one_step(play):
    with pytest.raises(RunError, match=r"a made-up error\. This happened twice"):
        play(*({0: f"fail('error', 1, {step})"} for step in (7, 9, 7)), hosts=1)
    assert len(starts()) == 3


def test_a_host_that_is_preempted_stops_the_job_for_good(play):
    with pytest.raises(Interrupted, match="no new checkpoint") as stop:
        play({1: "die(signal.SIGTERM)"})
    assert (stop.value.signal, len(starts())) == (signal.SIGTERM, 1)


def test_a_slice_that_fails_twice_running_is_left_out_and_later_tried_again(play, monkeypatch):
    monkeypatch.setattr(elastic, "_QUARANTINE_SECONDS", 1e9)
    assert play({1: "die()"}, {0: "die()"}, {0: "die()"}, min_hosts=1)["hosts"] == 1
    assert [len(hosts) for hosts in starts()] == [2, 2, 2, 1]
    assert "--layout=optim.accumulate=2" in starts()[-1][0]["keys"]

    slices = elastic.SlicePool(2, [1, 2], None)
    slices.quarantine(0)
    slices.quarantine(1)  # the last one is never given up
    assert slices.usable() == [1]
    later = time.monotonic() + 2e9
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert slices.usable() == [0, 1]


def test_fewer_slices_keep_the_batch_and_no_chip_holds_more_rows():
    config = load_config(None, ["data.batch_size=32", "mesh.dcn.data=4"])
    found = elastic.layouts(config, hosts=4, fewest=1, devices=2)
    assert {n: keys[-1] for n, keys in found.items()} == {
        n: f"optim.accumulate={4 // n}" for n in (1, 2, 4)
    }
    for key in ("diloco.sync_every=5", "mesh.dcn.fsdp=4"):
        with pytest.raises(InputError, match="leave out --min-hosts"):
            elastic.layouts(load_config(None, [key]), hosts=4, fewest=1, devices=1)


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs cores to pin to")
def test_each_host_gets_cores_of_its_own(play):
    cores = sorted(os.sched_getaffinity(0))
    play(cores=1)
    assert [host["cores"] for host in starts()[0]] == [cores[:1], cores[1:2]]
    with pytest.raises(InputError, match="lower --hosts or --cores"):
        play(cores=len(cores))
