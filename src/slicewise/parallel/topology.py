"""TPUs that are not there: devices that the real compiler accepts as its target."""

import os
from importlib.util import find_spec
from typing import Any

from slicewise.spec.cluster import Slice
from slicewise.spec.errors import InputError

# libtpu's name for each generation, and how it joins a chip's cores.
_TARGETS = {
    "tpu-v4": ("v4", "megacore"),
    "tpu-v5e": ("v5e", "default"),
    "tpu-v5p": ("v5", "megacore"),
    "tpu-v6e": ("v6e", "default"),
}
# Without these, libtpu asks a cloud metadata server what machine it is on.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is used, so there is none to lock
}


def prepare_compiler(target: Slice) -> None:
    """Call this before JAX is imported."""
    if target.accelerator.name not in _TARGETS:
        raise InputError(
            f"compile has no target for {target.accelerator.name}; use v4, v5e, v5p or v6e"
        )
    if find_spec("libtpu") is None:
        raise InputError(
            "compile needs the TPU compiler, which runs on x86-64 Linux; "
            "in the Slicewise folder, run: pip install '.[tpu]'"
        )
    os.environ.update(_OFFLINE)


def absent_devices(target: Slice, slices: int) -> list[Any]:
    from jax.experimental.topologies import get_topology_desc

    generation, cores = _TARGETS[target.accelerator.name]
    return get_topology_desc(
        platform="tpu",
        topology_name=f"{generation}:{'x'.join(map(str, target.torus))}",
        num_slices=slices,
        chips_per_host_bounds=(2, 2, 1) if target.chips > 1 else (1, 1, 1),
        chip_config_name=cores,
    ).devices
