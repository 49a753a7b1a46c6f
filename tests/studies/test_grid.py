from pathlib import Path

import pytest
from support import write_corpus
from sweep_support import invoke, made_up_sweep

FILE = """
optim: {weight_decay: [0, 0.1]}
lora: {targets: [q, v]}
run: {seed: 5}
sweep:
  optim.lr: {from: 1e-3, to: 1e-1, count: 3}
  data: {batch_size: {from: 4, to: 16, count: 3}}
  size:
    - {model.width: 64, model.heads: 2}
    - model: {width: 128, heads: 4}
  seeds: 2
"""


def overrides(*arguments):
    result, _ = invoke("sweep", *arguments, "--dry-run")
    return [run["overrides"] for run in result["runs"]]


def test_a_file_gives_ranges_seeds_and_keys_that_move_together():
    Path("sweep.yaml").write_text(FILE)
    runs = invoke("sweep", "sweep.yaml", "data.train=synthetic", "--dry-run")[0]["runs"]
    assert len(runs) == 2 * 3 * 3 * 2 * 2
    assert {one for run in runs for one in run["overrides"]} == {
        *("optim.weight_decay=0", "optim.weight_decay=0.1", "run.seed=5", "run.seed=6"),
        *("optim.lr=0.001", "optim.lr=0.01", "optim.lr=0.1"),
        *("data.batch_size=4", "data.batch_size=8", "data.batch_size=16"),
        *("model.width=64", "model.heads=2", "model.width=128", "model.heads=4"),
    }
    assert all(
        ("model.width=64" in r["overrides"]) == ("model.heads=2" in r["overrides"]) for r in runs
    )
    assert not Path("runs").exists()


def test_the_command_line_wins_over_the_file():
    Path("sweep.yaml").write_text("sweep: {optim.lr: [1, 2], model.layers: [1, 2]}")
    assert overrides("sweep.yaml", "optim.lr=3", "Model.Layers=[5,6]", "data.train=synthetic") == [
        ["model.layers=5"],
        ["model.layers=6"],
    ]


def test_a_list_or_a_mixture_is_one_value():
    a, b = write_corpus("a.jsonl"), write_corpus("b,c.jsonl", seed=1)
    write_corpus("d.jsonl", seed=2)
    mixtures = ["data.train={a.jsonl:1,synthetic:3}", "data.train=[a.jsonl,d.jsonl]"]
    found = overrides(f"{mixtures[0]},[a.jsonl,d.jsonl],{a}", f"data.eval={b}")
    assert found == [[one] for one in (*mixtures, f"data.train={a}")]
    Path("sweep.yaml").write_text(f"sweep: {{data.train: [{{{a}: 1, '{b}': 3}}, {a}]}}")
    assert len(overrides("sweep.yaml", "data.eval=d.jsonl")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optim.lr=1", "nothing to sweep"),
        ("optim.lr=1,2 run.dir=gs://ours/sweep", "give a study a folder on a disk"),
        ("optim.lr=1,", "optim.lr has an empty value"),
        ("optim.lr=1,fast", "with optim.lr=fast: optim.lr=fast should be a valid number"),
        ("optim.rl=1,2", "did you mean optim.lr"),
        ("optim.lr=1e-3,0.001", "are the same run"),
        ("model.width=32,30", "with model.width=30: model.width=30 does not divide"),
        ("data.train=synthetic,absent.txt", "with data.train=absent.txt"),
        ("data.batch_size=8,3 --devices 2 --parallel 1", "3 does not divide over 2 devices"),
        ("optim.lr=1,2 --devices 4 --parallel 3", "use one of 1, 2, 4"),
        ("sweep:{optim.lr: {from: 0, to: 1, count: 3}}", "with ends above 0"),
        ("sweep:{optim.lr: {from: 1, to: 2}}", "a range is"),
        ("sweep:{seeds: many}", "number of repeats"),
        ("sweep:{seeds: 2, run.seed: [1, 2]}", "run.seed is on two axes"),
        ("sweep:{a: [{optim.lr: 1}], optim.lr: [1, 2]}", "optim.lr is on two axes"),
        ("sweep:{run.dir: [a, b]}", "give it one value"),
        ("sweep:[1, 2]", "should map keys to values"),
    ],
)
def test_bad_input_is_refused_before_any_trial_runs(arguments, message):
    if arguments.startswith("sweep:"):
        Path("sweep.yaml").write_text(arguments.replace(":", ": ", 1))
        arguments = "sweep.yaml"
    first, *rest = arguments.split()
    settings = [first, "data.train=synthetic"][:: 1 if first.endswith("yaml") else -1]
    assert message in invoke("sweep", *settings, *rest, code=2)[1]
    assert not Path("runs").exists()


def test_only_what_is_new_runs_again():
    def rates_run(*keys):
        run = set()
        made_up_sweep(lambda c, _: run.add((c.optim.lr, c.run.seed)) or 2, "run.steps=1", *keys)
        return sorted(run)

    assert rates_run("optim.lr=1,2") == [(1, 0), (2, 0)]
    assert rates_run("optim.lr=2.0,1e0") == []
    assert rates_run("optim.lr=1,2,3") == [(3, 0)]
    assert rates_run("run.seed=0,1", "optim.lr=1,2") == [(1, 1), (2, 1)]
    assert rates_run("optim.lr=1,2", "model.layers=1") == [(1, 0), (2, 0)]
    for seed in (0, 1):  # other text under the same name
        assert rates_run("optim.lr=1,2", f"data.train={write_corpus(seed=seed)}")
