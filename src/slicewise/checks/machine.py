"""The machine's checks: how fast its devices and networks are, and whether it can save."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slicewise.parallel.devices import Device
from slicewise.parallel.hosts import gather
from slicewise.planning.clusters import Cluster
from slicewise.report.tables import significant
from slicewise.report.terminal import plural
from slicewise.runs.folder import RunFolder
from slicewise.spec.check import Check
from slicewise.storage.probe import prove_saving
from slicewise.training.hardware_checks import MatmulProbe
from slicewise.training.program import Program
from slicewise.training.watchdog import Watchdog

# A device or a link is slow only if it is so in each of these tries. Noise comes and goes.
_TRIES = 4
_MATMUL_SECONDS = 1.5
# How much slower than its peers. Chips of one model differ by a tenth, and a CPU's cores are shared
# with other programs. Neighbours on a torus may be several hops apart, on links that others use.
_SLOWER_CHIP, _SLOWER_CPU, _SLOWER_LINK = 1.25, 1.5, 4
_LEAST_OF_PEAK = 1 / 3  # a large matmul reaches 60% to 95%
_STALLED = 0.15  # of the time, above a typical host's share
_REPEATS = 4  # of a collective, in one timing
_NAMED = 8


class Machine:
    """Each check also keeps a typical device's rate, for `--save`."""

    def __init__(self, program: Program, watchdog: Watchdog) -> None:
        self.program, self._watchdog = program, watchdog
        self._began, self._stalled_before = time.monotonic(), watchdog.stalled_seconds
        self.flops = 0.0
        self.all_reduce: dict[str, float] = {}  # bytes a second, by network

    @property
    def is_cpu(self) -> bool:
        return self.program.device.platform == "cpu"

    @property
    def cluster(self) -> Cluster | None:
        """As the catalogue has it."""
        chip, slices = self.program.accelerator, self.program.slices
        return Cluster(chip, max(self.program.chips // slices, 1), slices) if chip else None

    def check_matmul(self) -> list[Check]:
        """Over a stretch of time, since the best of a few tries would miss a process that stops."""
        devices = self.program.mesh.local_devices[: 1 if self.is_cpu else None]  # which share cores
        probes, host = [MatmulProbe(device) for device in devices], jax.process_index()
        names = [f"host {host}" + ("" if self.is_cpu else f", device {one.id}") for one in devices]
        slow: dict[str, float] | None = None
        for _ in range(_TRIES):
            gather(None)
            own = [probe.rate(_MATMUL_SECONDS / len(probes)) for probe in probes]
            rates = _merged(gather(dict(zip(names, own, strict=True))))
            self.flops = statistics.median_high(rates.values())
            least = self.flops / (_SLOWER_CPU if self.is_cpu else _SLOWER_CHIP)
            if not (slow := {one: rates[one] for one in slow or rates if rates[one] < least}):
                break
        faults = [f"{one} is slow, at {_flops(rate)}" for one, rate in (slow or {}).items()]
        faults += self._stalled_hosts()
        detail = f"{_flops(self.flops)} in {probes[0].dtype}"
        if len(rates) > 1:
            detail += f" on a typical {'host' if self.is_cpu else 'device'}"
            detail += f", from {_flops(min(rates.values()))} to {_flops(max(rates.values()))}"
        if cluster := self.cluster:
            peak = cluster.peak(probes[0].dtype)
            detail += f"; {self.flops / peak:.0%} of the catalogue's {_flops(peak)}"
            if self.flops < _LEAST_OF_PEAK * peak:
                faults.append(
                    "the devices are slow: look for another job on them, or a power limit"
                )
        return [Check("matmul", not faults, _listed(faults, detail))]

    def check_network(self, network: str) -> list[Check]:
        grid = self.program.mesh.devices.reshape(self.program.slices, -1)
        # Each row is a group that the network joins, with neighbours side by side.
        groups = np.array([sorted(row, key=lambda device: device.id) for row in grid])
        groups = groups.T if network == "dcn" else groups
        if (count := groups.shape[1]) == 1:
            return []
        size = 2**22 // len(self.program.mesh.local_devices) if self.is_cpu else 2**28
        timer = _Collectives(groups, size)
        seconds = min(max(timer.seconds(_add_up).values()) for _ in range(3))
        # In a ring, each device sends and receives this much. NCCL calls it the bus bandwidth.
        rate = self.all_reduce[network] = 2 * size * (count - 1) / count / max(gather(seconds))
        members = plural(count, "slice" if network == "dcn" else "device")
        detail = f"{_bytes(rate)} a device in an all-reduce over {members}"
        if listed := self.listed_bandwidth(network):
            detail += f"; {rate / listed:.0%} of the catalogue's {_bytes(listed)}"
        # Within a process, a CPU's devices have no link between them.
        has_links = not self.is_cpu or len({one.process_index for one in groups[0]}) > 1
        faults = _slow_links(timer, groups, size) if has_links and count > 2 else []
        return [Check(network, not faults, _listed(faults, detail))]

    def listed_bandwidth(self, network: str) -> float | None:
        """That which the planner takes for the same all-reduce."""
        if not (cluster := self.cluster):
            return None
        if network == "dcn":
            return cluster.chip.dcn_bandwidth / cluster.chip.devices_per_chip
        return cluster.chip.link_bandwidth * cluster.links({"fsdp": cluster.devices}).get("fsdp", 1)

    def _stalled_hosts(self) -> list[str]:
        """A process that stops for seconds at a time may run through a whole timing."""
        stalled = self._watchdog.stalled_seconds - self._stalled_before
        shares = gather(stalled / (time.monotonic() - self._began))
        usual = statistics.median_low(shares)
        return [
            f"host {host} is slow: it stood still for {share:.0%} of the time, against {usual:.0%}"
            for host, share in enumerate(shares)
            if share > usual + _STALLED
        ]


def check_saving(folder: RunFolder, mesh: Mesh) -> list[Check]:
    began = time.monotonic()
    prove_saving(folder, mesh, "check")
    hosts, seconds = plural(jax.process_count(), "host"), time.monotonic() - began
    detail = f"written in {folder.name} by {hosts}, read back and removed in {seconds:.2f} s"
    return [Check("checkpoint", True, detail)]


class _Collectives:
    def __init__(self, groups: np.ndarray, size: int) -> None:
        self._mesh, self._each = Mesh(groups, ("group", "member")), PartitionSpec("group", "member")
        shard, sharding = (
            np.ones((1, 1, size // 4), np.float32),
            NamedSharding(self._mesh, self._each),
        )
        self._x = jax.make_array_from_callback(
            (*groups.shape, size // 4), sharding, lambda _: shard
        )
        self._compiled: dict[Any, Any] = {}

    def seconds(self, collective: Callable[[Array], Array]) -> dict[Device, float]:
        """That one call takes, on each of this host's devices."""
        if collective not in self._compiled:

            def repeated(x: Array) -> Array:
                return jax.lax.fori_loop(0, _REPEATS, lambda _, x: collective(x), x)

            specs: Any = {"in_specs": self._each, "out_specs": self._each, "check_vma": False}
            self._compiled[collective] = jax.jit(jax.shard_map(repeated, mesh=self._mesh, **specs))
        run = self._compiled[collective]
        run(self._x).block_until_ready()  # after which the devices start together
        began = time.perf_counter()
        shards = run(self._x).addressable_shards

        def finish(shard: Any) -> tuple[Device, float]:
            shard.data.block_until_ready()
            return shard.device, (time.perf_counter() - began) / _REPEATS

        with ThreadPoolExecutor(len(shards)) as pool:
            return dict(pool.map(finish, shards))


def _add_up(x: Array) -> Array:
    return jax.lax.psum(x, "member")


def _swap(pairs: list[tuple[int, int]], x: Array) -> Array:
    return jax.lax.ppermute(x, "member", [*pairs, *((b, a) for a, b in pairs)])


def ring_rounds(count: int) -> list[list[tuple[int, int]]]:
    """Each member with the next. Pairs that share no member go at once, so any number of them
    takes two rounds, or three if it is odd."""
    rounds = [[(n, n + 1) for n in range(first, count - 1, 2)] for first in (0, 1, count)]
    rounds[1 + count % 2].append((count - 1, 0))
    return [pairs for pairs in rounds if pairs]


def _slow_links(timer: _Collectives, groups: np.ndarray, size: int) -> list[str]:
    """An all-reduce is as slow as its slowest link for all, so neighbours swap an array instead."""
    places = {device: place for place, device in np.ndenumerate(groups)}
    swaps = {partial(_swap, pairs): pairs for pairs in ring_rounds(groups.shape[1])}
    best: dict[tuple[str, ...], float] = {}
    for _ in range(_TRIES):
        own: dict[str, float] = {}
        for swap, pairs in swaps.items():
            partners = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
            for device, seconds in timer.seconds(swap).items():
                group, member = places[device]
                if member in partners and (link := _link(device, groups[group, partners[member]])):
                    own[link] = min(size / seconds, own.get(link, np.inf))
        # One end may start late, and the other then waits for it, so the faster end counts.
        for part in gather(own):
            for link, rate in part.items():
                ends = tuple(link.split(" and "))
                best[ends] = max(rate, best.get(ends, 0))
        # Among a few hosts, a slow one has half of the links or more.
        usual = float(np.quantile([*best.values()] or [0], 0.75, method="higher"))
        if not (slow := {ends: rate for ends, rate in best.items() if rate < usual / _SLOWER_LINK}):
            return []
    twice = [end for end, n in Counter(end for ends in slow for end in ends).items() if n > 1]
    return [f"the links of {end} are slow" for end in twice] + [
        f"the link between {a} and {b} has {_bytes(rate)}, against {_bytes(usual)}"
        for (a, b), rate in slow.items()
    ]


def _link(*ends: Device) -> str | None:
    """Its name; or None for two cores of one TPU, whose link is like no other."""
    a, b = sorted(ends, key=lambda device: (device.process_index, device.id))
    if a.process_index != b.process_index:
        return f"host {a.process_index} and host {b.process_index}"
    if a.platform == "tpu" and a.coords == b.coords:
        return None
    return " and ".join(f"device {one.id} of host {one.process_index}" for one in (a, b))


def _merged(parts: list[dict[str, float]]) -> dict[str, float]:
    return {name: value for part in parts for name, value in part.items()}


def _listed(faults: list[str], detail: str) -> str:
    more = [f"and {len(faults) - _NAMED:,} more"] if len(faults) > _NAMED else []
    return "; ".join([*faults[:_NAMED], *more, detail])


def _flops(rate: float) -> str:
    unit, size = ("TFLOP/s", 1e12) if rate >= 1e12 else ("GFLOP/s", 1e9)
    return f"{significant(rate / size)} {unit}"


def _bytes(rate: float) -> str:
    return f"{significant(rate / 1e9)} GB/s"
