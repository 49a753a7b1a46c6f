"""A `slicewise` command that is a container's first process, or whose terminal hangs up."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import TINY, rows_of, saved_steps, wait_until

UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
TRAIN = [
    "-m",
    "slicewise",
    "train",
    *TINY,
    "data.train=synthetic",
    "run.dir=run",
    "run.steps=99999",
]
# Holds the command up as it imports its modules, until it has been signalled.
SLOW_IMPORT = """
import os, sys, time
class Finder:
    def find_spec(name, *_):
        if name == "typer":
            open("ready", "w").close()
            while not os.path.exists("signalled"):
                time.sleep(0.01)
sys.meta_path.insert(0, Finder)
from slicewise.__main__ import main
main()
"""
# As when it waits for the other hosts: Python's own handlers don't run.
STUCK = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
open("ready", "w").close()
signal.sigwait([signal.SIGUSR1])
"""


@contextmanager
def first_process(*arguments):
    if subprocess.call(["env", *UNSHARE, "true"], stderr=subprocess.DEVNULL):
        pytest.skip("unshare can't make a PID namespace here")
    with subprocess.Popen([*UNSHARE, sys.executable, *arguments]) as outer:
        try:
            wait_until(psutil.Process(outer.pid).children, outer)
            yield outer, psutil.Process(outer.pid).children()[0]
        finally:
            outer.kill()


@pytest.mark.parametrize(
    "arguments", [["-c", SLOW_IMPORT, *TRAIN[2:]], [*TRAIN, "--plugin=stuck.py"]]
)
def test_the_first_process_ends_at_a_sigterm_before_its_first_step(arguments):
    Path("stuck.py").write_text(STUCK)
    with first_process(*arguments) as (outer, first):
        wait_until(Path("ready").exists, outer)
        first.terminate()
        Path("signalled").touch()
        assert outer.wait(60) == 143


@pytest.mark.slow
def test_the_first_process_saves_at_a_sigterm():
    with first_process(*TRAIN) as (outer, first):
        wait_until(lambda: rows_of("run"), outer)
        first.terminate()
        assert outer.wait(120) == 143
    assert saved_steps()[-1] == rows_of("run")[-1]["step"]


@pytest.mark.slow
def test_a_run_whose_terminal_hangs_up_saves():
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        [sys.executable, *TRAIN], env=os.environ | {"TERM": "xterm"}, **streams
    ) as run:
        try:
            os.close(theirs)
            wait_until(lambda: os.read(ours, 2**16) and rows_of("run"), run)
            os.close(ours)
            run.send_signal(signal.SIGHUP)
            assert run.wait(120) == 129
        finally:
            run.kill()
    assert saved_steps()[-1] == rows_of("run")[-1]["step"]
