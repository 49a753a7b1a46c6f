"""The protocol between a parent and its child, on real processes that run a few lines."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from faults import before_steps
from support import TINY, train, wait_until
from sweep_support import invoke

import slicewise
from slicewise import processes
from slicewise.processes import POLL_SECONDS, Child

PRELUDE = """
import os, signal, sys, time
from slicewise.processes import Parent, StopRequest
parent = Parent("--supervised" in sys.argv)
"""


@pytest.fixture
def start(monkeypatch):
    with ExitStack() as stack:

        def child(code):
            monkeypatch.setattr(processes, "_SLICEWISE", (sys.executable, "-c", PRELUDE + code))
            return stack.enter_context(closing(Child("command", [])))

        yield child


def poll_until(child, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert child.exit_code is None and time.monotonic() < deadline
        time.sleep(POLL_SECONDS)
        child.poll()


def exit_code(child):
    poll_until(child, lambda: child.exit_code is not None)
    return child.exit_code


def test_messages_of_any_length_go_both_ways_and_the_last_outlives_the_child(start):
    child = start("for _ in range(2): parent.send(**parent.receive())")
    text = "a line\n" * 50_000
    child.send(first=1)
    child.send(text=text)
    assert (exit_code(child), child.report) == (0, {"first": 1, "text": text})


def test_a_stop_ends_a_child_at_once_unless_it_has_something_to_save(start):
    idle = start("time.sleep(600)")
    idle.ask_to_stop(signal.SIGINT)
    assert exit_code(idle) == 130

    saving = start("""
with StopRequest(parent) as stop:
    os.kill(os.getpid(), signal.SIGTERM)  # as a scheduler does to every process of a job
    parent.send(ready=True)
    parent.receive()
parent.send(saved=stop.signal)
""")
    poll_until(saving, lambda: saving.report)
    saving.ask_to_stop(signal.SIGTERM)
    saving.send(go_on=True)
    assert (exit_code(saving), saving.report["saved"]) == (0, signal.SIGTERM)


def test_a_sleeping_child_has_a_heartbeat_and_a_frozen_one_has_none(start):
    child = start("parent.send(pid=os.getpid()); time.sleep(600)")
    poll_until(child, lambda: child.report)
    for _ in range(2):
        poll_until(child, lambda: child.silent_seconds)
        poll_until(child, lambda: not child.silent_seconds)
    os.kill(child.report["pid"], signal.SIGSTOP)
    poll_until(child, lambda: child.silent_seconds > 1)
    child.close()
    assert child.describe_exit() == "was killed by SIGKILL"


def test_a_child_ends_when_its_parent_is_killed():
    sleeper = PRELUDE + "parent.send(up=1); time.sleep(60)"
    code = f"""if True:
        import sys, time
        from slicewise import processes
        processes._SLICEWISE = sys.executable, "-c", {sleeper!r}
        child = processes.Child("command", [])
        while child.poll() is None and not child.report:
            time.sleep(0.05)
        open("ready", "w").close()
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        wait_until(Path("ready").exists, parent)
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    psutil.wait_procs([child], timeout=3)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_a_second_signal_ends_a_process_whose_main_thread_never_returns():
    code = """if True:
        import signal
        from slicewise.processes import StopRequest
        with StopRequest():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            open("ready", "w").close()
            signal.sigwait([signal.SIGUSR1])
    """
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        wait_until(Path("ready").exists, process)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) in (130, 143)


def test_hangups_ask_for_a_stop_however_many_come_except_under_nohup(start):
    code = """
signal.signal(signal.SIGHUP, signal.{})
with StopRequest(parent) as stop:
    for number in (signal.SIGHUP, signal.SIGHUP, signal.SIGTERM, signal.SIGHUP):
        signal.raise_signal(number)
parent.send(saved=stop.signal)
"""
    for before, first in (("SIG_DFL", signal.SIGHUP), ("SIG_IGN", signal.SIGTERM)):
        child = start(code.format(before))
        assert (exit_code(child), child.report) == (0, {"saved": first})


def hooks():
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return wakeup, handlers, {k: v for k, v in os.environ.items() if k.startswith("SLICEWISE_")}


@pytest.fixture
def users_hooks():
    with ExitStack() as stack:
        wakeup, _ = map(stack.enter_context, socket.socketpair())
        wakeup.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
        for number in processes.STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield hooks()


def test_a_run_leaves_the_signal_handlers_and_the_environment_as_they_were(
    users_hooks, monkeypatch
):
    keys = ["data.train=synthetic", "run.dir=run"]
    train(*keys, "run.steps=1")
    slicewise.load("run").logits([[1, 2]])
    assert hooks() == users_hooks

    job = ["--coordinator=127.0.0.1:1", "--hosts=1", "--host-id=0", "--devices=1"]
    invoke("train", *TINY, *keys, "run.steps=2", *job)
    assert hooks() == users_hooks

    def interrupt(call, state):
        if call == 1:
            signal.raise_signal(signal.SIGINT)
        return state

    before_steps(monkeypatch.setattr, interrupt)
    with pytest.raises(KeyboardInterrupt, match="saved at step 3"):
        train(*keys, "run.steps=9")
    assert hooks() == users_hooks
