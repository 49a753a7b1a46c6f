"""Training speed and peak memory of Slicewise, beside transformers at its best, and MaxText.

Each trainer is a process of its own, and they take turns step by step. A shared machine's speed
drifts by tens of percent within a minute, so only neighbouring steps can be compared.
"""

import argparse
import json
import os
import platform
import select
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from maxtext_worker import BEST_KEYS, OFFLINE, UNSHARE, WIDE_VECTORS


def job(batch_size: int, seq_len: int, **model: object) -> dict:
    return {"model": model, "data": {"batch_size": batch_size, "seq_len": seq_len}}


def family_job(model_type: str, *experts: str, **fields: object) -> dict:
    """Both sides make the model from one config.json. The peer tries each way to run `experts`."""
    config = dict(model_type=model_type, num_hidden_layers=4, hidden_size=512, vocab_size=8192)
    config |= dict(intermediate_size=1408, **fields)
    more = {"config": config, "experts": experts, "compile_by_layer": True}
    return job(4, 512, vocab_size=config["vocab_size"]) | more


_36M = dict(layers=6, width=512, heads=8, mlp_width=1408, vocab_size=16_384)
JOBS = {
    "36m": job(4, 512, **_36M),
    "long": job(1, 4096, **_36M),
    "packed": job(1, 4096, **_36M) | {"length": 400},
    "chats": job(2, 512, load="HuggingFaceTB/SmolLM2-135M-Instruct")
    | {"lora": {"rank": 8}, "compile_by_layer": True},
    # `batched_mm`, the third way, copies an expert's weights for every token.
    "deepseek": family_job(
        *("deepseek_v3", "grouped_mm", "eager"),
        **dict(num_attention_heads=8, num_key_value_heads=8, q_lora_rank=192, kv_lora_rank=128),
        **dict(qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=64, first_k_dense_replace=1),
        **dict(n_routed_experts=16, num_experts_per_tok=4, n_group=4, topk_group=2),
        **dict(moe_intermediate_size=256, n_shared_experts=1),
    ),
    "qwen3.5": family_job(
        "qwen3_5_text",
        **dict(num_attention_heads=4, num_key_value_heads=1, head_dim=128),
        **dict(linear_num_key_heads=2, linear_num_value_heads=4),
    ),
}
PATIENCE = 600  # seconds for a reply, compiling included
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}


class Trainer:
    """A worker says what it is in a line of JSON. Then it takes a step for each line it reads,
    and profiles it if the line names a folder."""

    def __init__(self, python: list[str], script: str, job: dict, *arguments: str, **env: str):
        self.process = subprocess.Popen(
            [*python, "-u", Path(__file__).with_name(script), json.dumps(job), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | env,
            text=True,
        )
        self.facts = self._reply()
        self.name = self.facts["name"]

    def step(self, pause: float = 0.2, profile: object = "") -> float:
        time.sleep(pause)  # until the threads of the trainer before have stopped spinning
        print(profile, file=self.process.stdin, flush=True)
        self.facts |= self._reply()
        return self.facts["seconds"]

    def steady_step(self) -> float:
        """The second of two. A virtual machine takes back the free memory of a waiting process."""
        self.step()
        return self.step(pause=0)

    def finish(self) -> float:
        """The peak memory in GiB: the GPU's, or else the process's."""
        self.process.stdin.close()
        _, _, usage = os.wait4(self.process.pid, 0)
        resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return (self.facts.get("device_bytes") or resident) / 2**30

    def runs(self, ours: "Trainer") -> bool:
        if "skipped" in self.facts:
            print(f"{self.name} is left out: {self.facts['skipped']}")
            self.finish()
        elif self.facts["parameters"] != ours.facts["parameters"]:
            sys.exit(f"These are not the same model: {ours.facts} and {self.facts}")
        return "skipped" not in self.facts

    def _reply(self) -> dict:
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            self.process.kill()
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"the trainer failed, with exit code {self.process.wait()}")
        return json.loads(line)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return f"{facts.get('model name', platform.processor())}{family}, {os.cpu_count()} cores"


def with_spread(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def with_chats(job: dict, gsm8k: Path, folder: str) -> dict:
    """Both sides get the rows that `slicewise train` would pack from those chats."""
    from slicewise.intake.request import new_request
    from slicewise.intake.with_data import with_data, with_tokenizer
    from slicewise.report.terminal import Terminal

    with (chats := Path(folder, "chats.jsonl")).open("w") as file:
        for row in map(json.loads, gsm8k.read_text().splitlines()[:1000]):
            turns = {"user": row["question"], "assistant": row["answer"]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    data = job["data"] | {"train": str(chats), "field": "messages", "overlong": "trim"}
    request = new_request({"model": job["model"], "data": data})
    request, data = with_data(*with_tokenizer(request), Terminal(stderr=True).progress)
    size, train_set = request.config.data.batch_size, data.train_set(1)
    rows = train_set.batch(range(32 * size))._asdict()
    np.savez(f"{folder}/rows", **{name: x.reshape(32, size, -1) for name, x in rows.items()})
    return job | {"rows": f"{folder}/rows.npz", "real": (rows["segments"] > 0).mean()}


def start_trainers(job: dict, options: argparse.Namespace) -> tuple[list[Trainer], list[Trainer]]:
    """Ours, with the default first, and the peers."""
    settings = [[], *([key] for key in ("compute.dtype=float32", *options.also))]
    ours = [Trainer([sys.executable], "slicewise_worker.py", job, "none", *x) for x in settings]
    # A loop over the experts that are hit can't be compiled.
    first, *others = job.get("experts") or [None]
    ways = [{"eager": True, "experts": one} for one in (first, *others)] + [{"experts": first}]
    peers = [
        Trainer([options.peer_python], "torch_worker.py", job | way, dtype, **HUGE_PAGES)
        for dtype in options.peer_dtypes
        for way in ways
    ]
    if options.maxtext_python and job is JOBS["36m"]:
        maxtext = partial(Trainer, [*UNSHARE, options.maxtext_python], "maxtext_worker.py", job)
        peers += [maxtext(**OFFLINE), maxtext(*BEST_KEYS, **OFFLINE, **HUGE_PAGES, **WIDE_VECTORS)]
    return ours, [peer for peer in peers if peer.runs(ours[0])]


def compare(name: str, job: dict, options: argparse.Namespace) -> None:
    ours, peers = start_trainers(job, options)
    trainers = ours + peers
    for trainer in trainers:
        trainer.step()  # which may compile
    rounds = [{t: t.steady_step() for t in trainers} for _ in range(options.rounds)]
    seconds = {t: statistics.median(turn[t] for turn in rounds) for t in trainers}
    best = min((peer for peer in peers if peer.name.startswith("torch")), key=seconds.get)
    tokens = job["data"]["batch_size"] * job["data"]["seq_len"] * job.get("real", 1)
    print(f"{name:52}Tokens/s   GiB  Over PyTorch's best (quartiles)")
    for t in trainers:
        ratio = with_spread([turn[best] / turn[t] for turn in rounds]) * (t is not best)
        print(f"{t.name:52}{tokens / seconds[t]:8,.0f}{t.finish():6.2f}  {ratio}", flush=True)
    for peer in (peer for peer in peers if peer.name.startswith("MaxText")):
        print(f"Over {peer.name}: {with_spread([turn[peer] / turn[ours[0]] for turn in rounds])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--peer-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--maxtext-python", help="has MaxText, which is left out without this")
    parser.add_argument("--gsm8k", type=Path, help="its train.jsonl, for the job `chats`")
    parser.add_argument("--job", action="append", choices=JOBS, help="only these")
    parser.add_argument("--also", action="append", default=[], help="such as compute.quantize=int8")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()

    print(f"{cpu_name()}; Slicewise on Python {platform.python_version()}")
    for name in options.job or JOBS:
        if name != "chats":
            compare(name, JOBS[name], options)
        elif not options.gsm8k:
            print("chats is left out: it needs --gsm8k")
        else:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, with_chats(JOBS[name], options.gsm8k, folder), options)


if __name__ == "__main__":
    main()
