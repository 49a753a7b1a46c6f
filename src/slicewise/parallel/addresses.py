"""Where a job's hosts listen. Neither the coordinator nor Gloo asks who is calling."""

import ipaddress
import os
import socket
import time
from contextlib import suppress
from functools import partial

from slicewise.spec.errors import InputError

_BIND = "JAX_COORDINATOR_BIND_ADDRESS"
_POD_NAME_SECONDS = 120  # Kubernetes publishes a pod's name some time after it has started


def is_loopback(address: str) -> bool:
    name = _name(address)
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name.lower() == "localhost"


def bind_address(address: str, spans_machines: bool) -> str:
    """Where host 0 listens. gRPC would crash on an address that is not this machine's."""
    chosen = address if is_loopback(address) else os.getenv(_BIND) or address
    name, port = _name(chosen), chosen.rpartition(":")[2]
    deadline = time.monotonic() + _POD_NAME_SECONDS * ("KUBERNETES_SERVICE_HOST" in os.environ)
    while not (own := _own_addresses(name)) and time.monotonic() < deadline:
        time.sleep(1)
    remedy = f"give --coordinator host 0's own address, or set {_BIND}=ADDRESS:{port} there"
    if not own:
        raise InputError(f"host 0 can't listen on {name}, which is not its address; {remedy}")
    # Debian's /etc/hosts gives a machine's own name a loopback address.
    if spans_machines and all(ipaddress.ip_address(ip).is_loopback for ip in own):
        raise InputError(f"on host 0, {name} is {own[0]}, which other hosts can't reach; {remedy}")
    return chosen


def stay_on_loopback(address: str) -> None:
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
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                own.append(str(address[0]))
    return own


def scheduler_spans_machines() -> bool:
    ranks, here = (os.getenv(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "LOCAL_SIZE"))
    return ranks != here if ranks and here else os.getenv("SLURM_STEP_NUM_NODES", "1") != "1"
