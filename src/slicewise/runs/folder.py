"""A run folder: its files, its lock, and what describes the run."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from slicewise.spec.config import Config
from slicewise.spec.config_file import dump_config, load_config
from slicewise.spec.errors import InputError

VERSION = 1
_WRITTEN = (
    *("config.yaml", "metrics.jsonl", "events.jsonl", "report.html", "mllog.txt"),
    *("checkpoints", "tokenizer"),
)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], leads: bool = True) -> None:
        self.leads = leads  # of a job's hosts, one writes all but the checkpoints
        self.name = os.fspath(path)  # as the user wrote it
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.tensorboard = self.path / "tensorboard"

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / "run.json")

    @property
    def has_steps(self) -> bool:
        """Whether there is anything to lose."""
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return self.exists and (logged or any(self.checkpoints.glob("*")))

    def info(self) -> dict[str, Any]:
        try:
            info: dict[str, Any] = json.loads((self.path / "run.json").read_bytes())
            version = info["version"]
        except OSError:
            raise InputError(
                f"{self.name} is not a run folder (it has no run.json); give a run's run.dir"
            ) from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.name}/run.json is damaged; restore it from a copy") from None
        if version > VERSION:
            raise InputError(f"{self.name} has format {version}; upgrade Slicewise to open it")
        return info

    def config(self) -> Config:
        self.info()
        return load_config(self.path / "config.yaml")

    @property
    def latest_step(self) -> int:
        """Of the newest whole checkpoint, or 0. One that is being written has a longer name."""
        steps = [int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal()]
        return max(steps, default=0)

    def check_usable(self) -> None:
        """Refuse a folder that can't be made, or whose files a run would overwrite."""
        if "://" in self.name:
            raise InputError(f"run.dir={self.name} is not a local folder; give a path on a disk")
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"run.dir={self.name}: {nearest} is not a folder that can be written")
        if not self.exists and (taken := [n for n in _WRITTEN if (self.path / n).exists()]):
            raise InputError(
                f"run.dir={self.name} is not a run, and a run would overwrite its {taken[0]}; "
                "choose another run.dir"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops this lock when its process ends, so a kill leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"another process is training in {self.name}; stop it, or choose another run.dir"
            ) from None
        except OSError as error:
            raise InputError(f"run.dir={self.name} can't be written: {error.strerror}") from None
        with held:
            yield

    def describe(
        self, config: Config, info: dict[str, Any], tokenizer: Mapping[str, bytes]
    ) -> None:
        # run.json goes first: it marks the folder as one that a later start may write to.
        self.replace("run.json", json.dumps({"version": VERSION, **info}, indent=2).encode())
        self.replace("config.yaml", dump_config(config).encode())
        for stale in self.path.glob("tokenizer/*"):
            if stale.name not in tokenizer:
                stale.unlink()
        for name, content in tokenizer.items():
            self.replace(f"tokenizer/{name}", content)

    def record(self, event: str, host: int = 0, **details: Any) -> None:
        row = {"event": event, "time": time.time(), "host": host, **details}
        if self.leads or event == "failure":
            with self.events.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")

    def replace(self, name: str, content: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_bytes(content)
        draft.replace(path)
