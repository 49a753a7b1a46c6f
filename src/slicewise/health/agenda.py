"""What is due after a step, by its number or by any host's signal or clock, on all hosts alike."""

import time
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slicewise.health.timeline import Timeline
from slicewise.processes import StopRequest
from slicewise.spec.config import Config

_CHECKSUM_EVERY = 1000
_VOTE_SECONDS = 0.5
_most = jax.jit(lambda ballots: ballots.max(0))


def every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


class Due(NamedTuple):
    evaluation: bool
    checksum: bool
    roll_call: bool
    save: bool  # which stays due until it is done
    stop: bool  # once it is saved


class Agenda:
    def __init__(self, config: Config, mesh: Mesh, stop: StopRequest, timeline: Timeline) -> None:
        asked = config.faults.checksum_every
        usual = _CHECKSUM_EVERY if jax.process_count() > 1 else 0
        self.checksum_every = usual if asked is None else asked
        self._config, self._votes = config, _Votes(mesh, stop, config.checkpoint.seconds, timeline)
        self._wishes, self._saving, self._stopping = _Wishes(), False, False

    def after(self, step: int) -> Due:
        """Every host must call this after every step."""
        config, self._wishes = self._config, self._votes.decide(step)
        numbered = (config.checkpoint.every, config.checkpoint.keep_every)
        self._stopping |= bool(self._wishes.stop)
        self._saving |= self._stopping or bool(self._wishes.save)
        self._saving |= any(every(interval, step) for interval in numbered)
        return Due(
            evaluation=step == config.steps or every(config.eval.every, step),
            checksum=every(self.checksum_every, step),
            roll_call=bool(self._wishes.roll_call),
            save=self._saving,
            stop=self._stopping,
        )

    def saved(self) -> None:
        self._saving = False
        if not self._wishes.save:
            self._votes.restart_clock()


class _Wishes(NamedTuple):
    """The largest value on any host wins."""

    stop: float = 0
    signal: float = 0
    save: float = 0
    roll_call: float = 0
    overdue: float = 0  # the vote itself
    data_seconds: float = 0  # since the vote before


class _Votes:
    """A vote is queued behind one step and read after the next, so the devices never wait for it.

    JAX's own sync point for SIGTERM serves once only, and swallows a second signal.
    """

    def __init__(self, mesh: Mesh, stop: StopRequest, save_seconds: float, timeline: Timeline):
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._stop, self._save_seconds, self._timeline = stop, save_seconds, timeline
        self._began = self._saved = self._called = self._voted = time.monotonic()
        self._gap = self._countdown = 1  # in steps
        self._open: tuple[_Wishes, jax.Array] | None = None
        self._data_seconds = timeline.data_seconds

    def decide(self, step: int) -> _Wishes:
        stop = self._stop.due(step)
        if jax.process_count() == 1:
            return self._wishes(stop)._replace(roll_call=0)
        decided = _Wishes()
        if self._open:
            (own, tally), self._open = self._open, None
            decided = _Wishes(*np.asarray(tally).tolist())
            if decided.signal:
                self._stop.ask(int(decided.signal))
            self._timeline.add_wait(max(decided.data_seconds - own.data_seconds, 0))
            self._gap = max(self._gap // 2, 1) if decided.overdue else min(self._gap * 2, 16)
        self._countdown -= 1
        if not self._countdown:
            own, self._countdown = self._wishes(stop), self._gap
            shape, ballot = (self._sharding.mesh.size, len(own)), np.array([own], np.float32)
            ballots = jax.make_array_from_callback(shape, self._sharding, lambda _: ballot)
            self._open = own, _most(ballots)
        return decided

    def restart_clock(self) -> None:
        """After a save that the clock did not call for."""
        self._saved = time.monotonic()

    def _wishes(self, stop: bool) -> _Wishes:
        now, leads = time.monotonic(), jax.process_index() == 0
        if save := leads and 0 < self._save_seconds <= now - self._saved:
            # From when it was due, so that long steps don't stretch the interval.
            self._saved = max(self._saved + self._save_seconds, now - self._save_seconds / 2)
        if roll_call := leads and now - self._called > min(max((now - self._began) / 10, 5), 300):
            self._called = now
        overdue, self._voted = now - self._voted > _VOTE_SECONDS, now
        before, self._data_seconds = self._data_seconds, self._timeline.data_seconds
        waited = self._data_seconds - before
        return _Wishes(stop, self._stop.signal or 0, save, roll_call, overdue, waited)
