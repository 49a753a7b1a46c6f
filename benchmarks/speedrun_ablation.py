"""The speedrun recipe beside a tuned AdamW, and without each of its parts, on C4 and on `stdlib`.

Each run adds a row to speedrun_ablation.csv, and one that has a row there is not run again.
"""

import argparse
import csv
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import slicewise

TOKENS = 256_000  # under one pass over the C4 sample, of 407,000 bytes
PLAIN = "model.smear=false model.bigram_rows=0"
# With the options that suit it best, of those that Hugging Face's families have.
ADAMW = (
    f"{PLAIN} model.norm_placement=both optim.name=adamw optim.beta1=0.8 optim.weight_decay=0.1 "
    "optim.embedding_lr_factor=1"
)
ADAMW_RATE = 0.01  # over the depth, and so in proportion to 1 / width
WSD = "optim.schedule=wsd optim.decay_fraction=0.5"
TUNING = {
    "adamw": [
        "optim.lr=0.0025",
        "optim.lr=0.01",
        WSD,
        "data.batch_size=8",
        "optim.beta1=0.9",
        "optim.embedding_lr_factor=3",
    ],
    "speedrun": [
        "optim.lr=0.01",
        "optim.lr=0.04",
        WSD,
        "data.batch_size=8",
        "optim.momentum=0.8",
        "optim.embedding_lr_factor=1",
    ],
}
TUNED = f"{WSD} data.batch_size=8 optim.embedding_lr_factor=3"  # each change that helped AdamW
ABLATIONS = [
    "model.bigram_rows=0",
    "model.smear=false",
    PLAIN,
    f"{PLAIN} model.scale_embeddings=false optim.embedding_lr_factor=3",  # which can be exported
    "optim.polar_steps=0",
    "optim.name=adamw optim.lr=0.005 optim.beta1=0.8 optim.embedding_lr_factor=1",
]


class Trial(NamedTuple):
    recipe: str
    change: str = ""
    data: str = "stdlib"
    layers: int = 2
    tokens: int = TOKENS
    seed: int = 0


def trials() -> Iterator[Trial]:
    for recipe, changes in TUNING.items():
        yield from (Trial(recipe, change) for change in ["", *changes])
    for layers in (2, 3):
        for seed, data in product(range(3), ("stdlib", "c4")):
            yield Trial("speedrun", "", data, layers, TOKENS, seed)
            yield Trial("tuned adamw", "", data, layers, 2 * TOKENS, seed)
    yield from (Trial("speedrun", *one) for one in product(ABLATIONS, ("stdlib", "c4")))


def run(trial: Trial, c4: Path) -> tuple[str, str]:
    keys = [f"model.layers={trial.layers}", f"run.tokens={trial.tokens}", f"run.seed={trial.seed}"]
    keys += ["data.seq_len=64", "data.batch_size=16"]  # the recipe's would suit more tokens
    if trial.recipe != "speedrun":
        keys += [*ADAMW.split(), f"optim.lr={ADAMW_RATE / trial.layers:.2g}"]
    if trial.recipe == "tuned adamw":
        keys += TUNED.split()
    if trial.data == "c4":
        keys += [f"data.train={c4 / 'train.parquet'}", f"data.eval={c4 / 'validation.parquet'}"]
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        keys += [*trial.change.split(), f"run.dir={folder}/run"]
        loss = slicewise.train("speedrun", keys, quiet=True)["eval_loss"]
    return f"{loss:.4f}", f"{time.process_time() - started:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("c4", type=Path, help="the folder of train.parquet and validation.parquet")
    parser.add_argument("--csv", type=Path, default=Path(__file__).with_suffix(".csv"))
    options = parser.parse_args()
    if not options.csv.exists():
        options.csv.write_text(",".join([*Trial._fields, "eval_loss", "cpu_seconds"]) + "\n")

    def rows() -> list[list[str]]:
        return list(csv.reader(options.csv.read_text().splitlines()))[1:]

    for trial in trials():
        if list(map(str, trial)) not in (row[:-2] for row in rows()):
            result = run(trial, options.c4)
            with options.csv.open("a") as file:
                csv.writer(file, lineterminator="\n").writerow([*trial, *result])
            print(*trial, *result, flush=True)

    seeds = defaultdict(list)
    for *setting, _, loss, seconds in rows():
        seeds[" ".join(setting)].append((float(loss), float(seconds)))
    print("\nThe mean loss, its range over the seeds, and the least CPU time of a run")
    for setting, found in seeds.items():
        losses, seconds = zip(*found, strict=True)
        spread = max(losses) - min(losses)
        print(f"{statistics.mean(losses):.3f} {spread:.3f} {min(seconds):5.1f} s  {setting}")


if __name__ == "__main__":
    main()
