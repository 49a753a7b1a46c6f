"""`slicewise plan`."""

from typing import Annotated

import typer

from slicewise.cli.from_maxtext import for_planning
from slicewise.cli.shared import (
    Html,
    Json,
    MaxText,
    Prices,
    Repeated,
    Settings,
    by_name,
    command,
    split_settings,
)
from slicewise.spec.errors import InputError

File = str | None


def plan(
    settings: Settings = None,
    on: Annotated[
        Repeated, typer.Option(metavar="SLICE,...", help="Such as v6e-256, h100-8 or cpu-4.")
    ] = None,
    slices: Annotated[
        Repeated, typer.Option(metavar="N,...", help="How many. By default mesh.slices, or 1.")
    ] = None,
    precision: Annotated[
        Repeated, typer.Option(metavar="TYPE,...", help="Compare any of bf16, int8 and fp8.")
    ] = None,
    deadline: Annotated[
        float | None, typer.Option(metavar="HOURS", help="Find the cheapest in this time.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="USD", help="Find the fastest at this cost.")
    ] = None,
    law: Annotated[
        File,
        typer.Option("--law", metavar="LAW", help="Also choose the size and tokens, by fit's law."),
    ] = None,
    target_loss: Annotated[
        float | None, typer.Option(metavar="LOSS", help="Find the cheapest model that reaches it.")
    ] = None,
    serve_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Count the cost of serving them, as in 2T.")
    ] = None,
    unique_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="All that the data has, as in 300B.")
    ] = None,
    critical_batch: Annotated[
        File, typer.Option(metavar="N|SWEEP", help="Count the tokens that a larger batch needs.")
    ] = None,
    mtbf: Annotated[
        float | None, typer.Option(metavar="HOURS", help="One chip's mean time between failures.")
    ] = None,
    price: Prices = None,
    hardware: Annotated[
        File, typer.Option(metavar="FILE", help="A CSV that changes or adds accelerators.")
    ] = None,
    calibrate: Annotated[
        Repeated, typer.Option(metavar="RUN", help="Correct the times by a run of your own.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", help="The layouts to keep of each cluster.")] = 3,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compile the three best, for TPUs.")
    ] = False,
    check: Annotated[
        File, typer.Option(metavar="RUNS.csv", help="Predict a table of measured runs instead.")
    ] = None,
    yaml: Annotated[
        File, typer.Option(metavar="FILE", help="Write the best layout's config.")
    ] = None,
    slurm: Annotated[
        File, typer.Option(metavar="FILE", help="Write a Slurm job that checks and trains it.")
    ] = None,
    jobset: Annotated[
        File, typer.Option(metavar="FILE", help="Write the same as a Kubernetes JobSet.")
    ] = None,
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="The JobSet's image, with Slicewise in it.")
    ] = None,
    volume: Annotated[
        str | None, typer.Option(metavar="CLAIM[:DIR]", help="A volume that its pods share.")
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(metavar="NAME", help="Their account, as for a bucket.")
    ] = None,
    secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Secret with variables for them.")
    ] = None,
    node_selector: Annotated[
        Repeated, typer.Option(metavar="LABEL=VALUE", help="A label that their nodes must have.")
    ] = None,
    html: Html = None,
    maxtext: MaxText = False,
    as_json: Json = False,
) -> None:
    """Predict the best layout, time and cost of a run.

    It needs no hardware. Keys that you set stay fixed. With --law, or with a budget and no model,
    it also chooses the model's size and its tokens, for the lowest loss.

    \b
    Example:
      slicewise plan gpt3-175b --on v6e-256,v5p-1024 --slices 1,2,4 --yaml best.yaml
      slicewise plan llama3-8b run.dir=runs/first --on h100-8 --slices 4 --slurm job.sbatch
      slicewise plan --budget 50000
    """
    with command(as_json) as output:
        from slicewise.planning import command as planner
        from slicewise.planning.check_report import check_table
        from slicewise.planning.jobset import PodOptions
        from slicewise.planning.plan import PlanOptions
        from slicewise.planning.sizing_question import LawOptions

        pods = PodOptions(image, volume, service_account, secret, by_name(node_selector))
        asked = LawOptions(law, target_loss, serve_tokens, unique_tokens)
        if maxtext:
            settings, on = for_planning(settings or [], output, on, slices)
        if check:
            limits = (deadline, budget, critical_batch, mtbf, price, precision, calibrate)
            if asked.given or any(
                (settings, on, slices, yaml, slurm, jobset, verify, *limits, *vars(pods).values())
            ):
                raise InputError(
                    "--check takes its runs from the table; give only --hardware, --html or --json"
                )
            report = check_table(check, hardware, html)
        else:
            options = PlanOptions(
                on=on,
                slices=slices,
                precision=precision,
                deadline=deadline,
                budget=budget,
                critical_batch=critical_batch,
                mtbf=mtbf,
                prices=by_name(price),
                hardware=hardware,
                calibrate=calibrate,
                top=top,
                verify=verify,
            )
            files = planner.PlanFiles(yaml, html, slurm, jobset, pods)
            report = planner.plan(*split_settings(settings), options, asked, files, output.waiting)
        report.show(output)
        output.result(report.result)
