"""Checkpoints, through Orbax: weights, optimizer and data position as separate items."""

import asyncio
import itertools
import json
import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from slicewise.files.clients import StorageError
from slicewise.files.places import AT_ONCE, Place, files_in, remove_folder, write_whole, writing
from slicewise.parallel.hosts import gather
from slicewise.runs.folder import RunFolder
from slicewise.runs.retention import Marks, best_step, kept_steps
from slicewise.runs.saved import Saved, checksums
from slicewise.spec.config import CheckpointConfig
from slicewise.spec.errors import InputError, RunError
from slicewise.storage.orbax_buckets import teach_orbax

VERSION = 1
_ARRAYS = ("weights", "optimizer")
_SLOWEST_HOST_MS = 3_600_000  # a dead host ends the wait at once, and a hang is the watchdog's
_barriers = itertools.count()


class Checkpoints:
    """Every host makes every call. Each writes its own shards and reads them back for their
    checksums. Then host 0 seals the step, and only after that removes an old one."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig) -> None:
        """Finds the newest sound step, and sets aside the damaged ones after it."""
        self._folder, self._saved, self._config = folder, folder.saved, config
        self._writing: Future[None] | None = None
        self.damaged: dict[int, str] = {}
        steps = self._saved.steps()
        while step := gather(next(steps, 0) if folder.leads else 0)[0]:
            if not (damage := find_damage(self._saved, step)):
                break
            self.damaged[step] = damage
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

    def marks(self) -> Marks:
        """Those of the newest step."""
        step = self.latest
        own = self._saved.marks()[step] if step and self._folder.leads else Marks(good=0)
        return Marks(*gather(own)[0])

    def best(self) -> tuple[int, float] | None:
        """The step with the lowest evaluation loss, and that loss."""
        marks = self._saved.marks() if self._folder.leads else {}
        step, loss = gather(((step := best_step(marks)), step and marks[step].eval_loss))[0]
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
        marks: Marks | None = None,
    ) -> None:
        """Returns once the arrays are copied to the host. They are written in the background."""
        self.wait()
        if step == self.latest:
            return
        draft, before, every = self._saved.draft(step), self.latest, self._config.keep_every
        sealed = (marks or Marks(good=step))._replace(milestone=bool(every) and step % every == 0)
        self.good = sealed.good
        handler, data = _handler(draft), {"version": VERSION, **data}
        _report_failures_once()

        async def start(*trees: Any) -> list[Any]:
            writes = []
            for name, tree in zip(_ARRAYS, trees, strict=True):
                (draft / name).mkdir(parents=True, exist_ok=True)
                writes += await handler.async_save(draft / name, args=ocp.args.PyTreeSave(tree))
            return writes

        def finish() -> None:
            with self._saving(step, before):
                for write in writes:
                    write.result()
                _list_own_files(draft)
                _wait_for_hosts()
                if self._folder.leads:
                    for name in _ARRAYS:
                        handler.finalize(draft / name)
                    self._seal(step, data, sealed)
            if self._folder.leads:
                with writing(self._folder.checkpoints):
                    self._saved.prune(kept_steps(self._saved.marks(), self._config, self.good))
            _wait_for_hosts()

        with self._saving(step, before):  # on a thread, since a notebook's has an event loop
            writes = _in_background(lambda: asyncio.run(start(weights, optimizer))).result()
        self.latest = step
        self._writing = _in_background(finish)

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

    def _seal(self, step: int, data: dict[str, int], marks: Marks) -> None:
        draft = self._saved.draft(step)
        write_whole(draft / "data" / "metadata", json.dumps(data).encode())
        lists = [draft / "hosts" / str(host) for host in range(jax.process_count())]
        with ThreadPoolExecutor(AT_ONCE) as pool:
            texts = pool.map(lambda one: one.read_bytes(), lists)
            found = {name: one for text in texts for name, one in json.loads(text).items()}
        remove_folder(draft / "hosts")
        found |= checksums({n: file for n, file in files_in(draft).items() if n not in found})
        self._folder.flush()  # so that no checkpoint exists whose steps are missing from the log
        self._saved.seal(step, found, marks)

    @contextmanager
    def _saving(self, step: int, before: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, and plain Exception
            self.latest, draft = before, self._saved.draft(step)
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise  # another host's failure, or a device's
            if self._folder.leads and isinstance(draft, Path):
                remove_folder(draft)  # which on a full disk leaves room to log this
            intact = f"The checkpoint of step {before} is intact" if before else "None was saved"
            raise StorageError(
                f"the checkpoint {self._saved[step]} was not written: {_cause(error)}. "
                f"{intact}; once that is put right, the same command goes on"
            ) from error


def find_damage(saved: Saved, step: int, without: str = "") -> str | None:
    """The hosts share the reading, and all get the same answer."""
    try:
        own = saved.damage(step, jax.process_index(), jax.process_count(), without)
    except OSError as error:
        raise StorageError(f"the checkpoint {saved[step]} can't be read: {error}") from error
    return next(filter(None, gather(own)), None)


def restore(folder: Place, **like: Any) -> dict[str, Any]:
    """A step's `data`, and of each named item what its `like` has, with its shardings."""
    try:
        items = {"data": json.loads((folder / "data" / "metadata").read_bytes())}
        for name, tree in like.items():
            wanted = ocp.checkpoint_utils.construct_restore_args(tree)
            args = ocp.args.PyTreeRestore(tree, wanted, partial_restore=name == "weights")
            items[name] = _handler(folder).restore(folder / name, args=args)
        return items
    except (jax.errors.JaxRuntimeError, RunError):
        raise
    except Exception as error:
        raise RunError(f"the checkpoint {folder} can't be read: {_cause(error)}") from error


def _handler(folder: Place) -> Any:
    if not isinstance(folder, Path):
        teach_orbax()
    # Orbax's usual handler also writes a small file for each host, which no restore here reads.
    arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    return ocp.PyTreeCheckpointHandler(
        use_compression=False,  # it takes a core for seconds, to save a few percent of float32
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
    )


@cache
def _report_failures_once() -> None:
    """Besides raising a failed write, Orbax logs its stack, and abandons the other writes and
    their event loop. Each of those then prints a stack of its own."""
    logging.getLogger("absl").addFilter(lambda record: "raised an exception" not in str(record.msg))
    logging.getLogger("asyncio").addFilter(lambda record: "OCDBT" not in str(record.exc_info))
    warnings.filterwarnings("ignore", "coroutine '.*write_fragment' was never awaited")
    usual = sys.unraisablehook
    sys.unraisablehook = lambda it: str(it.exc_value) == "Event loop is closed" or usual(it)


def _list_own_files(draft: Place) -> None:
    host = jax.process_index()
    folders = [f"{item}/ocdbt.process_{host}" for item in _ARRAYS]
    own = {f"{f}/{name}": file for f in folders for name, file in files_in(draft / f).items()}
    write_whole(draft / "hosts" / str(host), json.dumps(checksums(own)).encode())


def _wait_for_hosts() -> None:
    """Through the coordinator, since the devices' collectives belong to the main thread."""
    wait = ocp.multihost.get_barrier_sync_fn()
    wait(key=f"slicewise-save-{next(_barriers)}", timeout_ms=_SLOWEST_HOST_MS)


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """An executor's thread would keep a failed process from ending."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _cause(error: Exception) -> str:
    """TensorStore's messages go on for a page, with its whole spec and its own source lines."""
    if full := re.search("No space left on device|Disk quota exceeded|File too large", str(error)):
        return f"the disk is full ({full[0]})"
    return re.split(r" \[\w[\w ]*='", " ".join(str(error).split()))[0][:400]
