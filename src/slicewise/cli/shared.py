"""What all commands do alike: arguments, output and exit codes."""

import json
import math
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slicewise.parallel.pulse import pulse
from slicewise.report.terminal import Terminal, printable
from slicewise.spec.errors import Corrupted, Diverged, InputError, Interrupted, RunError

if TYPE_CHECKING:
    from slicewise.spec.config import Config


def _complete(incomplete: str) -> list[str]:
    """With no match, the shell offers files."""
    from slicewise.spec.config_file import KEYS, RECIPES

    return [
        word for word in (*RECIPES, *(f"{key}=" for key in KEYS)) if word.startswith(incomplete)
    ]


Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="An optional YAML file or recipe, then any section.key=value to override it.",
        show_default=False,
        autocompletion=_complete,
    ),
]
ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a hub id.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Devices = Annotated[int | None, typer.Option(help="Simulate this many devices on the CPU.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, or auto for the faster.")]


def split_settings(settings: list[str] | None) -> tuple[str | None, list[str]]:
    """The config's file or recipe, if one is given, and the overrides."""
    first, *rest = settings or [""]
    if first and ("=" not in first or os.path.isfile(first)):
        return first, rest
    return None, settings or []


def read_config(settings: list[str] | None) -> "Config":
    from slicewise.families.resolve import resolve_config

    return resolve_config(*split_settings(settings))


class Output(Terminal):
    """With --json, what is meant for people goes to standard error."""

    def __init__(self, as_json: bool) -> None:
        super().__init__(stderr=as_json)
        self.as_json = as_json

    def result(self, values: Mapping[str, Any]) -> None:
        pulse.tell(result=dict(values))
        if self.as_json and not self.muted:
            unknown = [
                k for k, v in values.items() if isinstance(v, float) and not math.isfinite(v)
            ]
            with suppress(BrokenPipeError):
                print(json.dumps({**values, **dict.fromkeys(unknown)}), flush=True)


@contextmanager
def command(as_json: bool) -> Iterator[Output]:
    """Exit with an error's own code, or 128 + the signal. A supervisor speaks for its hosts."""
    output = Output(as_json)
    try:
        yield output
    except (InputError, RunError) as error:
        everywhere = isinstance(error, InputError | Diverged | Corrupted)  # all hosts raise these
        pulse.tell(cause=error.cause, error=str(error), blamed=getattr(error, "host", None))
        if not (pulse.supervised or (everywhere and output.muted)):
            print(f"Error: {printable(str(error))}", file=sys.stderr)
        if not everywhere:
            _leave_job(error.code)
        raise typer.Exit(error.code) from None
    except Interrupted as stop:
        if not pulse.supervised:
            output.say(str(stop))
        if stop.result:
            output.result(stop.result)
        raise typer.Exit(128 + stop.signal) from None
    except KeyboardInterrupt:
        _leave_job(130)
        raise typer.Exit(130) from None
    except typer.Exit:
        raise
    except Exception:
        if pulse.supervised:
            pulse.tell(cause=RunError.cause, error=traceback.format_exc().strip())
            os._exit(1)
        if _in_job():
            traceback.print_exc()
            _leave_job(1)
        raise


def _in_job() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _leave_job(code: int) -> None:
    """An ordinary exit waits minutes for the other hosts, which may be waiting for this one."""
    if _in_job():
        sys.stdout.flush()
        os._exit(code)
