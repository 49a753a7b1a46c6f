"""examples/tpu-vm.sh, with stand-ins for gcloud, for pip and for the command."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT

# As its reference says: a batch of hosts at a time, here 2. Then the connection drops.
GCLOUD = """
import os, signal, subprocess, sys
given = dict(word.split("=", 1) for word in sys.argv if word.startswith("--"))
size = 3 if given.get("--batch-size") == "all" else 2
for first in range(0, 3, size):
    homes = [os.path.abspath(str(host)) for host in range(first, min(first + size, 3))]
    shell = ["bash", "-c", given["--command"] + "; code=$?; trap '' HUP; kill -HUP 0; exit $code"]
    batch = [subprocess.Popen(shell, env=os.environ | {"HOME": h}, process_group=0) for h in homes]
    assert not any([host.wait() for host in batch])
"""
SLICEWISE = """
import glob, json, os, sys, time
home, command = os.environ["HOME"], sys.argv[1]
open(f"{home}/joined-{command}", "w").close()
for _ in range(2000):
    if len(glob.glob(f"{home}/../*/joined-{command}")) == 3:
        print(json.dumps([os.path.basename(os.getcwd()), *sys.argv[1:]]))
        break
    time.sleep(0.01)
"""


def install(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


@pytest.mark.skipif(sys.platform != "linux", reason="the hosts' commands are Linux's")
def test_more_hosts_than_a_batch_form_one_job_that_outlives_the_connection():
    install("bin/gcloud", f"#!{sys.executable} -S{GCLOUD}")
    install("bin/python3", "#!/bin/sh")
    for host in range(3):
        install(f"{host}/venv/bin/pip", "#!/bin/sh")
        install(f"{host}/venv/bin/slicewise", f"#!{sys.executable} -S{SLICEWISE}")
    (shared := Path.cwd() / "a disk").mkdir()
    environment = {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", "SHARED": str(shared)}
    settings = ["best.yaml", "data.train=it's $HOME; *"]
    script = ["bash", ROOT / "examples/tpu-vm.sh", "name", "zone", *settings]
    subprocess.run(script, env=environment, check=True)
    deadline = time.monotonic() + 60
    for host in "012":
        while (log := Path(host, "slicewise.log").read_text()).count("\n") < 2:
            assert time.monotonic() < deadline, log
            time.sleep(0.01)
        expected = [["a disk", command, *settings] for command in ("check", "train")]
        assert [json.loads(line) for line in log.splitlines()] == expected
