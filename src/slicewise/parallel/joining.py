"""Finding the job that this process is a host of, and joining it."""

import ipaddress
import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from glob import glob
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax

from slicewise.parallel.hosts import lost_touch
from slicewise.spec import limits
from slicewise.spec.errors import HostLost, InputError

_EXPLICIT = ("SLICEWISE_COORDINATOR", "SLICEWISE_HOSTS", "SLICEWISE_HOST_ID")
_DETECTED = ("coordinator_address", "num_processes", "process_id", "local_device_ids")
_TPU_WORKERS = ("TPU_PROCESS_ADDRESSES_PATH", "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
_TPU_CHIPS = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
_JOIN_SECONDS = 300
_BIND = "JAX_COORDINATOR_BIND_ADDRESS"
_POD_NAME_SECONDS = 120  # Kubernetes publishes a pod's name some time after it has started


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
    if hosts == "1" and host in ("", "0"):
        return None
    if hosts or host:
        limits.check(limits.whole(hosts), limits.CHIPS, f"--hosts {hosts}")
        if not (address and host.isdecimal() and limits.whole(host) < limits.whole(hosts)):
            raise InputError(
                "an explicit job needs --coordinator HOST:PORT, --hosts N and --host-id from 0 to "
                f"N-1, or the same in {', '.join(_EXPLICIT)}"
            )
        given |= {"num_processes": int(hosts), "process_id": int(host)}
        return given | {"cluster_detection_method": "deactivate"}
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
    spans_machines = not hosts and _scheduler_spans_machines()
    log = logging.getLogger("jax._src.distributed")
    try:
        job = _with_addresses(job, spans_machines)
        if job["num_processes"] == 1:  # a TPU VM on its own, where each chip may have a run
            return
        if _is_loopback(job["coordinator_address"]):
            _stay_on_loopback(job["coordinator_address"])
            log.addFilter(_not_about_proxies)  # JAX warns of them, and none is used now
        jax.distributed.initialize(**job, initialization_timeout=_JOIN_SECONDS)
    except (InputError, HostLost):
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


def _with_addresses(job: dict[str, Any], spans_machines: bool) -> dict[str, Any]:
    """Where the coordinator is, and where it listens: left to JAX, on every interface."""
    if (method := job.get("cluster_detection_method")) != "deactivate":
        # The search that `initialize` makes. It has no public way to tell the address beforehand.
        from jax._src.clusters import ClusterEnv

        address = job.get("coordinator_address") or os.getenv("JAX_COORDINATOR_ADDRESS")
        try:
            found = ClusterEnv.auto_detect_unset_distributed_params(
                address, None, None, None, method, _JOIN_SECONDS
            )
        except (RuntimeError, ValueError, OSError) as error:
            if method:  # a scheduler's variables, which will be no different next time
                raise
            # The coordinator's name, the list of workers or the metadata server is late.
            raise HostLost(f"the job's hosts were not found: {str(error).strip()}") from None
        job = dict(zip(_DETECTED, found, strict=True), cluster_detection_method="deactivate")
        if method == "slurm" and not address and _is_loopback(found[0] or ""):
            spans_machines = False  # a Slurm whose first node is `localhost` has one machine
        if os.getenv("JAX_LOCAL_DEVICE_IDS"):
            del job["local_device_ids"]
    if not (address := job["coordinator_address"]):
        raise ValueError("the platform names no coordinator")
    listening = bind_address(address, spans_machines) if job["process_id"] == 0 else address
    return job | {"coordinator_bind_address": listening}


def _is_tpu_host(environment: Mapping[str, str]) -> bool:
    wanted = "tpu" in (environment.get("JAX_PLATFORMS") or "tpu")
    chips = glob("/dev/accel[0-9]*") or glob("/dev/vfio/[0-9]*")
    # A machine that says it is outside the cloud, and names no other workers, is on its own.
    alone = "TPU_SKIP_MDS_QUERY" in environment and environment.keys().isdisjoint(_TPU_WORKERS)
    # So is a process that is given some of a host's chips as a whole slice.
    if environment.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        one_slice = environment.get("MEGASCALE_NUM_SLICES", "1") == "1"
        alone = alone or (one_slice and not environment.keys().isdisjoint(_TPU_CHIPS))
    return bool(wanted and chips and not alone and find_spec("libtpu"))


def _is_loopback(address: str) -> bool:
    name = _name(address)
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name.lower() == "localhost"


def bind_address(address: str, spans_machines: bool) -> str:
    """Where host 0 listens. gRPC would crash on an address that is not this machine's.

    Neither the coordinator nor Gloo asks who is calling, so each listens on one address only.
    """
    chosen = address if _is_loopback(address) else os.getenv(_BIND) or address
    name, port = _name(chosen), chosen.rpartition(":")[2]
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    deadline = time.monotonic() + (_POD_NAME_SECONDS if in_pod else 0)
    while not (own := _own_addresses(name)) and time.monotonic() < deadline:
        time.sleep(1)
    remedy = f"give --coordinator host 0's own address, or set {_BIND}=ADDRESS:{port} there"
    # After a restart, the pod's own name may still stand for the pod before it.
    if not own and in_pod and (name.split(".")[0] == socket.gethostname() or not _resolve(name)):
        raise HostLost(f"Kubernetes has not published {name} as host 0's name; start the job again")
    if not own:
        raise InputError(f"host 0 can't listen on {name}, which is not its address; {remedy}")
    # Debian's /etc/hosts gives a machine's own name a loopback address.
    if spans_machines and all(ipaddress.ip_address(ip).is_loopback for ip in own):
        raise InputError(f"on host 0, {name} is {own[0]}, which other hosts can't reach; {remedy}")
    return chosen


def _stay_on_loopback(address: str) -> None:
    from jaxlib import _jax

    # The hosts must not look for each other through a proxy.
    os.environ["no_grpc_proxy"] = _name(address)  # noqa: SIM112
    # Gloo listens on the address of the machine's name, and JAX has no setting to change that.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")


def _name(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _own_addresses(name: str) -> list[str]:
    """Those of the name's addresses that this machine can listen on."""
    own = []
    for family, kind, _, _, address in _resolve(name):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            own.append(str(address[0]))
    return own


def _resolve(name: str) -> list[Any]:
    try:
        return socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []


def _scheduler_spans_machines() -> bool:
    ranks, here = (os.getenv(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "LOCAL_SIZE"))
    if ranks and here:
        return ranks != here
    return os.getenv("SLURM_STEP_NUM_NODES", "1") != "1"
