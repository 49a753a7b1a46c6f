"""What all commands do alike: arguments, output and exit codes."""

import json
import math
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from glob import glob
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from slicewise.processes import Parent
from slicewise.report.terminal import Terminal, printable
from slicewise.spec.errors import Corrupted, Diverged, InputError, Interrupted, RunError

if TYPE_CHECKING:
    from slicewise.intake.request import Request
    from slicewise.spec.config import Config


def _complete(incomplete: str) -> list[str]:
    """Keys, recipes and YAML files. With no match, as for a key's value, the shell offers files."""
    from slicewise.spec.config_file import KEYS
    from slicewise.spec.yaml_file import RECIPES

    at = int(os.getenv("COMP_CWORD", 1))  # bash makes a word of the `=`
    if "=" in os.getenv("COMP_WORDS", "").split()[at - 1 : at + 1]:
        return []
    words = [*RECIPES, *(f"{key}=" for key in KEYS), *glob(f"{incomplete}*.y*ml")]
    found = [word for word in words if word.startswith(incomplete)]
    # A shell puts a space after a lone match, where the value must go.
    return [*found, f"{found[0]}VALUE"] if len(found) == 1 and found[0].endswith("=") else found


Repeated = list[str] | None
Settings = Annotated[
    Repeated,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="An optional YAML file or recipe, then any section.key=value to override it.",
        autocompletion=_complete,
    ),
]
ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a hub id.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Devices = Annotated[int | None, typer.Option(metavar="N", help="Simulate N devices on the CPU.")]
Dtype = Annotated[
    str,
    typer.Option(help="float32, bfloat16, int16, auto for the fastest, or int8 for 8-bit weights."),
]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Write a page with charts.")]
Prices = Annotated[
    Repeated, typer.Option(metavar="CHIP=USD", help="A chip-hour's price, not the list price.")
]
MaxText = Annotated[bool, typer.Option("--maxtext", help="Take a MaxText command line.")]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Host 0's address, in a job of many.")
]
Hosts = Annotated[int | None, typer.Option(help="The number of hosts in the job.")]
HostId = Annotated[int | None, typer.Option(help="This host's number, from 0.")]
SaveRates = Annotated[
    str | None, typer.Option(metavar="FILE", help="Write the measured rates, for plan --hardware.")
]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]  # see slicewise.processes


def by_name(options: Repeated) -> dict[str, str]:
    """`a=1,b=2` is two settings. The comma of `a=2,70` is left for the error to show."""
    settings = [
        setting
        for option in options or ()
        for setting in (option.split(",") if option.count("=") > 1 else [option])
    ]
    parts = (setting.rpartition("=") for setting in settings)
    return {name.strip(): value.strip() for name, _, value in parts}


def split_settings(settings: list[str] | None) -> tuple[str | None, list[str]]:
    """The config's file or recipe, if one is given, and the overrides."""
    first, *rest = settings or [""]
    if first and ("=" not in first or os.path.isfile(first)):
        return first, rest
    return None, settings or []


def read_request(settings: list[str] | None) -> "Request":
    """With what `run.dir` remembers."""
    from slicewise.intake.request import resolve_run

    return resolve_run(*split_settings(settings))


def read_config(settings: list[str] | None) -> "Config":
    return read_progress(settings)[0]


def read_progress(settings: list[str] | None) -> "tuple[Config, int]":
    """With the steps done. It is for a command that does not train, and has no default folder."""
    from slicewise.intake.resolve import read_settings, resolve_config

    typed = read_settings(*split_settings(settings))
    if not (typed.get("run.dir") or typed.get("run.fork")):
        return resolve_config(typed), 0
    return (request := read_request(settings)).config, request.done


def _code_options(has_tasks: bool) -> Any:
    """Typer makes options only from a function's signature."""
    holder, meaning = typer.Typer(add_completion=False), "Run this first. May be repeated."

    @holder.command()
    def _(
        plugin: Annotated[Repeated, typer.Option(metavar="FILE.py", help=meaning)] = None,
        include_path: Annotated[
            Repeated,
            typer.Option(metavar="DIR", help="Your own lm-eval tasks.", hidden=not has_tasks),
        ] = None,
    ) -> None:
        pass

    return typer.main.get_command(holder).params


class Command(TyperCommand):
    """Each takes the options that name code. A wrong option is one line, as all bad input is."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += _code_options(self.name in ("train", "launch", "eval", "sweep", "scale"))

    def invoke(self, ctx: Any) -> Any:
        files, folders = (ctx.params.pop(name) or () for name in ("plugin", "include_path"))
        if files or folders:
            from slicewise.spec.plugins import include_tasks, load_plugin

            # Standard output may be for JSON alone.
            with command(as_json=False), redirect_stdout(sys.stderr):
                for file in files:
                    load_plugin(file)
                for folder in folders:
                    include_tasks(folder)
        return super().invoke(ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            from slicewise.spec.config_file import KEYS

            message = f"{error.format_message().rstrip('.')}; see {ctx.command_path} --help"
            option = getattr(error, "option_name", "")
            name = option.strip("-").replace("-", "_")
            keys = [key for key in KEYS if f".{key}".endswith(f".{name}")]
            if keys and any(param.name == "settings" for param in self.params):
                message = f"{option} is a setting, not an option; write {keys[0]}=VALUE"
            with command(as_json=False):
                raise InputError(message) from None

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Typer would put the arguments' own brackets in brackets again."""
        arguments = [param for param in self.params if param.param_type_name == "argument"]
        return [*(str(argument.metavar) for argument in arguments), "[OPTIONS]"]


class Output(Terminal):
    """With --json, what is meant for people goes to standard error."""

    def __init__(self, as_json: bool, parent: Parent) -> None:
        super().__init__(stderr=as_json)
        self.as_json, self._parent = as_json, parent

    def result(self, values: Mapping[str, Any]) -> None:
        self._parent.send(result=dict(values))
        if self.as_json and not self.muted:
            unknown = [
                k for k, v in values.items() if isinstance(v, float) and not math.isfinite(v)
            ]
            with suppress(BrokenPipeError):
                print(json.dumps({**values, **dict.fromkeys(unknown)}), flush=True)


@contextmanager
def command(as_json: bool, parent: Parent | None = None) -> Iterator[Output]:
    """Exit with an error's own code, or 128 + the signal. A child's parent prints its errors."""
    parent = parent or Parent()
    output = Output(as_json, parent)
    try:
        yield output
    except (InputError, RunError) as error:
        on_all_hosts = isinstance(error, InputError | Diverged | Corrupted)
        parent.send(cause=error.cause, error=str(error), faulty_host=getattr(error, "host", None))
        if not (parent.supervised or (on_all_hosts and output.muted)):
            print(f"Error: {printable(str(error))}", file=sys.stderr)
        if not on_all_hosts:
            _leave_job(error.code)
        raise typer.Exit(error.code) from None
    except Interrupted as stop:
        if not parent.supervised:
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
        if parent.supervised:
            parent.send(cause=RunError.cause, error=traceback.format_exc().strip())
            os._exit(1)
        if _in_job():
            traceback.print_exc()
            _leave_job(1)
        raise


def reserve_standard_output(simulated: int | None) -> None:
    """Collective libraries write there too: Gloo a greeting for every group, and NCCL its log."""
    on_cpu = simulated is not None or os.getenv("JAX_PLATFORMS") == "cpu"
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    os.dup2(os.open(os.devnull, os.O_WRONLY) if on_cpu else 2, 1)


def abandon_compiler(code: int) -> None:
    """Exit now if the step is still being compiled, which can't be cancelled."""
    if not any(one.name.startswith("compiler") for one in threading.enumerate()):
        return
    try:
        sys.stdout.flush()
        if _in_job():  # the others are ending too, and JAX aborts them if one goes without a word
            sys.modules["jax"].distributed.shutdown()
    finally:
        os._exit(code)


def _in_job() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _leave_job(code: int) -> None:
    """An ordinary exit waits minutes for the other hosts, which may be waiting for this one."""
    if _in_job():
        sys.stdout.flush()
        os._exit(code)
