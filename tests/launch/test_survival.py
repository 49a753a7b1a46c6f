"""Real jobs that are killed, frozen, preempted, held back and given a bad chip."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, TINY, column, finish, rows_of, start_command, train, wait_until

from slicewise import analyze
from slicewise.launch.supervisor import _free_port

pytestmark = pytest.mark.slow
KEYS = [*TINY, "data.train=synthetic", "optim.schedule=constant", "optim.warmup_steps=1"]


def events(kind):
    return [row for row in rows_of("run", "events.jsonl") if row["event"] == kind]


def faulty_hosts(fault, *keys, devices=1):
    command = [sys.executable, ROOT / "tests/faults.py", fault, "train", "--hosts=2", "--json"]
    command += [f"--coordinator=127.0.0.1:{_free_port()}", f"--devices={devices}"]
    command += [*KEYS, "run.dir=run", *keys]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*command, f"--host-id={n}"], **pipes) for n in (0, 1)]


@pytest.mark.parametrize("hosts", [1, 2])
def test_kills_and_freezes_leave_the_losses_and_the_weights_bitwise_equal(hosts):
    options = [f"--hosts={hosts}", "--faults=2", "--seed=1"]
    said = subprocess.check_output([sys.executable, ROOT / "benchmarks/faults.py", *options])
    assert all(words in said for words in (b"SIGKILL", b"SIGSTOP", b"bitwise equal"))


def test_an_elastic_run_loses_a_slice_takes_it_back_and_stays_with_the_unbroken_run():
    options = ["--hosts=2", "--min-hosts=1", "--health-check=test ! -e down$SLICEWISE_SLICE"]
    keys = [*KEYS, "checkpoint.every=10"]
    job = start_command("launch", *options, *keys, "run.dir=run", "run.steps=1e6", "--json")

    def wait_for_steps(starts):
        def going():
            found, saves = events("start"), events("save")
            return len(found) == starts and saves and saves[-1]["step"] > found[-1]["step"] + 20

        wait_until(going, job)

    wait_for_steps(2)
    Path("down0").touch()
    psutil.Process(events("start")[0]["pid"]).kill()
    wait_for_steps(3)
    Path("down0").unlink()
    wait_for_steps(5)
    job.send_signal(signal.SIGTERM)
    result = json.loads(finish(job, 143)[0])

    assert [row["hardware"] for row in events("start") if not row["host"]] == [
        f"{chips} x cpu" for chips in (2, 1, 2)
    ]
    assert result["failures"] == 1
    train(*keys, "run.dir=whole", f"run.steps={result['steps']}", "checkpoint.every=0")
    assert column("run", "loss") == pytest.approx(column("whole", "loss"), abs=1e-4)


def test_an_elastic_run_that_loses_a_slice_for_good_finishes_on_the_other():
    options = ["--hosts=2", "--min-hosts=1", "--health-check=test ! -e down$SLICEWISE_SLICE"]
    keys = [*KEYS, "checkpoint.every=10", "run.steps=200"]
    job = start_command("launch", *options, *keys, "run.dir=run", "--json")
    wait_until(lambda: len(events("save")) > 1, job)
    Path("down1").touch()
    psutil.Process(next(row["pid"] for row in events("start") if row["host"])).kill()
    result = json.loads(finish(job)[0])

    first, second = [row for row in events("start") if not row["host"]]
    assert (first["hardware"], second["hardware"]) == ("2 x cpu", "1 x cpu")
    assert 0 < second["step"] < result["steps"] == 200
    train(*keys, "run.dir=whole", "checkpoint.every=0")
    assert column("run", "loss") == pytest.approx(column("whole", "loss"), abs=1e-4)


def test_hosts_save_by_one_clock_name_a_straggler_and_stop_together_at_ones_sigterm():
    keys = ["run.steps=1e6", "checkpoint.every=0", "checkpoint.seconds=6"]
    first, second = faulty_hosts("slow_data", *keys)
    try:
        wait_until(lambda: "data" in [row["cause"] for row in events("straggler")], first)
        assert events("save")
        second.send_signal(signal.SIGTERM)
        result = json.loads(finish(first, 143)[0])
        finish(second, 143)
    finally:
        second.kill()
    assert result["steps"] == len(rows_of("run"))
    assert Path("run/checkpoints", str(result["steps"])).is_dir()
    assert result["wall_seconds"]["data_wait"] > 2  # all of it host 1's
    assert {row["host"] for row in events("straggler") if row["cause"] == "data"} == {1}
    assert "a straggler: host 1 waits for data" in str(analyze("run")["systems"][0]["notes"])


def test_a_set_up_may_work_for_long_on_one_host_and_may_not_hang():
    hosts = faulty_hosts("long_then_hung_set_up", "faults.hang_seconds=2")
    errors = [host.communicate(timeout=300)[1] for host in hosts]
    assert Path("tokenized").exists()
    assert 76 in [host.returncode for host in hosts] and all(host.returncode for host in hosts)
    assert "no progress for 2 seconds after it began to open its data" in "".join(errors)


def test_the_host_whose_replica_has_changed_is_named():
    keys = ["mesh.ici.data=2", "run.steps=9", "checkpoint.every=2"]
    first, second = faulty_hosts("bad_chip", *keys, devices=2)
    message = finish(first, 77)[1]
    finish(second, 77)
    assert "after step 4, weights.embedding is not as in the other replicas, on host 1." in message
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["2"]


def test_a_disk_error_is_no_lost_host_whatever_the_folder_is_called():
    first, second = faulty_hosts("bad_disk", "run.dir=NCCL-Gloo/barrier-test", "run.steps=9")
    try:
        assert "the run failed: [Errno 21] Is a directory" in finish(first, 1)[1]
    finally:
        second.kill()
        second.communicate()
    failures = rows_of("NCCL-Gloo/barrier-test", "events.jsonl")
    assert [row["cause"] for row in failures if row["event"] == "failure" and not row["host"]] == [
        "error"
    ]


def test_a_host_whose_peer_dies_in_a_step_exits_75():
    first, second = faulty_hosts("host_1_killed", "run.steps=9")
    assert "lost touch with another host" in finish(first, 75)[1]
    finish(second, -signal.SIGKILL)
