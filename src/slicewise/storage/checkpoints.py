"""Saving and restoring a run's arrays: weights, optimizer and data position as separate items."""

import itertools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax._src.distributed import global_state

from slicewise.files.clients import Outage, StorageError
from slicewise.files.orbax_format import Damaged, spans, store_folder
from slicewise.files.paths import remove_folder, writing
from slicewise.parallel.hosts import gather
from slicewise.runs.checkpoints import CheckpointInfo, best_step, kept_steps
from slicewise.runs.folder import RunFolder
from slicewise.spec.config import CheckpointConfig
from slicewise.spec.errors import HostLost, InputError
from slicewise.storage.draft import (
    copy_to_host,
    finish_draft,
    in_background,
    merge_group,
    uncache_own_files,
    write_own_files,
)
from slicewise.storage.errors import brief_cause
from slicewise.storage.restore import check_chunks, check_files, restore

VERSION = 1
_ITEMS = ("weights", "optimizer")
_SLOWEST_HOST_MS = 3_600_000  # a dead host ends the wait at once, and a hang is the watchdog's
_barriers = itertools.count()


class Checkpoints:
    """Every host makes every call. Each writes its own shards. Then host 0 commits the step, and
    only after that is an old one removed."""

    def __init__(
        self, folder: RunFolder, config: CheckpointConfig, like: Mapping[str, Any] | None = None
    ) -> None:
        """Finds the newest sound step, and sets aside the damaged ones after it. The reading that
        shows a step to be sound also restores the items of `like`, for `take_restored`."""
        self._folder, self._saved, self._config = folder, folder.saved, config
        self._writing: Future[None] | None = None
        self._restored: dict[str, Any] | None = None
        self._buffers: dict[str, dict[Any, Any]] = {name: {} for name in _ITEMS}
        self.damaged: dict[int, str] = {}
        steps = self._saved.steps()
        while step := gather(next(steps, 0) if folder.leads else 0)[0]:
            try:
                check_files(self._saved, step)
                for name in _ITEMS:
                    if name not in (like or {}):
                        check_chunks(self._saved[step] / name)
                self._restored = self.restore(step, **like) if like else None
                break
            except Damaged as error:
                self.damaged[step] = error.damage
        self.latest: int = step  # whole once `wait` has returned
        if self.damaged and not step:
            step, damage = next(iter(self.damaged.items()))
            raise InputError(
                f"the checkpoint {self._saved[step]} is damaged ({damage}), and there is no sound "
                f"one before it; restore it from a copy, or delete {folder.checkpoints} to "
                "start over"
            )
        if folder.leads:
            with writing(folder.checkpoints):
                for step, damage in self.damaged.items():
                    self._saved.set_aside(step, "damaged")
                    folder.record("damage", step=step, error=damage)
                self._saved.remove_drafts(self.latest)
        self.good = 0  # the newest step whose weights led to an ordinary loss, as the run tells it
        gather(None)

    def take_restored(self) -> dict[str, Any] | None:
        """Only once, since a step overwrites the arrays."""
        items, self._restored = self._restored, None
        return items

    def info(self) -> CheckpointInfo:
        """That of the newest step."""
        step = self.latest
        own = self._saved.infos()[step] if step and self._folder.leads else CheckpointInfo(good=0)
        return CheckpointInfo(*gather(own)[0])

    def best(self) -> tuple[int, float] | None:
        """The step with the lowest evaluation loss, and that loss."""
        infos = self._saved.infos() if self._folder.leads else {}
        step = best_step(infos)
        loss = infos[step].eval_loss if step else None
        step, loss = gather((step, loss))[0]
        return (step, loss) if step else None

    def set_aside_after(self, good: int) -> list[int]:
        """The steps that a run must not go on from, since it diverged. None is deleted."""
        steps = [*self._saved.steps()] if self._folder.leads else []
        bad = [step for step in steps if step > good]
        with writing(self._folder.checkpoints):
            for step in bad:
                self._saved.set_aside(step, "diverged")
        self.latest, bad = gather((next((step for step in steps if step <= good), 0), bad))[0]
        return bad

    def save(
        self,
        step: int,
        weights: Any,
        optimizer: Any,
        data: dict[str, Any],
        info: CheckpointInfo | None = None,
        last: bool = False,
    ) -> None:
        """Returns once the arrays are copied to the host. They are written in the background.
        `data` is the position in the data, as anything that JSON can hold. No step follows the
        `last` save."""
        self.wait()
        if step == self.latest:
            return
        draft, before, every = self._saved.draft(step), self.latest, self._config.keep_every
        milestone = bool(every) and step % every == 0
        stored = (info or CheckpointInfo(good=step))._replace(milestone=milestone)
        self.good = stored.good
        position = json.dumps({"version": VERSION, **data}).encode()  # before the caller changes it
        with self._saving(step, before):
            items = {
                name: copy_to_host(tree, None if last else self._buffers[name])
                for name, tree in zip(_ITEMS, (weights, optimizer), strict=True)
            }

        def write() -> None:
            with self._saving(step, before):
                uncache_own_files(self._saved[before], items)
                write_own_files(draft, items)
                for span in spans(jax.process_count()):
                    _wait_for_hosts()
                    merge_group(draft, items, span)
                if self._folder.leads:
                    files = finish_draft(draft, items, position)
                    self._folder.flush()  # so that no checkpoint has steps that the log lacks
                    self._saved.commit(step, files, stored)
            with writing(self._folder.checkpoints):
                self._prune()

        self.latest = step
        self._writing = in_background(write)

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        self.wait()
        return restore(self._saved[step], **like)

    def check(self) -> None:
        """Raise what has failed in the background. It costs nothing, so every step can ask."""
        self._folder.check()
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Until the last save is whole."""
        pending, self._writing = self._writing, None
        if pending:
            pending.result()

    def _prune(self) -> None:
        """Host 0 makes the old steps drafts again. Each host removes its own files from them, and
        host 0 what is left."""
        saved, host, hosts = self._saved, jax.process_index(), jax.process_count()
        old = []
        if self._folder.leads:
            old = saved.retire(kept_steps(saved.infos(), self._config, self.good))
        drafts = [*map(saved.draft, _wait_for_hosts(old))]
        for draft, name in itertools.product(drafts, _ITEMS):
            remove_folder(store_folder(draft / name, host, hosts))
        _wait_for_hosts()
        for draft in drafts if self._folder.leads else ():
            remove_folder(draft)

    @contextmanager
    def _saving(self, step: int, before: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore raises several kinds
            self.latest, draft = before, self._saved.draft(step)
            if isinstance(error, HostLost | jax.errors.JaxRuntimeError):
                raise  # another host's failure, or a device's
            if self._folder.leads and isinstance(draft, Path):
                remove_folder(draft)  # which on a full disk leaves room to log this
            intact = f"The checkpoint of step {before} is intact" if before else "None was saved"
            # A bucket has taken this run's trial checkpoint, and doesn't fill up. TensorStore's
            # error need not say that it is down, and the next start finds a lasting refusal.
            raise (StorageError if isinstance(draft, Path) else Outage)(
                f"the checkpoint {self._saved[step]} was not written: {brief_cause(error)}. "
                f"{intact}; once that is put right, the same command goes on"
            ) from error


def _wait_for_hosts(told: Any = None) -> Any:
    """Returns what host 0 has `told`, if all give something. It goes through the coordinator, since
    the devices' collectives belong to the main thread. JAX has no public way to that."""
    if jax.process_count() == 1:
        return told
    key, client = f"slicewise-save-{next(_barriers)}", global_state.client
    assert client, "several hosts have a coordinator"
    try:
        if told is not None and not jax.process_index():
            client.key_value_set(key, json.dumps(told))
        client.wait_at_barrier(key, _SLOWEST_HOST_MS)
        if told is None:
            return None
        return json.loads(client.blocking_key_value_get(key, _SLOWEST_HOST_MS))
    except jax.errors.JaxRuntimeError as error:
        raise HostLost(f"a host was lost during a save: {brief_cause(error)}") from error
