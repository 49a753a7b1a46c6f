"""The `slicewise` command. Each subcommand imports what it needs only when it runs."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from slicewise.cli.analyze import analyze
from slicewise.cli.cache import cache
from slicewise.cli.check import check
from slicewise.cli.compile import compile_step
from slicewise.cli.evaluate import evaluate
from slicewise.cli.export import export
from slicewise.cli.fit import fit
from slicewise.cli.from_maxtext import from_maxtext
from slicewise.cli.generate import generate
from slicewise.cli.inspect import inspect
from slicewise.cli.launch import launch
from slicewise.cli.plan import plan
from slicewise.cli.prepare import prepare
from slicewise.cli.scale import scale
from slicewise.cli.serve import serve
from slicewise.cli.shared import Command, abandon_compiler
from slicewise.cli.sweep import sweep, sweep_worker
from slicewise.cli.tokenizer import tokenizer
from slicewise.cli.train import train
from slicewise.processes import exit_on_signals

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Train": {"train": train, "sweep": sweep},
    "Get data ready": {
        "tokenizer": tokenizer,
        "prepare": prepare,
        "inspect": inspect,
        "cache": cache,
    },
    "Use a model": {"generate": generate, "eval": evaluate, "serve": serve, "export": export},
    "Go to a cluster": {
        "launch": launch,
        "compile": compile_step,
        "check": check,
        "from-maxtext": from_maxtext,
    },
    "Plan and cost": {"plan": plan, "fit": fit, "scale": scale, "analyze": analyze},
}


class _ByTask(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(name) for commands in _COMMANDS.values() for name in commands)
        for task, commands in _COMMANDS.items():
            summaries = {name: self.commands[name].get_short_help_str(100) for name in commands}
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), text) for name, text in summaries.items()])


app = typer.Typer(
    cls=_ByTask,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for commands in _COMMANDS.values():
    for name, function in commands.items():
        app.command(name, cls=Command)(function)
app.command("sweep-worker", cls=Command, hidden=True)(sweep_worker)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"slicewise {version('slicewise')}")
        raise typer.Exit


def _show_schema(asked: bool) -> None:
    if asked:
        from slicewise.spec.config_file import config_schema

        print(json.dumps(config_schema(), indent=2, sort_keys=True))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
    schema: Annotated[
        bool,
        typer.Option("--schema", help="Print the config's JSON Schema.", callback=_show_schema),
    ] = False,
) -> None:
    """Train language models with JAX, from a laptop to a multislice cluster.

    \b
    Example:
      slicewise train
    """


def main() -> None:
    try:
        with exit_on_signals():
            app(prog_name="slicewise")
    except SystemExit as ending:
        if ending.code:
            abandon_compiler(int(ending.code))
        raise
