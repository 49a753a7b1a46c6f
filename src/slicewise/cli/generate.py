"""`slicewise generate`."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import typer

from slicewise.cli.shared import Devices, Dtype, Json, ModelPath, Output, command
from slicewise.report.terminal import plural
from slicewise.spec.errors import InputError


def generate(
    path: ModelPath,
    prompt: Annotated[
        list[str] | None, typer.Option(help="The text to continue. Repeat it for a batch.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer as the assistant. With no prompt, converse.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A chat's system message.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Draw from this much of the probability.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Another seed gives another sample.")] = 0,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text or token. May be repeated.")
    ] = None,
    dtype: Dtype = "float32",
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt with a model, or chat with it.

    \b
    Example:
      slicewise generate runs/first --prompt "ROMEO:" --max-tokens 300
      slicewise generate HuggingFaceTB/SmolLM2-135M-Instruct --chat
    """
    with command(as_json) as output:
        from slicewise.inference.trained import check_sampling, load_model

        chat = chat or system is not None
        if chat and as_json and not prompt:
            raise InputError("a conversation has no one result; give --prompt, or leave --json out")
        check_sampling(max_tokens, temperature, top_k, top_p, seed)
        model = load_model(path, dtype, devices)
        choice: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        sample: Any = partial(
            model.generate, max_tokens=max_tokens, seed=seed, stop=stop or (), **choice
        )
        messages = [{"role": "system", "content": system}] if system is not None else []
        if chat and not prompt:
            for line in _lines(output):
                messages.append({"role": "user", "content": line})
                answer = _show(sample, [messages], [""], output)[0]["text"]
                messages.append({"role": "assistant", "content": answer})
            return
        texts = prompt or [""]
        prompts = [[*messages, {"role": "user", "content": t}] for t in texts] if chat else texts
        shown = ["" if chat else text for text in texts]
        results = sample(prompts) if as_json else _show(sample, prompts, shown, output)
        output.result(results[0] | ({"samples": results} if results[1:] else {}))
        if not as_json and (speed := results[0]["tokens_per_second"]):
            count = plural(sum(len(result["token_ids"]) for result in results), "token")
            mbu = f", MBU {results[0]['mbu']:.0%}" if results[0]["mbu"] else ""
            print(f"\n{count}, {speed * len(results):,.0f} tokens/s{mbu}", file=sys.stderr)


def _show(sample: Callable[..., Any], prompts: list[Any], shown: list[str], output: Output) -> Any:
    """The first as it comes, and the others after it."""
    unshown = shown[0]  # until the first new text, so that a refused prompt is not printed

    def stream(text: str) -> None:
        nonlocal unshown
        output.write(unshown + text)
        unshown = ""

    results = sample(prompts, stream=stream)
    stream("")
    output.say()
    for text, result in zip(shown[1:], results[1:], strict=True):
        output.say(f"\n---\n\n{text}{result['text']}")
    return results


def _lines(output: Output) -> Iterator[str]:
    while True:
        output.write("\n> " if sys.stdin.isatty() else "")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
