import jax
import pytest
from jax.errors import JaxRuntimeError

from slicewise import InputError, RunError
from slicewise.files.clients import StorageError
from slicewise.parallel import hosts
from slicewise.parallel.hosts import HostOptions, find_job, lost_touch
from slicewise.spec.errors import HostLost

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


def test_each_option_wins_over_its_variable():
    assert find_job({}, HostOptions("a:1", 4, 3)) == JOINED
    assert find_job(EXPLICIT, HostOptions(host_id=0)) == JOINED | {"process_id": 0}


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


def caused(error, cause):
    error.__cause__ = cause
    return error


GLOO = "UNKNOWN: Gloo all-reduce failed: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


@pytest.mark.parametrize(
    "error",
    [
        HostLost("a host did not save"),
        ValueError(GLOO),
        JaxRuntimeError("UNKNOWN: Gloo context initialization failed: DEADLINE_EXCEEDED: GetKey"),
        JaxRuntimeError("INTERNAL: Error dispatching computation: Gloo AllGather failed: closed"),
        JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out. Id: b::0."),
        JaxRuntimeError("INTERNAL: Barrier failed because: a task has stopped"),
        JaxRuntimeError("INTERNAL: xla/nccl_communicator.cc:9: NCCL operation ncclSend() failed"),
        caused(RunError("the checkpoint can't be read"), ValueError(GLOO)),
    ],
    ids=repr,
)
def test_a_failed_collective_or_barrier_is_a_lost_host(error):
    assert lost_touch(error)


@pytest.mark.parametrize(
    "text",
    ["runs/barrier-test", "NCCL/Gloo/MegaScale", "coordination_service", "DEADLINE_EXCEEDED: a"],
)
def test_no_path_or_message_makes_another_error_a_lost_host(text):
    own = type("Own", (ValueError,), {})
    kinds = [OSError, StorageError, InputError, RunError, RuntimeError, ValueError, own]
    errors = [kind(text) for kind in kinds]
    errors.append(JaxRuntimeError(f"NOT_FOUND: {text}: No such file or directory"))
    errors += [caused(kind(GLOO), ValueError(GLOO)) for kind in (OSError, StorageError, own)]
    errors += [caused(RunError(f"the run failed: {error}"), error) for error in errors]
    assert [error for error in errors if lost_touch(error)] == []


def test_an_error_in_a_callback_is_no_lost_host_whatever_it_says():
    def fail():
        raise OSError(GLOO)

    with pytest.raises(JaxRuntimeError, match="Gloo") as raised:
        jax.pure_callback(fail, jax.ShapeDtypeStruct((), "float32")).block_until_ready()
    assert not lost_touch(raised.value)
