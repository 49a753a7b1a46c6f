import jax
import pytest

from slicewise import InputError
from slicewise.parallel import hosts
from slicewise.parallel.hosts import find_job

EXPLICIT = {"SLICEWISE_COORDINATOR": "a:1", "SLICEWISE_HOSTS": "4", "SLICEWISE_HOST_ID": "3"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
JOINED = {
    "coordinator_address": "a:1",
    "num_processes": 4,
    "process_id": 3,
    "cluster_detection_method": "deactivate",
}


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


def test_a_tpu_host_leaves_the_search_to_jax_unless_it_simulates(monkeypatch):
    monkeypatch.setattr(hosts, "glob", lambda pattern: ["/dev/vfio/0"])
    monkeypatch.setattr(hosts, "find_spec", lambda name: object())
    assert find_job({}) == {}
    assert find_job({"JAX_PLATFORMS": "cpu"}) is None


@pytest.mark.parametrize(
    "change", [{"SLICEWISE_COORDINATOR": "a"}, {"SLICEWISE_HOST_ID": "4"}, {"SLICEWISE_HOSTS": ""}]
)
def test_an_incomplete_job_is_refused(change):
    with pytest.raises(InputError, match="HOST:PORT"):
        find_job(EXPLICIT | change)


def test_a_plain_run_looks_for_no_cluster(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("it looked"))
    hosts.join_job()
    assert hosts.gather("only") == ["only"]
