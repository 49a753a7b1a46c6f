"""Which host the others wait for. Step times can't tell, since all hosts share them."""

import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from slicewise.health.timeline import Timeline
from slicewise.parallel.devices import Device
from slicewise.parallel.hosts import gather
from slicewise.report.terminal import Terminal

_STREAK = 3
_SLOWER = 1.5
_SHARE = 0.05  # of the time
_square = jax.jit(lambda x: x @ x)


class Stragglers:
    def __init__(self, devices: Sequence[Device], timeline: Timeline, terminal: Terminal) -> None:
        self._devices, self._timeline, self._terminal = devices, timeline, terminal
        self._before = self._clocks()
        self._streaks: dict[tuple[int, str], int] = {}

    def roll_call(self) -> None:
        """Name a host that has stood out in the same way a few times running."""
        before, self._before = self._before, self._clocks()
        wall, *lost = (new - old for new, old in zip(self._before, before, strict=True))
        with self._timeline.timed("verify"):
            slowest = max(map(_matmul_seconds, self._devices))
            found = outliers(gather([*(seconds / wall for seconds in lost), slowest]))
        self._streaks = {key: self._streaks.get(key, 0) + 1 for key in found}
        for host, cause in (key for key in found if self._streaks[key] % _STREAK == 0):
            self._timeline.record("straggler", host, cause=cause, finding=found[host, cause])
            self._terminal.say(f"Straggler: {found[host, cause]}")

    def _clocks(self) -> tuple[float, ...]:
        timeline = self._timeline
        return time.monotonic(), timeline.data_seconds, timeline.watchdog.stalled_seconds


def outliers(hosts: list[list[float]]) -> dict[tuple[int, str], str]:
    """The worst host by each measure, where it stands out from the median."""
    found = {}
    for cause, values in zip(("data", "stalls", "chips"), zip(*hosts, strict=True), strict=True):
        worst, usual = max(values), statistics.median_low(values)
        if worst > usual * _SLOWER + _SHARE * (cause != "chips"):
            finding = {
                "data": f"waits for data {worst:.0%} of the time, against {usual:.0%}",
                "stalls": f"is stalled {worst:.0%} of the time, against {usual:.0%}",
                "chips": f"takes {worst * 1e3:.3g} ms for a matmul, against {usual * 1e3:.3g}",
            }[cause]
            host = values.index(worst)
            found[host, cause] = f"host {host} {finding} on a typical host"
    return found


def _matmul_seconds(device: Device) -> float:
    """The best of a few, on this device alone."""
    size, dtype = (512, jnp.float32) if device.platform == "cpu" else (4096, jnp.bfloat16)
    times = []
    with jax.set_mesh(None):
        x = jnp.ones((size, size), dtype, device=device)
        for _ in range(6):
            started = time.perf_counter()
            _square(x).block_until_ready()
            times.append(time.perf_counter() - started)
    return min(times)
