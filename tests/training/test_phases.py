"""Phases and branches, through whole runs."""

import json
import random
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import (
    TINY,
    column,
    command_json,
    contents,
    resume,
    rows_of,
    saved_steps,
    saved_weights,
    start_command,
    train,
    wait_until,
    write_corpus,
)
from typer.testing import CliRunner

import slicewise
from slicewise import InputError
from slicewise.cli.app import app
from slicewise.families.source import open_source
from slicewise.intake.request import resolve_run
from slicewise.runs.folder import RunFolder
from slicewise.spec.config_file import load_config
from slicewise.spec.schedule import learning_rate
from slicewise.training.spikes import is_news, stands_out

FLAT = ["optim.schedule=constant", "optim.warmup_steps=1"]
MIXED = "{a.jsonl: 3, b.jsonl: 1}"
LONGER = ["data.seq_len=32", "model.rope_scaling.type=yarn", "model.rope_scaling.factor=2"]
AHEAD = (
    "phases=[{after: %d, data.train: {b.jsonl: 1, c.jsonl: 1}}, {after: %d, data: {seq_len: 32, "
    "batch_size: 4}, model.rope_scaling: {type: yarn, factor: 2}}]"
)


@pytest.fixture(autouse=True)
def sources():
    for seed, name in enumerate("abc"):
        write_corpus(f"{name}.jsonl", seed=100 * seed)


def assert_same_run(first, second):
    for key in ("step", "loss", "grad_norm", "lr", "tokens", "source_loss"):
        assert column(first, key) == column(second, key)
    weights = saved_weights(second)
    assert all(np.array_equal(array, weights[path]) for path, array in saved_weights(first).items())


def events(folder, kind):
    return [row for row in rows_of(folder, "events.jsonl") if row["event"] == kind]


def inspected(*words):
    result = CliRunner().invoke(app, ["inspect", *map(str, words), "--json"])
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_a_fork_with_no_changes_equals_its_parent_and_needs_nothing_of_it_afterwards():
    train(f"data.train={write_corpus()}", "run.dir=parent", "run.steps=6", "checkpoint.every=3")
    before = contents("parent")
    line = ["run.fork=parent/checkpoints/3", "run.dir=child"]
    assert resume(*line)["steps"] == 6
    assert_same_run("parent", "child")
    assert contents("parent") == before
    assert RunFolder("child").info()["fork"]["id"] == RunFolder("parent").info()["id"]

    resume("run.dir=parent", "run.steps=7", "optim.lr=1e-5")
    for step, rate in ((3, 3e-3), (6, 1e-5)):
        assert resolve_run({"run.fork": f"parent/checkpoints/{step}"}).config.optim.lr == rate

    for keys, message in {
        "run.fork=parent run.dir=other": "counts from its parent's start",
        "run.fork=parent/checkpoints/4 run.dir=other": "the run has 3, 6, 7",
        "run.fork=parent/checkpoints/6 run.dir=child": "branched from step 3",
        "run.fork=child run.dir=parent": "holds a run already",
        "run.fork=parent run.dir=other run.steps=9 model.layers=3": r"layers=3 \(was 2\)",
    }.items():
        with pytest.raises(InputError, match=message):
            resume(*keys.split())
    assert not RunFolder("other").exists
    shutil.rmtree("parent")
    assert resume(*line, "run.steps=7")["steps"] == 7


@pytest.mark.slow
def test_changes_on_a_resume_or_a_fork_are_the_phases_that_could_have_been_written_ahead(capsys):
    keys = [*FLAT, f"data.train={MIXED}"]
    whole = train(*keys, AHEAD % (3, 5), "run.dir=whole", "run.steps=8")
    assert whole["tokens"] == 5 * 8 * 16 + 3 * 4 * 32
    assert saved_steps("whole") == [3, 5, 8]

    train(*keys, "run.dir=parts", "run.steps=3")
    with pytest.raises(InputError, match=r"nothing left to train.*data\.batch_size=4"):
        resume("run.dir=parts", "data.batch_size=4")
    resume("run.dir=parts", "data.train={b.jsonl: 1, c.jsonl: 1}", "run.steps=5")
    line = ["run.fork=parts", "run.dir=branch", *LONGER, "data.batch_size=4"]
    for steps in (6, 8):  # the same command again changes nothing
        resume(*line, f"run.steps={steps}")
    assert_same_run("whole", "branch")
    assert RunFolder("branch").config().phases == RunFolder("whole").config().phases
    assert "data.seq_len=32 (was 16)" in events("branch", "phase")[0]["changes"]
    assert [phase["after"] for phase in RunFolder("branch").info()["phases"]] == [0, 3, 5]

    # The first mixture stays the measure, and a later source is scored beside it.
    last = rows_of("whole")[-1]
    a, b, _ = (one["loss"] for one in last["eval_sources"].values())
    assert last["eval_loss"] == pytest.approx(0.75 * a + 0.25 * b)
    model = open_source("whole").model
    assert (model.rope_scaling.type, model.rope_scaling.original_positions) == ("yarn", 16)
    assert open_source("whole/checkpoints/5").model.rope_scaling.type == "none"

    slicewise.train(None, ["model.load=whole", "data.train=a.jsonl", "run.steps=1"], devices=1)
    assert "run.fork=" in capsys.readouterr().out


@pytest.mark.slow
def test_three_phases_killed_at_random_and_resumed_on_other_meshes_equal_the_unbroken_run():
    keys = [*FLAT, f"data.train={MIXED}", AHEAD % (40, 80), "run.steps=120", "optim.lr=1e-3"]
    train(*keys, "run.dir=whole")
    draw, keys = random.Random(0).randrange, [*TINY, *keys, "run.dir=parts", "checkpoint.every=7"]
    for step, layout in ((draw(30, 50), "mesh.ici.fsdp=2"), (draw(70, 90), "mesh.ici.tensor=2")):
        process = start_command("train", *keys, "mesh.ici.fsdp=-1", layout, "--devices", 2)
        wait_until(lambda step=step: len(rows_of("parts")) >= step, process)
        process.send_signal(signal.SIGKILL)
        process.communicate()
    resume(*keys, "mesh.ici.tensor=1", "mesh.ici.fsdp=-1")
    assert column("parts", "tokens") == column("whole", "tokens")
    assert column("parts", "loss") == pytest.approx(column("whole", "loss"), rel=1e-4)
    for ours, theirs in zip(
        *(column(run, "source_loss") for run in ("parts", "whole")), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_what_a_resume_types_is_meant_from_then_on_unless_it_was_given_before():
    written = [f"data.train={write_corpus()}", "phases=[{after: 9, data.batch_size: 2}]"]
    train(*written, "run.dir=run", "run.steps=6")

    def sizes(*keys, config=None):
        found = resolve_run(config, ["run.dir=run", "run.steps=12", *keys]).config
        return [found.tokens_at(step) // 16 for step in (6, 7, 10)]

    assert sizes() == sizes(*TINY, *written) == sizes(config="run/config.yaml") == [8, 8, 2]
    assert sizes("data.batch_size=4") == sizes(*written, "data.batch_size=4") == [8, 4, 2]
    assert sizes("phases=null") == [8, 8, 8]
    yarn = ["model.rope_scaling.type=yarn", "model.rope_scaling.factor=4"]
    resume("run.dir=run", "run.steps=7", *yarn, "data.batch_size=8")
    linear = resolve_run(None, ["run.dir=run", *yarn, "model.rope_scaling.type=linear"]).config
    assert linear.at(8).model.rope_scaling.factor == 4
    for step in (9, 10):  # as if that command had been killed at the phase's start, or in it
        shutil.copytree("run/checkpoints/7", f"run/checkpoints/{step}")
        assert sizes(*yarn, "data.batch_size=8") == [8, 8, 2]
    for step in (7, 9, 10):
        shutil.rmtree(f"run/checkpoints/{step}")
    assert sizes("run.dir=branch", "run.fork=run", "data.seq_len=16") == [8, 8, 8]
    with pytest.raises(InputError, match="has reached step 6 without that"):
        sizes("phases=[{after: 5, data.batch_size: 2}]")
    Path("run/config.yaml").write_text(
        Path("run/config.yaml").read_text().replace("batch_size: 8", "batch_size: 6")
    )
    assert sizes() == [8, 6, 2]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("[{data.seq_len: 4}]", "needs `after`"),
        ("[{after: 3, optim.lr: 1}]", "can't set optim.lr"),
        ("[{after: 3, data.seq_len: 0}]", "data.seq_len=0"),
        ("[{after: 3, data.seq_len: 4}, {after: 3, run.seed: 1}]", "two phases after step 3"),
        ("[{after: 3, model.rope_scaling.kind: yarn}]", "unknown key"),
    ],
)
def test_a_wrong_phase_is_refused(phases, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [f"phases={phases}"])


def test_tokens_are_counted_through_a_ramp_and_phases():
    ramp = ["data.start_batch_size=2", "data.ramp_steps=4", "data.batch_size=8", "data.seq_len=10"]
    phases = "phases=[{after: 3, data.seq_len: 20}, {after: 6, data.batch_size: 1}]"
    config = load_config(None, [*ramp, phases, "run.tokens=521"])
    assert [config.tokens_at(step) for step in range(1, 9)] == [20, 20, 40, 80, 160, 160, 20, 20]
    assert config.steps == config.at(7).steps == 9


def test_a_cooldown_holds_the_peak_until_its_last_steps():
    keys = ["optim.lr=1", "optim.final_lr_fraction=0", "optim.schedule=wsd", "optim.decay_steps=4"]
    optim = load_config(None, keys).optim
    assert [learning_rate(optim, step, 104) for step in range(100, 105)] == [1, 0.75, 0.5, 0.25, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "devices"),
    [("compute.dtype=int16", 1), ("mesh.ici.context=2 optim.accumulate=2", 4)],
)
def test_a_sources_training_loss_is_that_of_its_rows(layout, devices):
    """At a rate of nearly 0, the checkpoint scores the rows as the step did."""
    keys = ["run.dir=run", "run.steps=1", "optim.lr=1e-12", "model.init_std=0.3", *layout.split()]
    Path("q.jsonl").write_text('{"q": "Why?", "completion": "So."}\n' * 9)
    train("data.train={a.jsonl: 1, q.jsonl: {prompt_field: q}}", *keys, devices=devices)
    nats = {}
    for row in inspected("run", "--step", 1, "--by-loss", "--devices", 1)["rows"]:
        for one in filter(lambda one: one["loss"], row["documents"]):
            nats.setdefault(one["source"], []).extend([one["loss"]] * one["trained_tokens"])
    expected = {source: np.mean(losses) for source, losses in nats.items()}
    assert column("run", "source_loss")[0] == pytest.approx(expected, rel=2e-3)
    assert abs(np.diff([*expected.values()])) > 0.05


def test_epochs_set_the_length_and_a_loaded_model_gets_three_and_a_first_evaluation():
    Path("a.txt").write_text("x" * 16 * 20)
    keys = ["data.train=a.txt", "data.eval=b.jsonl"]
    assert train(*keys, "run.dir=run", "run.epochs=2")["steps"] == 5
    base = resume("run.dir=run", "run.epochs=2.5")
    assert (base["steps"], base["initial_eval_loss"]) == (7, None)
    tuned = train(*keys, "run.dir=tuned", "model.load=run")
    assert (tuned["steps"], tuned["initial_eval_loss"]) == (8, pytest.approx(base["eval_loss"]))
    with pytest.raises(InputError, match="no epochs"):
        train("data.train=synthetic", "run.epochs=1")


def test_a_spike_stands_out_of_a_falling_loss_and_noise_does_not():
    noise = np.random.default_rng(0).normal(0, 0.03, 3000)
    losses = (2 + 3 * np.exp(-np.arange(3000) / 30) + noise).tolist()
    assert not any(stands_out(losses[n], losses[max(n - 128, 0) : n], 6, 0.05) for n in range(3000))
    assert stands_out(losses[100] + 0.5, losses[:100], 6, 0.05)
    assert losses[100] + 0.5 < np.mean(losses[:100]) + np.std(losses[:100])


@pytest.mark.parametrize(
    ("later", "loss", "grad_norm", "said"),
    [
        (9, 9, 9, False),
        (99, 4, 2, False),
        (99, 6, 2, True),
        (99, 4, np.nan, True),
        (2000, 4, 2, True),
    ],
)
def test_a_spike_is_said_if_it_is_higher_than_the_last_or_long_after(later, loss, grad_norm, said):
    last = {"step": 100, "loss": 5, "grad_norm": 3}
    assert is_news({"step": 100 + later, "loss": loss, "grad_norm": grad_norm}, last) == said


@pytest.mark.slow
def test_a_spike_that_was_rolled_back_leads_to_its_document_and_later_phases_go_on_after_it():
    keys = [*FLAT, "data.train=a.jsonl", "data.eval=b.jsonl", "faults.spikes=rollback"]
    keys += ["checkpoint.every=10", "phases=[{after: 160, data.seq_len: 32}]", "run.steps=165"]
    lines = [json.dumps({"text": f"{seed % 5} is the number"}) + "\n" for seed in range(1600)]
    Path("a.jsonl").write_text("".join(lines))
    row = inspected(*TINY, *keys, "--step", 145)["rows"][0]["documents"]
    line = max(row, key=lambda one: one["tokens"])["line"]
    size = len(json.loads(lines[line - 1])["text"].encode())  # so that every row stays where it is
    lines[line - 1] = json.dumps({"text": "#" * size}) + "\n"
    Path("a.jsonl").write_text("".join(lines))
    train(*keys, "run.dir=run")
    spike = next(one for one in events("run", "spike") if one["step"] == 145)
    rows = inspected(*shlex.split(spike["command"])[2:], "--by-loss")["rows"]
    worst = max((one for row in rows for one in row["documents"]), key=lambda one: one["excess"])
    assert (spike["action"], worst["line"]) == ("rollback", line)

    examples = RunFolder("run").saved.position(165)["examples"]
    assert examples > 165 * 8
    assert inspected("run", "--step", 165)["rows"][-1]["example"] == examples - 1
    resume("run.fork=run/checkpoints/160", "run.dir=again")
    assert_same_run("run", "again")


@pytest.mark.slow
def test_a_sweep_forks_each_trial_and_ranks_them_on_the_parents_text():
    train(*FLAT, "data.train=a.jsonl", "run.dir=parent", "run.steps=2")
    mixtures = "data.train={a.jsonl: 1, b.jsonl: 1},{a.jsonl: 1, c.jsonl: 1}"
    line = ["run.fork=parent", "run.steps=4", mixtures, "run.dir=sweep", "--parallel", 1]
    runs = command_json("sweep", *line, "--devices", 1)["runs"]
    first, second = (column(run["dir"], "loss") for run in runs)
    assert first[:2] == second[:2] == column("parent", "loss")
    assert first[2:] != second[2:]
    for run in runs:
        scores = rows_of(run["dir"])[-1]["eval_sources"][str(Path("a.jsonl").absolute())]
        assert run["eval_loss"] == pytest.approx(scores["loss"])
