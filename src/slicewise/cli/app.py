"""The `slicewise` command. Each subcommand imports what it needs only when it runs."""

import json
import os
import sys
import threading
from typing import Annotated

import typer

from slicewise.cli import (
    analyze,
    compile,
    evaluate,
    export,
    from_maxtext,
    generate,
    launch,
    plan,
    prepare,
    scale,
    sweep,
    train,
)
from slicewise.parallel.backend import restart_with_huge_pages

app = typer.Typer(
    help="Train language models with JAX. Start with: slicewise train",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("train")(train.train)
app.command("launch")(launch.launch)
app.command("plan")(plan.plan)
app.command("compile")(compile.compile_step)
app.command("prepare")(prepare.prepare)
app.command("eval")(evaluate.evaluate)
app.command("generate")(generate.generate)
app.command("export")(export.export)
app.command("analyze")(analyze.analyze)
app.command("sweep")(sweep.sweep)
app.command("scale")(scale.scale)
app.command("from-maxtext")(from_maxtext.from_maxtext)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"slicewise {version('slicewise')}")
        raise typer.Exit


def _show_schema(asked: bool) -> None:
    if asked:
        from slicewise.spec.schema import config_schema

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
    pass


def main() -> None:
    computes = sys.argv[1:2] in (["train"], ["eval"], ["generate"], ["sweep"])
    if computes and not {"-h", "--help"} & set(sys.argv):
        restart_with_huge_pages()
    try:
        app(prog_name="slicewise")
    except SystemExit as ending:
        # An error may come while the step is being compiled, which can't be cancelled.
        if ending.code and any(one.name.startswith("compiler") for one in threading.enumerate()):
            sys.stdout.flush()
            os._exit(int(ending.code))
        raise
