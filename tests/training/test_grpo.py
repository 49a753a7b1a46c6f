"""GRPO's runs: what changes nothing, what is logged, and what a failure costs."""

import math
import os
import signal
from pathlib import Path

import pytest
from grpo_support import REWARD, SGD, set_up, train, write_rows
from store_support import answer
from support import (
    assert_close,
    column,
    command_json,
    finish,
    rows_of,
    saved_steps,
    saved_weights,
    start_command,
)

import slicewise
from slicewise import InputError, RunError
from slicewise.extend import register_reward
from slicewise.intake.resolve import resolve_config
from slicewise.spec.plugins import load_plugin
from slicewise.training import experience, grpo

SAMPLED = ("reward", "completion_length", "frac_reward_zero_std", "eval_reward")


@pytest.fixture
def keys():
    keys = set_up()
    load_plugin("letters.py")
    return keys


def events_of(folder, kind):
    return [one for one in rows_of(folder, "events.jsonl") if one["event"] == kind]


def assert_same_run(folder, reference):
    for key in SAMPLED:
        assert column(folder, key) == pytest.approx(column(reference, key), abs=1e-6), key
    assert column(folder, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-4)
    assert_close(saved_weights(folder), saved_weights(reference))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("objective.rewards=[]", "set objective.rewards to any of exact_match, last_number"),
        ("objective.rewards=exact", "the reward exact is unknown"),
        ("objective.rewards=regex", "set objective.pattern"),
        ("objective.rewards=regex objective.pattern=(", "is no regular expression"),
        ("objective.rewards=regex objective.pattern=[0-9]", r"inside \(\?:"),
        ("objective.reward_weights=1,2", "a weight for each reward"),
        ("objective.generations=1", "objective.generations=1"),
        ("diloco.sync_every=2", "diloco.sync_every=0"),
    ],
)
def test_options_that_can_not_work_are_refused(keys, given, words):
    with pytest.raises(InputError, match=words):
        resolve_config(None, [*keys, *given.split()])


@pytest.mark.parametrize("axis", ["context", "pipeline"])
def test_an_axis_that_can_not_sample_is_refused_by_name(keys, axis):
    with pytest.raises(InputError, match=f"grpo.*{axis}|{axis}.*grpo"):
        train(*keys, f"mesh.ici.{axis}=2", devices=2)


@pytest.mark.slow
def test_a_run_learns_logs_its_metrics_and_shows_its_samples_as_text(keys):
    rows = [{"prompt": f"<b>{n}</b>", "target": 0} for n in range(40)]
    register_reward("short", lambda completion_ids: [1 / len(ids) for ids in completion_ids])
    own = ["objective.rewards=short,letters", "objective.reward_weights=2,0", "optim.lr=0.01"]
    own += [f"data.train={write_rows(rows)}", "faults.spikes=skip", "faults.spike_sigmas=20"]
    result = train(*keys, *own, "run.steps=40", "run.dir=run")
    assert result["initial_eval_reward"] < 1.2 and result["eval_reward"] > 1.9
    assert result["eval_loss"] == -result["eval_reward"]
    first, *_, last = rows_of("run")
    assert first["reward"] == pytest.approx(2 * first["reward_short"])
    assert first["entropy"] > 3 > last["entropy"] and first["frac_reward_zero_std"] < 1
    assert (last["frac_reward_zero_std"], last["loss"], last["grad_norm"]) == (1, 0, 0)
    assert not any(column("run", "skipped")) and not any(column("run", "clip_ratio"))
    assert 0 < max(column("run", "logprob_gap")) < 1e-4
    page = Path("run/report.html").read_text()
    assert "Prompt: &lt;b&gt;" in page and "step 0, reward" in page.lower()
    assert page.index("Reward against tokens") < page.index("Loss against tokens")
    assert "has a held-out reward of" in " ".join(slicewise.analyze(["run"])["findings"])


@pytest.mark.slow
def test_accumulation_sharding_hosts_and_saved_work_change_nothing(keys, monkeypatch):
    keys += [*SGD, "optim.lr=0.1", "run.steps=2", "objective.importance_sampling_level=sequence"]
    with monkeypatch.context() as plain:
        plain.setattr(experience, "can_share", lambda model: False)
        plain.setattr(experience, "_only_advantages_teach", lambda config: False)
        plain.setattr(grpo, "_policy_gradient", grpo._clipped)
        train(*keys, "run.dir=plain")

    counts = "    print(len(completions), file=open('calls.txt', 'a'))\n    return"
    Path("counted.py").write_text(REWARD.replace("    return", counts))
    command_json("launch", "--hosts=2", "--devices=1", "--plugin=counted.py", *keys, "run.dir=two")
    assert sum(map(int, Path("calls.txt").read_text().split())) == 4 * (3 + 4 + 4 + 3)
    assert_same_run("two", "plain")

    monkeypatch.setattr(experience, "_LEAST_FLOPS", 0)
    train(*keys, "run.dir=sharded", "mesh.ici.tensor=2", "optim.accumulate=2", devices=4)
    assert_same_run("sharded", "plain")
    assert min(column("sharded", "length_share")) < 1


@pytest.mark.slow
def test_a_run_that_is_killed_between_two_updates_resumes_to_the_same_bits(keys, monkeypatch):
    fatal = """
    import os
    print(ascii(completions), file=open(os.environ["SEEN"], "a"))
    if "FATAL" in os.environ and len(open(os.environ["SEEN"]).readlines()) == 4:
        while not os.path.exists("killed/checkpoints/3"): pass
        os.kill(os.getpid(), 9)  # at step 5, after the evaluation and two rollouts
    return"""
    Path("fatal.py").write_text(REWARD.replace("\n    return", fatal).replace("letters", "fatal"))
    load_plugin("fatal.py")
    keys += ["objective.iterations=2", "objective.beta=0.1", "lora.rank=2", "optim.lr=0.01"]
    keys += ["run.steps=6", "checkpoint.every=3", "objective.rewards=fatal"]

    def completions_of(name):
        monkeypatch.setenv("SEEN", f"{name}.txt")
        train(*keys, f"run.dir={name}")
        return Path(f"{name}.txt").read_text().splitlines()

    whole = completions_of("whole")
    env = os.environ | {"SEEN": "killed.txt", "FATAL": "1"}
    command = "train", *keys, "run.dir=killed", "--plugin=fatal.py", "--devices=1"
    finish(start_command(*command, env=env), -signal.SIGKILL)
    assert saved_steps("killed") == [3]
    assert completions_of("killed") == whole[:4] + whole[3:]
    for key in (*SAMPLED, "loss", "kl", "clip_ratio"):
        assert column("killed", key) == column("whole", key)
    assert column("whole", "kl")[0] == 0 < column("whole", "kl")[-1]
    assert_close(saved_weights("killed"), saved_weights("whole"), tolerance=0)


@pytest.mark.slow
def test_a_failing_reward_is_reported_with_its_row_and_loses_no_step(keys):
    rows = [{"prompt": f"Row {n}", "line": n + 1} for n in range(8)]
    broken = Path("broken")

    def fragile(completions, line):
        if 3 in line or (broken.exists() and len(rows_of("run")) >= 2):
            raise KeyError("no such thing")
        return [
            math.nan if n == 6 else len(text) for n, text in zip(line, completions, strict=True)
        ]

    register_reward("fragile", fragile)
    write_rows(rows[:1], "held.jsonl")
    keys += [f"data.train={write_rows(rows)}", "data.eval=held.jsonl", "objective.rewards=fragile"]
    train(*keys, "run.dir=whole", "run.steps=6")
    failures = {one["row"][-6:]: one["error"] for one in events_of("whole", "reward_failure")}
    assert sorted(failures) == ["line 3", "line 6"] and "returned nan" in failures["line 6"]
    assert f"KeyError: 'no such thing' ({__file__}" in failures["line 3"]
    assert sum(column("whole", "frac_reward_failed")) == 6 / 4

    broken.touch()
    with pytest.raises(RunError, match=r"fragile failed on .*line \d.*saved at step") as stop:
        train(*keys, "run.dir=run", "run.steps=6", "eval.every=1")
    saved = saved_steps()[-1]
    assert f"step {saved}" in str(stop.value) and saved == len(rows_of("run"))
    broken.unlink()
    train(*keys, "run.dir=run", "run.steps=6")
    assert_close(saved_weights("run"), saved_weights("whole"), tolerance=0)

    with pytest.raises(InputError, match=r"held.jsonl, line 1: there is no column 'answer'"):
        train(*keys, "run.dir=none", "objective.rewards=exact_match")


@pytest.mark.slow
def test_repeated_updates_in_int16_go_on_when_a_file_is_added_to_the_data(keys):
    Path("rows").mkdir()
    Path("prompts.jsonl").rename("rows/a.jsonl")
    keys += ["data.train=rows", "objective.iterations=2", "run.dir=run"]
    keys += ["compute.dtype=int16", "lora.rank=2", "optim.lr=0.05"]
    train(*keys, "run.steps=4")
    write_rows([{"prompt": f"{n}:", "target": 5} for n in range(30)], "rows/b.jsonl")
    train(*keys, "run.steps=8")
    rewards = column("run", "reward")
    assert rewards[::2] == rewards[1::2] and max(rewards[:4]) <= 3 < max(rewards[4:])
    assert 0 < max(column("run", "logprob_gap")) < 2e-3
    shown = [answer("inspect", "run.dir=run", "--step", n)["rows"][0]["example"] for n in (2, 3, 4)]
    assert shown == [0, 4, 4]
