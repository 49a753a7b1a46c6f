"""A sweep's folder: the list of its trials, and how each of them ended."""

import json
from typing import NamedTuple

from slicewise.runs.folder import RunFolder
from slicewise.spec.config import Config
from slicewise.spec.config_file import load_config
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
            "config": trial.config.model_dump(mode="json"),
        }
        for trial in trials
    ]
    sweep.replace("sweep.json", json.dumps({"version": VERSION, "trials": rows}).encode())


def read_trials(sweep: RunFolder) -> list[Trial]:
    try:
        stored = json.loads((sweep.path / "sweep.json").read_bytes())
        if stored["version"] <= VERSION:
            return [
                Trial(
                    RunFolder(sweep.path / row["name"]),
                    row["values"],
                    row["overrides"],
                    load_config(row["config"]),
                )
                for row in stored["trials"]
            ]
    except OSError:
        raise InputError(f"{sweep.name} has no sweep.json; give a sweep's run.dir") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{sweep.name}/sweep.json is damaged; give the sweep again") from None
    raise InputError(f"{sweep.name} has format {stored['version']}; upgrade Slicewise to open it")
