import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import (
    TINY,
    column,
    command_json,
    finish,
    rows_of,
    start_command,
    train,
    wait_until,
    write_corpus,
)

SGD = ["optim.name=sgd", "optim.lr=0.1", "optim.clip_norm=0", "optim.schedule=constant"]
TWO_BY_TWO = ["launch", "--hosts", "2", "--devices", "2"]


@pytest.fixture
def keys():
    Path("val.txt").write_text("x" * 70)  # five rows, which no batch here divides
    return [*TINY, *SGD, f"data.train={write_corpus()}", "data.eval=val.txt", "run.steps=5"]


def assert_same_steps(folder, reference, keys=("loss", "grad_norm", "eval_loss")):
    for key in keys:
        assert column(folder, key) == pytest.approx(column(reference, key), abs=1e-4)


def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_hosts(*arguments_of_each):
    job = ["--coordinator", address(), "--hosts", 2, "--devices", 1]
    return [
        start_command("train", *job, "--host-id", host, *arguments)
        for host, arguments in enumerate(arguments_of_each)
    ]


def test_two_hosts_match_one_device_and_resume_on_one_and_on_eight(keys):
    train(*keys, "run.dir=one")
    command_json(*TWO_BY_TWO, *keys, "run.dir=two", "run.steps=2")
    for devices in (1, 8):
        shutil.copytree("two", f"on{devices}")
        train(*keys, f"run.dir=on{devices}", devices=devices)
        assert_same_steps(f"on{devices}", "one", ["loss", "grad_norm"])
    # The second launch finds the first one's compilation cache, which the tests turn on.
    result = command_json(*TWO_BY_TWO, *keys, "run.dir=two")
    assert_same_steps("two", "one", ["loss", "grad_norm"])
    assert result["eval_loss"] == pytest.approx(column("one", "eval_loss")[-1], abs=1e-4)
    hardware = json.loads(Path("two/run.json").read_text())["hardware"]
    assert (hardware["hosts"], hardware["slices"], hardware["devices"]) == (2, 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "optim.accumulate=2 compute.shard_optimizer=true",
        "mesh.dcn.pipeline=2 mesh.ici.data=2 compute.shard_optimizer=true",
        "mesh.dcn.context=2 mesh.ici.context=2",
        "mesh.dcn.expert=2 mesh.ici.expert=2",
        "mesh.dcn.fsdp=2 mesh.ici.tensor=2 optim.accumulate=4",
    ],
)
def test_each_layout_on_two_hosts_matches_one_device(keys, layout):
    keys += ["model.layers=3"] * ("pipeline" in layout) + ["model.experts=8"] * ("expert" in layout)
    train(*keys, "run.dir=one")
    command_json(*TWO_BY_TWO, *keys, *layout.split(), "run.dir=two")
    assert_same_steps("two", "one")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
@pytest.mark.parametrize("layout", ["mesh.ici.tensor=2"])
def test_the_same_line_under_mpirun_matches_one_device(keys, layout):
    Path("val.txt").write_text("one row")
    train(*keys, "run.dir=one")
    mpirun = "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2".split()  # noqa: SIM905
    command = [sys.executable, "-m", "slicewise", "train", "--devices", "2", "--json"]
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": (own := address())}
    environment["JAX_COORDINATOR_PORT"] = own.partition(":")[2]
    out = subprocess.check_output(
        [*mpirun, *command, *keys, *layout.split(), "run.dir=two"], env=environment, timeout=600
    )
    assert json.loads(out)["steps"] == 5
    assert_same_steps("two", "one")


def running_job(keys):
    process = start_command("launch", "--hosts", 2, *keys, "run.dir=run", "run.steps=1e6")
    wait_until(lambda: len(rows_of("run")) > 3, process)
    starts = [row for row in rows_of("run", "events.jsonl") if row["event"] == "start"]
    return process, [psutil.Process(row["pid"]) for row in starts]


def assert_gone(hosts):
    def alive(host):
        return host.is_running() and host.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(alive, hosts)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [alive(host) for host in hosts] == [False, False]


def test_ctrl_c_saves_one_step_on_all_hosts_and_ends_them(keys):
    process, hosts = running_job(keys)
    listening = [c.laddr.ip for h in hosts for c in h.net_connections() if c.status == "LISTEN"]
    process.send_signal(signal.SIGINT)
    out, _ = finish(process, 130, seconds=30)
    assert f"saved at step {len(rows_of('run'))};" in out
    assert out.count("parameters") == 1
    assert "Gloo" not in out
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    assert_gone(hosts)


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_host_behind(keys):
    process, hosts = running_job(keys)
    process.kill()
    assert_gone(hosts)
    process.communicate()


@pytest.mark.slow
def test_bad_input_under_launch_is_one_message_behind_a_proxy_too(keys, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    _, errors = finish(start_command("launch", "--hosts", 2, *keys, "data.train=absent.txt"), 2)
    assert errors.count("\n") == 1
    assert "no file matches absent.txt" in errors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optim.lr=0.2", "optim.lr is 0.1 on host 0 and 0.2 on host 1"),
        ("data.train=other.jsonl", "the fingerprint of data.train is"),
        ("data.train=absent.txt", "on host 1, no file matches"),
    ],
)
@pytest.mark.slow
def test_hosts_that_disagree_stop_and_name_the_difference(keys, change, message):
    write_corpus("other.jsonl", seed=1)
    first, second = start_hosts([*keys, "run.dir=run"], [*keys, "run.dir=run", change])
    assert message in finish(first, 2)[1]
    finish(second, 2)
    assert not Path("run").exists()


_STILL_COMPILING = """
from slicewise.training import executables
executables.compile_all = lambda program: time.sleep(3600)
"""
_SLOW_TO_END = """
from slicewise.training import executables
executables.compile_all = lambda program: None
atexit.register(time.sleep, 1)
"""


@pytest.mark.parametrize("compiling", [0, 1])
@pytest.mark.slow
def test_a_host_that_is_still_compiling_lets_the_others_end_with_their_own_code(keys, compiling):
    """A host that JAX aborts looks like a crash, so a scheduler would start the job again."""
    job = ["train", "--coordinator", address(), "--hosts", "2", "--devices", "1"]
    hosts = []
    for host in range(2):
        change = _STILL_COMPILING if host == compiling else _SLOW_TO_END
        program = f"import atexit, time{change}from slicewise.cli.app import main\nmain()"
        line = [*job, "--host-id", str(host), *keys, "data.train=absent.txt"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        hosts.append(subprocess.Popen([sys.executable, "-c", program, *line], **pipes))
    first, second = (finish(host, 2)[1] for host in hosts)
    assert first.startswith("Error: no file matches absent.txt")
    assert (first.count("\n"), second) == (1, "")
