"""Where a job listens. Every address that a process here is given is on loopback."""

import logging
import os
import socket
import subprocess
import sys

import jax
import psutil
import pytest
from support import wait_until

from slicewise import InputError
from slicewise.parallel import addresses
from slicewise.parallel.addresses import bind_address
from slicewise.parallel.hosts import HostOptions, join_job

ABSENT = "192.0.2.1:8476"  # reserved for examples. It is only tried as a local address
JOIN = (
    "from slicewise.parallel.devices import start_devices; from slicewise.parallel import hosts; "
    "start_devices(1, join=True); print(hosts.gather(0), flush=True); input()"
)


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_", "SLURM_", "OMPI_", "JAX_COORDINATOR_")):
            monkeypatch.delenv(name)


def explicit(host, port):
    job = {"SLICEWISE_COORDINATOR": f"127.0.0.2:{port}", "SLICEWISE_HOSTS": "2"}
    return job | {"SLICEWISE_HOST_ID": str(host)}


def under_slurm(host, port):
    job = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.2", "STEP_NUM_TASKS": 2, "NTASKS": 2}
    job |= {"PROCID": host, "LOCALID": host}
    return {f"SLURM_{k}": str(v) for k, v in job.items()} | {"JAX_COORDINATOR_PORT": str(port)}


def under_mpirun(host, port):
    job = {"MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.2:1", "COMM_WORLD_SIZE": 2}
    job |= {"COMM_WORLD_RANK": host, "COMM_WORLD_LOCAL_RANK": host, "COMM_WORLD_LOCAL_SIZE": 2}
    return {f"OMPI_{k}": str(v) for k, v in job.items()} | {"JAX_COORDINATOR_PORT": str(port)}


def listening(process):
    sockets = psutil.Process(process.pid).net_connections("tcp")
    found = (one.laddr for one in sockets if one.status == psutil.CONN_LISTEN)
    return {(ip.removeprefix("::ffff:"), port) for ip, port in found}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, 127.0.0.2 is not an address")
@pytest.mark.parametrize("job", [explicit, under_slurm, under_mpirun])
def test_the_coordinator_listens_only_on_its_address(job):
    with socket.create_server(("127.0.0.2", 0)) as probe:
        port = probe.getsockname()[1]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    hosts = [
        subprocess.Popen([sys.executable, "-c", JOIN], env=os.environ | job(host, port), **pipes)
        for host in range(2)
    ]
    try:
        for host in hosts:
            wait_until(lambda: b"[0, 0]" in host.stdout.readline(), host)  # noqa: B023
        sockets = listening(hosts[0]) | listening(hosts[1])
    finally:
        for host in hosts:
            host.kill()
            host.communicate()
    assert {one for one in sockets if one[0] != "127.0.0.1"} == {("127.0.0.2", port)}


def test_an_address_that_is_not_host_0s_is_refused_unless_it_is_told_its_own(monkeypatch):
    with pytest.raises(InputError, match=r"can't listen on 192\.0\.2\.1"):
        bind_address(ABSENT, False)
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "127.0.0.1:8476")
    assert bind_address(ABSENT, False) == "127.0.0.1:8476"
    assert bind_address("localhost:5", False) == "localhost:5"


def test_a_name_that_other_machines_cannot_reach_is_refused_unless_the_job_is_explicit(monkeypatch):
    joined = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **job: joined.append(job))
    monkeypatch.setattr(addresses, "stay_on_loopback", lambda address: None)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    for name, value in (under_slurm(0, 5) | {"SLURM_STEP_NUM_NODES": "2"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="which other hosts can't reach"):
        join_job(options=HostOptions("localhost:5"))
    join_job(options=HostOptions("localhost:5", 2, 0))
    assert [job["coordinator_bind_address"] for job in joined] == ["localhost:5"]
    assert logging.getLogger("jax._src.distributed").filters == []
