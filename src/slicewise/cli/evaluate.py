"""`slicewise eval`."""

from typing import Annotated

import typer

from slicewise.cli.shared import Devices, Dtype, Json, ModelPath, command

_DEVICE_TOKENS = 4096  # in a batch, whatever the size of the cluster that the run was on


def evaluate(
    path: ModelPath,
    data: Annotated[str, typer.Option(metavar="PATH", help="A file, folder, glob or [list].")],
    field: Annotated[
        str | None, typer.Option(help="The field with the text. By default, the run's.")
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
    with command(as_json) as output:
        from slicewise.data.corpus import open_corpora, with_vocabulary
        from slicewise.data.tokenizer import load_tokenizer
        from slicewise.runs.folder import RunFolder
        from slicewise.spec.config_file import load_config

        folder = RunFolder(path)
        keys = [f"data.train={data}", "data.eval=null"] + [f"data.field={field}"] * bool(field)
        tokenizer = load_tokenizer(folder.tokenizer())
        config = with_vocabulary(load_config(folder.config().model_dump(), keys), tokenizer)
        (corpus,) = open_corpora(config.data, tokenizer, config.model.vocab_size, output.progress)
        eval_set = corpus.eval_set(config.data.seq_len)

        import jax

        from slicewise.inference import evaluation, trained

        model = trained.load_model(path, dtype, devices)
        rows = model.mesh.size * max(_DEVICE_TOKENS // eval_set.seq_len, 1)
        with jax.set_mesh(model.mesh), output.progress("Evaluating", eval_set.rows) as advance:
            result = evaluation.evaluate(
                model.weights, eval_set, rows, config.model, model.compute, model.mesh, advance
            )
        bits = f", {result['bits_per_byte']:.4f} bits per byte" if result["bits_per_byte"] else ""
        output.say(f"Loss {result['loss']:.4f} over {result['tokens']:,} tokens{bits}")
        output.result(result)
