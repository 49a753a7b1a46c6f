"""`slicewise eval`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from slicewise.cli.shared import Devices, Dtype, Json, ModelPath, command
from slicewise.spec.errors import InputError

_DEVICE_TOKENS = 4096  # in a batch, whatever the size of the cluster that the run was on
_USUAL_LENGTH = 2048


def evaluate(
    path: ModelPath,
    data: Annotated[str, typer.Option(metavar="PATH", help="A file, folder, glob or [list].")],
    field: Annotated[
        str | None, typer.Option(help="The field with the text or the chat. By default, the run's.")
    ] = None,
    prompt_field: Annotated[
        str | None, typer.Option(help="A field that comes first, and is not scored.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="simple, none or a Jinja file. By default, the model's.")
    ] = None,
    seq_len: Annotated[
        int | None,
        typer.Option(help="By default the run's, or up to 2,048, or what holds each chat."),
    ] = None,
    overlong: Annotated[
        str | None, typer.Option(help="trim keeps the answers that fit, of a chat past --seq-len.")
    ] = None,
    dtype: Dtype = "auto",
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Measure a model's loss over every token of some data, once.

    \b
    Example:
      slicewise eval runs/first --data validation.txt
    """
    with command(as_json) as output, _keys_as_options():
        from slicewise.data.corpus import length_for, open_parts, tokenizer_for
        from slicewise.data.sources import find_parts
        from slicewise.families.source import Trained, open_source
        from slicewise.spec.config_file import load_config, without_nulls
        from slicewise.training.report import example_facts, skipped_facts

        source = open_source(path)
        if not source.tokenizer:
            raise InputError(f"{path} has no tokenizer; put a tokenizer.json in it")
        keys: dict[str, object] = {"seq_len": min(source.context, _USUAL_LENGTH)}
        if isinstance(source, Trained):
            fields = set() if field or prompt_field else {"field", "prompt_field"}
            keys = source.config.data.model_dump(include={"seq_len", "cache", *fields})
        given = {"field": field, "prompt_field": prompt_field, "seq_len": seq_len}
        given |= {"chat_template": chat_template, "overlong": overlong}
        keys |= without_nulls(given)
        sections = {
            "model": source.model.model_dump(),
            "data": keys | {"tokenizer": source.tokenizer},
        }
        wanted = load_config(sections, [f"data.train={data}"]).data
        parts = find_parts(wanted.train, wanted.version, evaluated=True)
        corpora = open_parts(
            [parts], wanted, tokenizer_for(wanted), source.model.vocab_size, output.progress
        )
        if seq_len is None:
            length = length_for(corpora, wanted.seq_len, source.model, source.context)
            wanted = wanted.model_copy(update={"seq_len": length})
        corpus = corpora[0].with_whole_examples(wanted)
        if facts := skipped_facts(corpora) | example_facts(corpora, wanted):
            output.facts(facts)
        # Little data is not padded to a long row, nor to a whole batch.
        longest = max(span.tokens for span in corpus.spans)
        eval_set = corpus.eval_set(min(wanted.seq_len, longest + -longest % 128))

        import jax

        from slicewise.inference import evaluation, loading
        from slicewise.spec.mesh import batch_shards

        weights, compute, mesh = loading.load_weights(source, dtype, devices)
        shards = batch_shards(mesh.shape)
        rows = shards * min(-(-_DEVICE_TOKENS // eval_set.seq_len), -(-eval_set.rows // shards))
        with jax.set_mesh(mesh), output.progress("Evaluating", eval_set.rows) as advance:
            result = evaluation.evaluate(
                weights, eval_set, rows, source.model, compute, mesh, advance
            )
        bits = f", {result['bits_per_byte']:.4f} bits per byte" if result["bits_per_byte"] else ""
        output.say(f"Loss {result['loss']:.4f} over {result['tokens']:,} tokens{bits}")
        output.result(result)


@contextmanager
def _keys_as_options() -> Iterator[None]:
    """Errors about data name config keys, which this command takes as options."""
    try:
        yield
    except InputError as error:
        keys = r"(?<!\S)data\.(field|prompt_field|chat_template|seq_len|overlong)\b"
        message = re.sub(keys, lambda key: "--" + key[1].replace("_", "-"), str(error))
        raise InputError(message) from None
