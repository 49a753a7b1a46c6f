"""Which job is joined, and where it listens. A process here is given only loopback addresses."""

import inspect
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import psutil
import pytest
from jax._src.clusters import cloud_tpu_cluster
from support import wait_until

from slicewise import InputError
from slicewise.parallel import joining
from slicewise.parallel.hosts import gather
from slicewise.parallel.joining import HostOptions, bind_address, find_job, join_job
from slicewise.spec.errors import HostLost

EXPLICIT = {"SLICEWISE_COORDINATOR": "a:1", "SLICEWISE_HOSTS": "4", "SLICEWISE_HOST_ID": "3"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
JOINED = {
    "coordinator_address": "a:1",
    "num_processes": 4,
    "process_id": 3,
    "cluster_detection_method": "deactivate",
}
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


@pytest.mark.parametrize(
    ("environment", "job"),
    [
        ({}, None),
        ({"KUBERNETES_SERVICE_HOST": "a", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "1"}, None),
        (EXPLICIT, JOINED),
        (EXPLICIT | {"SLURM_STEP_NUM_TASKS": "8"}, JOINED),
        ({"SLURM_STEP_NUM_TASKS": "8"}, {"cluster_detection_method": "slurm"}),
        (MPI | {"SLURM_STEP_NUM_TASKS": "2"}, {"cluster_detection_method": "ompi"}),
        (MPI | {"SLICEWISE_COORDINATOR": "a:1"}, JOINED),
    ],
)
def test_only_a_job_that_the_environment_names_is_joined(environment, job):
    assert find_job({"JAX_PLATFORMS": "cpu"} | environment) == job


def test_each_option_wins_over_its_variable():
    assert find_job({}, HostOptions("a:1", 4, 3)) == JOINED
    assert find_job(EXPLICIT, HostOptions(host_id=0)) == JOINED | {"process_id": 0}


@pytest.fixture
def tpu_host(monkeypatch):
    """In a pod of GKE's, where JAX reads only the environment. Gives the jobs that are joined."""
    joined = []
    monkeypatch.setattr(joining, "glob", lambda pattern: ["/dev/vfio/0"])
    monkeypatch.setattr(joining, "find_spec", lambda name: object())
    monkeypatch.setattr(joining, "_stay_on_loopback", lambda address: None)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: pytest.fail("it asked"))
    monkeypatch.setattr(jax.distributed, "initialize", lambda **job: joined.append(job))
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    for name, value in {"COORDINATOR_ADDRESS": "", "NUM_SLICES": "1", "SLICE_ID": "0"}.items():
        monkeypatch.setenv(f"MEGASCALE_{name}", value)
    return joined


def test_a_tpu_host_leaves_the_search_to_jax_unless_it_simulates_or_has_one_chip(tpu_host):
    assert find_job({}) == find_job({"TPU_PROCESS_BOUNDS": "1,1,1"}) == {}
    assert find_job({"JAX_PLATFORMS": "cpu"}) is None
    assert find_job({"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "2"}) is None


@pytest.mark.parametrize(
    "variable", ["TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_ADDRESSES_PATH"]
)
def test_a_tpu_pod_joins_the_workers_that_any_of_jaxs_variables_names(
    tpu_host, monkeypatch, variable
):
    workers = "127.0.0.1:8471,127.0.0.2:8471"
    if variable.endswith("PATH"):
        if "TPU_PROCESS_ADDRESSES_PATH" not in inspect.getsource(cloud_tpu_cluster):
            pytest.skip("this version of JAX does not read that variable")
        Path("workers").write_text(workers)
        workers = "workers"
    monkeypatch.setenv(variable, workers)
    join_job()
    assert [(job["process_id"], job["num_processes"]) for job in tpu_host] == [(1, 2)]


def test_a_tpu_vm_on_its_own_opens_no_port(tpu_host, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "127.0.0.1")
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    join_job()
    assert tpu_host == []


def test_a_coordinator_that_is_late_is_a_reason_to_start_again(tpu_host, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "127.0.0.1,127.0.0.2")
    monkeypatch.setattr(joining, "_JOIN_SECONDS", 0)
    with pytest.raises(HostLost, match="Failed to recognize coordinator"):
        join_job()


def test_so_is_a_pods_name_that_is_late_but_not_another_machines(monkeypatch):
    def resolve(name, *_, **__):
        if name == "unpublished.job":
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ABSENT.partition(":")[0], 0))]

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(joining, "_POD_NAME_SECONDS", 0)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "gethostname", lambda: "stale")
    for name, error in {"unpublished": HostLost, "stale": HostLost, "service": InputError}.items():
        with pytest.raises(error, match=name):
            bind_address(f"{name}.job:8476", False)


@pytest.mark.parametrize(
    "change", [{"SLICEWISE_COORDINATOR": "a"}, {"SLICEWISE_HOST_ID": "4"}, {"SLICEWISE_HOSTS": ""}]
)
def test_an_incomplete_job_is_refused(change):
    with pytest.raises(InputError, match="HOST:PORT"):
        find_job(EXPLICIT | change)


def test_a_plain_run_looks_for_no_cluster(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("it looked"))
    join_job()
    assert gather("only") == ["only"]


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
    monkeypatch.setattr(joining, "_stay_on_loopback", lambda address: None)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    for name, value in (under_slurm(0, 5) | {"SLURM_STEP_NUM_NODES": "2"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="which other hosts can't reach"):
        join_job(options=HostOptions("localhost:5"))
    join_job(options=HostOptions("localhost:5", 2, 0))
    assert [job["coordinator_bind_address"] for job in joined] == ["localhost:5"]
    assert logging.getLogger("jax._src.distributed").filters == []
