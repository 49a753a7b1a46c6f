import jax
import pytest
from jax.errors import JaxRuntimeError

from slicewise import InputError, RunError
from slicewise.files.clients import StorageError
from slicewise.parallel.hosts import lost_touch
from slicewise.spec.errors import HostLost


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
