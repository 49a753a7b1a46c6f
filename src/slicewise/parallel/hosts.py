"""Many hosts: finding and joining a job, and making sure that its hosts agree."""

import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from glob import glob
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from slicewise.parallel import addresses
from slicewise.spec import limits
from slicewise.spec.errors import HostLost, InputError, RunError

_EXPLICIT = ("SLICEWISE_COORDINATOR", "SLICEWISE_HOSTS", "SLICEWISE_HOST_ID")
_SEARCHED = ("coordinator_address", "num_processes", "process_id", "local_device_ids")
_JOIN_SECONDS = 300
# XLA has no type for a peer that has gone. Its errors start with a status code and its own words,
# and only that start is matched: the rest can quote a path, or an exception from a callback.
_STATUS = r"[A-Z_]+: (Error dispatching computation: )*"
_GLOO_FAILED = re.compile(_STATUS + r"Gloo [\w -]+ (failed|timed out): ")
_PEER_FAILED = re.compile(
    r"(DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED): "  # what gRPC makes of a silent or absent peer
    rf"|{_STATUS}(Barrier failed|MegaScale|(\S+\.cc:\d+: )?NCCL operation )"
)


class HostOptions(NamedTuple):
    """This host's place in a job, as `train` was given it. Each wins over its variable."""

    coordinator: str | None = None
    hosts: int | None = None
    host_id: int | None = None


def find_job(
    environment: Mapping[str, str], options: HostOptions | None = None
) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None for a run on one machine.

    Only the environment and /dev are read. Left to itself, JAX would try each kind of cluster.
    """
    address, hosts, host = _explicit(environment, options)
    given: dict[str, Any] = {}
    if address:
        name, _, port = address.rpartition(":")
        if not (name and 0 < limits.whole(port) < 2**16):
            raise InputError(f"the coordinator {address!r} should be HOST:PORT, host 0's address")
        given["coordinator_address"] = address
    if hosts or host:
        limits.check(limits.whole(hosts), limits.CHIPS, f"--hosts {hosts}")
        if not (address and host.isdecimal() and limits.whole(host) < limits.whole(hosts)):
            raise InputError(
                "an explicit job needs --coordinator HOST:PORT, --hosts N and --host-id from 0 to "
                f"N-1, or the same in {', '.join(_EXPLICIT)}"
            )
        given |= {"num_processes": int(hosts), "process_id": int(host)}
        return given | {"cluster_detection_method": "deactivate"} if int(hosts) > 1 else None
    if int(environment.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        if not address:
            return {"cluster_detection_method": "ompi"}
        world = {"num_processes": "OMPI_COMM_WORLD_SIZE", "process_id": "OMPI_COMM_WORLD_RANK"}
        given |= {key: int(environment[name]) for key, name in world.items()}
        if environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1") != "1":
            given["local_device_ids"] = [int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])]
        return given | {"cluster_detection_method": "deactivate"}
    # SLURM_NTASKS alone would not do: it is also set in an allocation's shell, outside `srun`.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return given | {"cluster_detection_method": "slurm"}
    if _is_tpu_host(environment):
        return given  # JAX asks the platform, as the TPU runtime itself must
    if address:
        raise InputError("--coordinator needs --hosts and --host-id, outside Slurm and mpirun")
    return None


def _explicit(environment: Mapping[str, str], options: HostOptions | None) -> list[str]:
    """The coordinator, the number of hosts and this host's number, each empty if not given."""
    return [
        environment.get(variable, "") if option is None else str(option)
        for variable, option in zip(_EXPLICIT, options or HostOptions(), strict=True)
    ]


def join_job(simulated: bool = False, options: HostOptions | None = None) -> None:
    """Call before any device is used. It does nothing if the caller has joined a job already."""
    job = find_job(os.environ | ({"JAX_PLATFORMS": "cpu"} if simulated else {}), options)
    if job is None or jax.distributed.is_initialized():
        return
    # JAX would swallow SIGTERM from here on. The run takes it itself, and has the hosts agree.
    jax.config.update("jax_enable_preemption_service", False)
    # An explicit job may lie within one task of a scheduler's, as the hosts of `launch` do.
    _, hosts, _ = _explicit(os.environ, options)
    spans_machines = not hosts and addresses.scheduler_spans_machines()
    log = logging.getLogger("jax._src.distributed")
    try:
        job = with_addresses(job, spans_machines)
        if addresses.is_loopback(job["coordinator_address"]):
            addresses.stay_on_loopback(job["coordinator_address"])
            log.addFilter(_not_about_proxies)  # JAX warns of them, and none is used now
        jax.distributed.initialize(**job, initialization_timeout=_JOIN_SECONDS)
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        if lost_touch(error):
            raise HostLost(f"not all hosts joined the job: {str(error).strip()}") from None
        raise InputError(
            f"can't join the job ({str(error).strip()}); give --coordinator HOST:PORT"
        ) from None
    finally:
        log.removeFilter(_not_about_proxies)
    # JAX gives each of a scheduler's tasks one GPU. A task that is alone on its host needs all.
    tasks = os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") or os.getenv("SLURM_STEP_TASKS_PER_NODE")
    if str(tasks).partition("(")[0] == "1" and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        jax.config.update("jax_cuda_visible_devices", "all")


def _not_about_proxies(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("JAX detected proxy")


def with_addresses(job: dict[str, Any], spans_machines: bool) -> dict[str, Any]:
    """Where the coordinator is, and where it listens: left to JAX, on every interface."""
    if (method := job.get("cluster_detection_method")) != "deactivate":
        # The search that `initialize` makes. It has no public way to tell the address beforehand.
        from jax._src.clusters import ClusterEnv

        address = job.get("coordinator_address") or os.getenv("JAX_COORDINATOR_ADDRESS")
        found = ClusterEnv.auto_detect_unset_distributed_params(
            address, None, None, None, method, _JOIN_SECONDS
        )
        job = dict(zip(_SEARCHED, found, strict=True), cluster_detection_method="deactivate")
        if os.getenv("JAX_LOCAL_DEVICE_IDS"):
            del job["local_device_ids"]
    if not (address := job["coordinator_address"]):
        raise ValueError("the platform names no coordinator")
    listening = (
        addresses.bind_address(address, spans_machines) if job["process_id"] == 0 else address
    )
    return job | {"coordinator_bind_address": listening}


def lost_touch(error: BaseException | None) -> bool:
    """Whether this error is the effect of another host's failure."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return bool(_GLOO_FAILED.match(str(error)) or _PEER_FAILED.match(str(error)))
    if type(error) is ValueError:
        # How a failed Gloo collective shows when its result is read. TensorStore raises this type
        # too, with the same status codes, so the code alone says nothing.
        return bool(_GLOO_FAILED.match(str(error)))
    if type(error) is RunError:  # which adds words to another error, and names no cause itself
        return lost_touch(error.__cause__)
    return isinstance(error, HostLost)


def gather(value: Any) -> list[Any]:
    """Every host's value, on every host. It must be JSON, and small."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(longest), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@contextmanager
def together() -> Iterator[None]:
    """All hosts leave this block at once, and bad input on any of them stops them all."""
    try:
        yield
    except InputError as error:
        if jax.process_count() == 1:
            raise
        errors = gather(str(error))
    else:
        errors = gather(None)
    for host, message in enumerate(errors):
        if message:
            where = "" if errors.count(message) == len(errors) else f"on host {host}, "
            raise InputError(where + message)


def require_agreement(facts: Mapping[str, Any]) -> None:
    """Stop every host, with the differences, unless all have the same facts."""
    facts = json.loads(json.dumps(facts))
    # Checksums first: thousands of hosts need not send each other their whole configs.
    checksums = gather(zlib.crc32(json.dumps(facts, sort_keys=True).encode()))
    other = next((host for host, one in enumerate(checksums) if one != checksums[0]), None)
    if other is None:
        return
    everyone = gather(facts)
    first, second = everyone[0], everyone[other]
    differences = [
        f"{key} is {first.get(key)} on host 0 and {second.get(key)} on host {other}"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    raise InputError(
        f"the hosts disagree: {'; '.join(differences)}. "
        "Give all of them the same command, packages, data and run folder"
    )


def _is_tpu_host(environment: Mapping[str, str]) -> bool:
    wanted = "tpu" in (environment.get("JAX_PLATFORMS") or "tpu")
    chips = glob("/dev/accel[0-9]*") or glob("/dev/vfio/[0-9]*")
    # A machine that says it is outside the cloud, and names no other workers, is on its own.
    alone = "TPU_SKIP_MDS_QUERY" in environment and "TPU_WORKER_HOSTNAMES" not in environment
    return bool(wanted and chips and not alone and find_spec("libtpu"))
