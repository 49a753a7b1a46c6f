"""`slicewise serve` beside llama-server and transformers, for one stream and for many, in turns."""

import argparse
import json
import os
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = 134_515_008
SLICEWISE = [sys.executable, "-m", "slicewise"]
ENVIRONMENT = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # huge pages for all
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int16": 16.2, "int8": 8.25, "q8_0": 8.5}


class Answer(NamedTuple):
    tokens: int
    first: float  # seconds from the request to its first token
    last: float


class Contender(NamedTuple):
    program: str
    weights: str
    process: subprocess.Popen[str]
    answer: Callable[[list[str]], list[Answer]]
    takes_batches: bool = True


def prompt_for(number: int) -> str:
    """Of 33 tokens. The model counts on, and never ends early. Two share at most two tokens."""
    return ", ".join(str(100 + 7 * number % 880 + n) for n in range(7))


def complete(port: int, tokens: int, prompt: str) -> Answer:
    body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection, started = HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    response = connection.getresponse()
    next(line for line in response if line.startswith(b"data: {"))
    first, rest = time.perf_counter() - started, response.read()
    last = time.perf_counter() - started
    connection.close()
    return Answer(int(re.findall(rb'"completion_tokens": ?(\d+)', rest)[-1]), first, last)


def start(stack: ExitStack, command: list[str], **options: Any) -> subprocess.Popen[str]:
    process = stack.enter_context(subprocess.Popen(command, text=True, env=ENVIRONMENT, **options))
    stack.callback(process.kill)
    return process


def server(
    stack: ExitStack, command: list[str], tokens: int
) -> tuple[subprocess.Popen[str], Callable[[list[str]], list[Answer]]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    process = start(stack, [*command, "--port", str(port)], stdout=log, stderr=log)

    def answer(prompts: list[str]) -> list[Answer]:
        wait_for(process, port, log)
        with ThreadPoolExecutor(len(prompts)) as clients:
            return [*clients.map(partial(complete, port, tokens), prompts)]

    return process, answer


def wait_for(process: subprocess.Popen[str], port: int, log: IO[str]) -> None:
    while process.poll() is None:
        with suppress(OSError):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.2)
    log.seek(0)
    sys.exit(log.read())


def transformers_worker(dtype: str, tokens: int) -> None:
    """It gets all prompts as one batch, with no server in between."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    tokenizer, times = transformers.AutoTokenizer.from_pretrained(MODEL), []

    def note_time(_: object, scores: Any) -> Any:
        times.append(time.perf_counter())
        return scores

    for line in sys.stdin:
        times[:] = [time.perf_counter()]
        ids = tokenizer(prompts := json.loads(line), return_tensors="pt")
        model.generate(**ids, max_new_tokens=tokens, do_sample=False, logits_processor=[note_time])
        answer = Answer(len(times) - 1, times[1] - times[0], times[-1] - times[0])
        print(json.dumps([answer] * len(prompts)), flush=True)


def ask_worker(process: Any, prompts: list[str]) -> list[Answer]:
    print(json.dumps(prompts), file=process.stdin, flush=True)
    return [Answer(*one) for one in json.loads(process.stdout.readline())]


def contenders(stack: ExitStack, given: argparse.Namespace) -> list[Contender]:
    from slicewise.parallel.backend import cpu_features

    found, most = [], max(given.streams)
    room = str(256 * -(-(given.tokens + 64) // 256) * most)  # as llama.cpp pads its cache
    for weights, dtype in (("int16", "int16"), ("int8", "int8"), ("bfloat16", "float32")):
        command = [*SLICEWISE, "serve", MODEL, "--dtype", dtype, "--max-requests", str(most)]
        command += ["--cache-tokens", room]
        found.append(Contender("Slicewise", weights, *server(stack, command, given.tokens)))
    for weights in given.gguf:
        if not (file := given.folder / f"{weights}.gguf").exists():
            subprocess.run([*SLICEWISE, "export", MODEL, file, "--dtype", weights], check=True)
        command = [*shlex.split(given.llama_server), "-m", str(file), "-np", str(most)]
        command += ["-t", str(os.cpu_count()), "-c", room]
        command += ["--load-mode", "none", "--cache-ram", "0"]
        found.append(Contender("llama-server", weights, *server(stack, command, given.tokens)))
    for weights in given.transformers:
        command = [given.peer_python, __file__, "--work", weights, "--tokens", str(given.tokens)]
        process = start(stack, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # Without bf16 instructions, PyTorch's products of several rows are very slow.
        takes_batches = weights == "float32" or "avx512_bf16" in cpu_features()
        answer = partial(ask_worker, process)
        found.append(Contender("transformers", weights, process, answer, takes_batches))
    return found


def peak_gib(process: subprocess.Popen[str]) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 2**20


def report(rounds: dict[Contender, list[list[Answer]]], bandwidth: float) -> None:
    """Medians over the turns. A ratio is that of Slicewise in int16, or beside 8 bits in int8."""
    speeds = {
        one: [sum(x.tokens for x in turn) / max(x.last for x in turn) for turn in turns]
        for one, turns in rounds.items()
    }
    print(f"{'':24}Tokens/s  First token   MBU  Peak GiB  Slicewise's ratio (least to most)")
    for one, turns in rounds.items():
        answers, bits = [x for turn in turns for x in turn], BITS[one.weights]
        first = statistics.median(x.first for x in answers)
        steps = statistics.median((x.tokens - 1) / (x.last - x.first) for x in answers)
        ours = next(own for x, own in speeds.items() if (BITS[x.weights] < 16) == (bits < 16))
        ratios = [a / b for a, b in zip(ours, speeds[one], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(
            f"{f'{one.program}, {one.weights}':24}{statistics.median(speeds[one]):8.1f}"
            f"{first * 1000:10.0f} ms{PARAMETERS * bits / 8 * steps / bandwidth:6.0%}"
            f"{peak_gib(one.process):10.2f}  {'' if ours is speeds[one] else ratio}",
            flush=True,
        )


def compare(given: argparse.Namespace) -> None:
    from train_speed import cpu_name

    from slicewise.inference.bandwidth import cpu_bandwidth

    given.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        everyone, numbers = contenders(stack, given), count(1)
        for one in everyone:
            one.answer([prompt_for(0)])
        for streams in given.streams:
            rounds: dict[Contender, Any] = {
                one: [] for one in everyone if one.takes_batches or streams == 1
            }
            bandwidths = []
            for _ in range(given.turns):
                bandwidths.append(cpu_bandwidth.__wrapped__())  # a shared machine's drifts
                prompts = [prompt_for(next(numbers)) for _ in range(streams)]
                for one, turns in rounds.items():
                    time.sleep(0.2)  # for the threads that the last one left spinning
                    turns.append(one.answer(prompts))
            bandwidth = statistics.median(bandwidths)
            print(f"\nStreams: {streams}. {cpu_name()}, which reads {bandwidth / 1e9:.1f} GB/s")
            report(rounds, bandwidth)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--llama-server", default="llama-server", help="built for this CPU")
    parser.add_argument("--gguf", nargs="*", default=["float16", "bfloat16", "q8_0"])
    parser.add_argument("--transformers", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--folder", type=Path, default="runs/serving", help="keeps the GGUF files")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        transformers_worker(arguments.work, arguments.tokens)
    else:
        compare(arguments)
