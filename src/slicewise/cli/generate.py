"""`slicewise generate`."""

import sys
from typing import Annotated

import typer

from slicewise.cli.shared import Dtype, Json, ModelPath, command
from slicewise.report.terminal import counted


def generate(
    path: ModelPath,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    max_tokens: Annotated[int, typer.Option(help="The most new tokens.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(help="Another seed gives another sample.")] = 0,
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Continue a prompt with a model.

    \b
    Example:
      slicewise generate runs/first --prompt "ROMEO:" --max-tokens 300
    """
    with command(as_json) as output:
        from slicewise.inference.trained import load_model

        model = load_model(path, dtype)
        result = model.generate(prompt, max_tokens=max_tokens, temperature=temperature, seed=seed)
        output.result(result)
        if not as_json:
            output.say(prompt + result["text"])
            if speed := result["tokens_per_second"]:
                count = counted(len(result["token_ids"]), "token")
                print(f"\n{count}, {speed:,.0f} tokens/s", file=sys.stderr)
