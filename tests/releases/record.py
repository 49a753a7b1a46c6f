"""Record what release 1 (4ccffaf) stores, as `release1.zip`, for the tests beside this file.

Run it with a Python that imports that commit's Slicewise:

    git worktree add ../release1 4ccffaf
    PYTHONPATH=../release1/src python record.py ../release1

Each run is stored after step 3. The same release then takes it to step 6, and `expected.json`
has the losses that it got.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORK = Path("/tmp/release1")  # a default folder's name depends on the data's whole path
STEPS = "compute.dtype=float32 optim.schedule=constant optim.warmup_steps=1 data.batch_size=4"
SHAPE = f"{STEPS} model.layers=1 model.width=16 model.heads=2 model.mlp_width=16 data.seq_len=16"
CHATS = "data.train=chats.jsonl data.field=messages data.chat_template=simple"
RUNS = {
    "dense": f"{SHAPE} data.train=a.jsonl checkpoint.every=2",
    "experts": f"{SHAPE} data.train={{a.jsonl:3,b.txt:1}} model.experts=2 optim.name=muon",
    "diloco": f"{SHAPE} data.train=b.txt diloco.sync_every=2 mesh.slices=2 --devices 2",
    "plugin": f"{SHAPE} data.train=a.jsonl model.attention_block=gated_attention optim.name=lion",
    "lora": f"{STEPS} model.load=dense lora.rank=2 {CHATS}",  # whose chats are cut in pieces
    "lora-open": f"{STEPS} model.load=open lora.rank=2 data.train=b.txt",
    "tuned": f"{STEPS} model.load=open data.train=[a.jsonl,b.txt] data.eval=b.txt",
    "splits": f"{SHAPE} data.train=set data.tokenizer=tokenizer.json",  # with doubled end tokens
}
UNNAMED = [
    f"{SHAPE} data.train=a.jsonl run.steps=1",
    f"{STEPS} model.load=open {CHATS} run.steps=1",
]
SWEEPS = {
    "sweep": f"{SHAPE} data.train=a.jsonl run.steps=2 optim.lr=1e-3,1e-2",
    "sweep-open": f"{STEPS} model.load=open lora.rank=2 data.train=b.txt run.steps=2 "
    "optim.lr=1e-3,1e-2",
}


def slicewise(line):
    command = [sys.executable, "-m", "slicewise", *line.split(), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def write_inputs(release):
    choose = random.Random(0).choices

    def words(count):
        return " ".join(choose(["rope", "net", "tar", "boat", "sail", "wind", "sea"], k=count))

    def write_rows(name, rows):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    write_rows("a.jsonl", [{"text": words(2 + n % 5)} for n in range(120)])
    Path("b.txt").write_text(words(200))
    turns = ("user", "assistant")
    chats = [[{"role": role, "content": words(3)} for role in turns] for _ in range(12)]
    write_rows("chats.jsonl", [{"messages": chat} for chat in chats])
    for split in ("train", "test"):
        write_rows(f"set/{split}.jsonl", [{"text": f"<s>{words(4)}</s>"} for _ in range(20)])
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer.save("tokenizer.json")
    install = ["pip", "install", "-q", "--no-compile", "--target", "site"]
    subprocess.run([sys.executable, "-m", *install, release / "examples/plugin"], check=True)
    for origin in Path("site").glob("*/direct_url.json"):
        origin.unlink()


def main():
    archive, release = Path(__file__).resolve().with_name("release1"), Path(sys.argv[1]).resolve()
    WORK.mkdir()
    os.chdir(WORK)
    os.environ["SLICEWISE_CACHE"] = str(WORK / "cache")
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PYTHONPATH"] = f"{release / 'src'}:{WORK / 'site'}"
    write_inputs(release)
    expected = {"folder": str(WORK), "runs": {}}
    for name, line in RUNS.items():
        slicewise(f"train {line} run.dir={name} run.steps=3")
        if name == "dense":
            slicewise("export dense open")
        shutil.copytree(name, "longer")
        result = slicewise(f"train {line} run.dir=longer run.steps=6")
        rows = map(json.loads, Path("longer/metrics.jsonl").read_text().splitlines())
        losses = [row["loss"] for row in rows]
        expected["runs"][name] = {"line": line, "losses": losses, "eval_loss": result["eval_loss"]}
        shutil.rmtree("longer")
    expected["unnamed"] = {line: slicewise(f"train {line}")["dir"] for line in UNNAMED}
    expected["sweeps"] = {
        name: {"line": line, **slicewise(f"sweep {line} run.dir={name} --parallel 1")}
        for name, line in SWEEPS.items()
    }
    expected["store"] = slicewise("prepare data.train=a.jsonl")
    # A store is found by its files' paths and times, which the tests must stand in for.
    stats = {
        str(file): file.stat() for file in WORK.rglob("*") if file.suffix in (".jsonl", ".txt")
    }
    expected["versions"] = {
        name: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        for name, stat in stats.items()
        if Path(name).parent in (WORK, WORK / "set")
    }
    Path("expected.json").write_text(json.dumps(expected, indent=2))
    for folder in [*WORK.glob("cache/*"), *WORK.rglob("tensorboard")]:
        if folder.name != "tokens":
            shutil.rmtree(folder)
    for file in [*WORK.rglob("report.html"), *WORK.rglob("log.txt")]:
        file.unlink()
    shutil.make_archive(str(archive), "zip", WORK)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
