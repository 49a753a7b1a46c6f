"""`slicewise inspect`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slicewise.cli.shared import Devices, Json, Output, Settings, command, read_request
from slicewise.report.terminal import amount, plural
from slicewise.spec.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from slicewise.data.inspection import Document
    from slicewise.intake.request import Request

_FIRST_ROWS = 4
_WORST_DOCUMENTS = 5


def inspect(
    settings: Settings = None,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="From 1. By default, the first rows.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Show only this many of its rows.")
    ] = None,
    by_loss: Annotated[
        bool, typer.Option("--by-loss", help="Rank its documents by the run's own loss on them.")
    ] = False,
    example: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Its first example, before a rollback.")
    ] = None,
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Show a step's rows as text, without training.

    Each document has its source, file and line, and its trained tokens stand between ⟦ and ⟧.
    With no step, the spread of lengths and the shares of padding and of trained tokens follow.

    \b
    Example:
      slicewise inspect run.dir=runs/first --step 1234
    """
    with command(as_json) as output:
        from slicewise.data.inspection import rows_of, summary
        from slicewise.data.records import RecordKind
        from slicewise.intake.with_data import with_data, with_tokenizer

        if settings and os.path.isfile(os.path.join(settings[0], "run.json")):
            settings = [f"run.dir={settings[0]}", *settings[1:]]
        request, tokenizer = with_tokenizer(_existing(read_request(settings)))
        if by_loss and (kind := RecordKind.of(request.config)):
            raise InputError(
                f"--by-loss ranks by the cross-entropy, which the objective {kind.objective} does "
                "not minimize; leave it out"
            )
        request, data = with_data(request, tokenizer, output.progress, until=(shown := step or 1))
        size = request.config.at(shown).data.batch_size_at(shown)
        first = data.first_example(shown) if example is None else example
        if first < data.train_set(shown).first:
            raise InputError(f"--example {example} comes before the phase of step {shown:,}")
        count = rows or (size if step or as_json or by_loss else _FIRST_ROWS)
        examples = range(first, first + min(count, size))
        found = rows_of(data, shown, examples)
        described = [[document.described() for document in row] for row in found]
        if by_loss:
            _add_losses(
                request, shown, data.train_set(shown).batch(examples), found, described, devices
            )
        result: dict[str, Any] = {"step": shown}
        result["rows"] = [
            {"example": number, "documents": row}
            for number, row in zip(examples, described, strict=True)
        ]
        if not step:
            result["sources"] = summary(data, shown)
        if not as_json:
            output.say(f"Step {shown:,}: {len(found):,} of its {plural(size, 'row')}", "bold")
            (_show_worst if by_loss else _show_rows)(found, described, output)
            if not step:
                _show_summary(result["sources"], output)
        output.result(result)


def _existing(request: "Request") -> "Request":
    """A slip in the folder's name must not show the rows of the default data."""
    previous, named = request.previous, request.typed.get("run.dir")
    if named and previous and not previous.info and "data.train" not in request.keys:
        raise InputError(f"run.dir={named} holds no run; give a run's folder, or data.train")
    return request


def _add_losses(
    request: "Request",
    step: int,
    batch: Any,
    rows: "list[list[Document]]",
    described: list[list[dict[str, Any]]],
    devices: int | None,
) -> None:
    """By the last checkpoint before the step, which has not seen its rows; or else the first."""
    from slicewise.families.source import Trained
    from slicewise.inference.token_losses import token_losses

    model = request.base
    if request.origin and (saved := [*request.origin.folder.saved.steps()]):
        model = Trained(request.origin.folder, next((n for n in saved if n < step), saved[-1]))
    if not model:
        raise InputError("--by-loss needs a model; give a run that has a checkpoint, or model.load")
    rope = {
        k: x for k, x in request.config.at(step).model if k.endswith(("rope_theta", "rope_scaling"))
    }
    nats: np.ndarray = token_losses(model, model.model.model_copy(update=rope), batch, devices)
    mean = nats.sum() / max(batch.loss_mask.sum(), 1)
    for index, row in enumerate(rows):
        for document, own in zip(row, described[index], strict=True):
            total, count = (x[index, document.columns].sum() for x in (nats, batch.loss_mask))
            own["loss"] = float(total / count) if count else None
            own["excess"] = float((total - mean * count) / max(batch.loss_mask.sum(), 1))


def _show_rows(rows: "list[list[Document]]", _: object, output: Output) -> None:
    for index, row in enumerate(rows):
        for document in row:
            _show(index, document, "", output)


def _show_worst(
    rows: "list[list[Document]]", described: list[list[dict[str, Any]]], output: Output
) -> None:
    """Those that add the most to the step's loss."""
    scored = [
        (own["excess"], index, document, own["loss"])
        for index, row in enumerate(rows)
        for document, own in zip(row, described[index], strict=True)
        if own["loss"] is not None
    ]
    for _, index, document, loss in sorted(scored, key=lambda one: -one[0])[:_WORST_DOCUMENTS]:
        _show(index, document, f", loss {loss:.2f}", output)


def _show(row: int, document: "Document", remark: str, output: Output) -> None:
    place = document.place or document.source
    source = "" if str(place).startswith(document.source) else f", of {document.source}"
    output.say(f"\nRow {row + 1}: {place}{source}{remark}", "cyan")
    text = "".join(f"⟦{text}⟧" if trained else text for text, trained in document.runs)
    output.say("  " + text.replace("\n", "\n  "))


def _show_summary(sources: list[dict[str, Any]], output: Output) -> None:
    def row(one: dict[str, Any]) -> list[str]:
        counts = [amount(one[key]) if one[key] else "" for key in ("documents", "tokens")]
        lengths = [amount(one["lengths"][k]) if one["lengths"] else "" for k in quantiles]
        shares = ["" if one[key] is None else f"{one[key]:.1%}" for key in ("padding", "trained")]
        return [one["source"], f"{one['share']:.1%}", *counts, *lengths, *shares]

    quantiles = ("p10", "median", "p90", "max")
    output.say("\nEach source, its documents' lengths in tokens, and its rows", "bold")
    header = ["Source", "Share", "Documents", "Tokens", *quantiles, "Padding", "Trained"]
    output.table(header, [*map(row, sources)])
