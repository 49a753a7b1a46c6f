"""A sweep's folder: the list of its trials, and how each of them ended."""

import json
import os
import re
from typing import Any, NamedTuple

from slicewise.runs.folder import RunFolder
from slicewise.spec.config import Config
from slicewise.spec.config_file import flatten, load_config
from slicewise.spec.errors import InputError

VERSION = 1
FINISHED = ("finished", "reached_target")


class Outcome(NamedTuple):
    status: str = "waiting"  # or one of FINISHED, diverged, crashed or stopped
    reason: str | None = None


class Trial(NamedTuple):
    folder: RunFolder
    values: dict[str, str]  # its place on each axis, as the user wrote it
    overrides: list[str]
    config: Config
    tokenizer: str  # its fingerprint
    code: str | None = None  # the digest of its plugins, as the sweep found them

    @property
    def label(self) -> str:
        return " ".join(self.overrides)

    def outcome(self) -> Outcome:
        try:
            return Outcome(**json.loads((self.folder.path / "outcome.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return Outcome()

    def end(self, outcome: Outcome) -> None:
        self.folder.path.mkdir(exist_ok=True)
        self.folder.replace("outcome.json", json.dumps(outcome._asdict()).encode())


def write_trials(sweep: RunFolder, trials: list[Trial]) -> None:
    rows = [
        {
            "name": trial.folder.path.name,
            "values": trial.values,
            "overrides": trial.overrides,
            "tokenizer": trial.tokenizer,
            "code": trial.code,
            "config": trial.config.replace("compute", executable=None).model_dump(mode="json"),
        }
        for trial in trials
    ]
    sweep.replace("sweep.json", json.dumps({"version": VERSION, "trials": rows}).encode())


def check_sweep(sweep: RunFolder) -> None:
    """Other tools write a sweep.json too, and theirs is never replaced."""
    if os.path.lexists(str(sweep.path / "sweep.json")):
        _read_rows(sweep)


def read_trials(sweep: RunFolder) -> list[Trial]:
    return [_trial(sweep, row) for row in _read_rows(sweep)]


def _read_rows(sweep: RunFolder) -> list[dict[str, Any]]:
    try:
        stored = json.loads((sweep.path / "sweep.json").read_bytes())
        version, rows = stored["version"], stored["trials"]
        if not (rows and all(map(_is_row, rows))):
            raise ValueError(rows)
        if version <= VERSION:
            return list(rows)
    except OSError:
        raise InputError(f"{sweep.name} has no sweep.json; give a sweep's run.dir") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{sweep.name}/sweep.json is another tool's, or is damaged; move it away and give the "
            "sweep again, or choose another run.dir"
        ) from None
    raise InputError(f"{sweep.name} has format {version}; upgrade Slicewise to open it")


def _is_row(row: dict[str, Any]) -> bool:
    kinds = {"name": str, "values": dict, "overrides": list, "config": dict}
    typed = all(isinstance(row[key], kind) for key, kind in kinds.items())
    return typed and bool(re.fullmatch(r"[^/]*_[0-9a-f]{8}", row["name"]))


def _trial(sweep: RunFolder, row: dict[str, Any]) -> Trial:
    """It lies in this folder, wherever the sweep was made, and never names a pickle to load."""
    folder = RunFolder(sweep.path / row["name"])
    own = {"run.dir": str(folder.path), "compute.executable": None}
    config = load_config({"data.version": 1} | flatten(row["config"]), own)
    tokenizer = row.get("tokenizer", config.data.tokenizer)
    return Trial(folder, row["values"], row["overrides"], config, tokenizer, row.get("code"))
