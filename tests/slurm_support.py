"""A real Slurm of two nodes, in a temporary folder, whose network is a loopback of its own."""

import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import wait_until

_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdSpoolDir={home}/%n
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
NodeName=DEFAULT CPUs=16 RealMemory=500000 Gres=gpu:8
NodeName=127.0.0.1 Port=7001
NodeName=127.0.0.2 Port=7002
PartitionName=all Nodes=ALL Default=YES
"""
# getaddrinfo gives no IPv4 address on a machine that has only 127.0.0.1.
_START = """
hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit
mkdir 127.0.0.1 127.0.0.2
slurmctld -D & slurmd -D -N 127.0.0.1 & slurmd -D -N 127.0.0.2 &
touch started
wait
"""


class Slurm:
    def __init__(self, process, environment):
        self._process, self._environment = process, environment
        self._home = Path(environment["SLURM_CONF"]).parent
        self._first = psutil.Process(process.pid).children()[0].pid

    def run(self, *command, check=True):
        inside = ["nsenter", f"--target={self._first}", "--net", "--uts", *command]
        done = subprocess.run(
            inside, env=os.environ | self._environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments).strip()

    def show(self, job):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job)))

    def fail_second_node(self):
        """And bring it back once its tasks are gone, or Slurm takes them for the next start's."""
        node = ("scontrol", "update", "NodeName=127.0.0.2")
        self.run(*node, "State=DOWN", "Reason=test")
        wait_until(lambda: not any(self._home.glob("127.0.0.2/127.0.0.2_*")), self._process, 60)
        self.run(*node, "State=RESUME")

    def wait(self, job, condition=lambda: False, seconds=600):
        """Until the job ends or the condition holds. It is spared the pause after a requeue."""
        deadline = time.monotonic() + seconds
        while (state := self.show(job))["JobState"] in ("PENDING", "RUNNING", "COMPLETING"):
            if condition():
                break
            assert time.monotonic() < deadline and state["Priority"] != "0", state
            if state["JobState"] == "PENDING" and state["Reason"] == "BeginTime":
                self.run("scontrol", "update", f"JobId={job}", "StartTime=now+1", check=False)
                time.sleep(1)
            time.sleep(0.2)
        return state


@contextmanager
def local_slurm(home: Path):
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    for program in ("slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter"):
        if not shutil.which(program, path=path["PATH"]):
            pytest.skip(
                f"{program} is not installed (Debian: slurmctld slurmd slurm-client iproute2)"
            )
    if subprocess.call([*_UNSHARE, "true"], stderr=subprocess.DEVNULL):
        pytest.skip("Slurm is given a network of its own, which takes root")
    (home / "slurm.conf").write_text(_CONFIG.format(home=home))
    for number in range(8):
        (home / f"gpu{number}").symlink_to("/dev/null")
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
    environment = path | {"SLURM_CONF": str(home / "slurm.conf")}
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    command = [*_UNSHARE, "sh", "-c", _START]
    with subprocess.Popen(command, cwd=home, env=os.environ | environment, **quiet) as process:
        try:
            wait_until((home / "started").exists, process)
            slurm = Slurm(process, environment)
            idle = ("sinfo", "--noheader", "--states=idle", "--format=%D")
            wait_until(lambda: slurm.run(*idle, check=False).strip() == "2", process, 60)
            yield slurm
        finally:
            process.kill()  # and with it, all that runs in its namespace
