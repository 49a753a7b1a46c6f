"""Bad numbers, bad replicas, hangs and delays, put into real runs of one process."""

import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from faults import before_steps, change_replica
from support import TINY, column, rows_of, saved_weights, train, write_corpus

from slicewise import RunError
from slicewise.data.datasets import TrainSet
from slicewise.spec.errors import Corrupted
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training import callbacks
from slicewise.training.hardware_checks import outliers

RUN = ["run.dir=run", "optim.schedule=constant", "optim.warmup_steps=1"]


@pytest.fixture
def keys():
    return [*RUN, f"data.train={write_corpus(documents=400)}"]


def events(kind, folder="run"):
    return [row for row in rows_of(folder, "events.jsonl") if row["event"] == kind]


def saved_steps(folder="run"):
    return [row["step"] for row in events("save", folder)]


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, saved_weights(first), saved_weights(second))


def spoil_batches(monkeypatch, steps, **fields):
    read = TrainSet.batch

    def batch(self, examples):
        sound = read(self, examples)
        if examples[0] // 8 + 1 not in steps:
            return sound
        return sound._replace(**{k: np.full_like(sound.tokens, v) for k, v in fields.items()})

    monkeypatch.setattr(TrainSet, "batch", batch)


@pytest.fixture
def nan_token(monkeypatch):
    """A byte that the corpus lacks, whose embedding is NaN, so that it makes a NaN batch."""

    def poison(step, state):
        table = state.weights["embedding"]
        return state._replace(weights=state.weights | {"embedding": table.at[1].set(np.nan)})

    before_steps(monkeypatch.setattr, poison)
    return 1


def test_a_nan_batch_changes_no_weights_and_puts_off_the_save(keys, monkeypatch, nan_token):
    spoil_batches(monkeypatch, [4], tokens=nan_token)
    train(*keys, "run.dir=three", "run.steps=3")
    train(*keys, "run.dir=four", "run.steps=4")
    assert_same_weights("three", "four")
    assert math.isfinite(train(*keys, "run.steps=8", "checkpoint.every=2")["eval_loss"])
    assert column("run", "skipped") == [0, 0, 0, 1, 0, 0, 0, 0]
    assert (column("run", "loss")[3], saved_steps()) == (None, [2, 5, 6, 8])


def test_a_run_of_nan_batches_stops_and_names_the_last_good_checkpoint(
    keys, monkeypatch, nan_token
):
    spoil_batches(monkeypatch, range(4, 99), tokens=nan_token)
    message = "loss is nan at steps 4 to 6, and the last good checkpoint is step 2"
    with pytest.raises(RunError, match=message):
        train(*keys, "run.steps=20", "checkpoint.every=2", "faults.bad_steps=3")
    assert (saved_steps(), events("failure")[0]["cause"]) == ([2], "diverged")


def test_a_spike_is_skipped_if_asked_and_alike_after_a_resume(keys, monkeypatch):
    spoil_batches(monkeypatch, [40], targets=2)
    train(*keys, "run.steps=44", "run.dir=ignored")
    assert not any(column("ignored", "skipped"))
    train(*keys, "run.steps=44", "faults.spikes=skip")
    for steps in (39, 40, 44):
        train(*keys, f"run.steps={steps}", "faults.spikes=skip", "run.dir=parts")
        shutil.copytree("parts", f"at{steps}")
    assert [row["step"] for row in rows_of("run") if row["skipped"]] == [40]
    assert column("parts", "loss") == column("run", "loss")
    assert_same_weights("at39", "at40")


def test_a_rollback_goes_on_from_the_checkpoint_with_the_data_after_the_spike(keys, monkeypatch):
    keys += ["run.steps=44", "checkpoint.every=30"]
    with monkeypatch.context() as patch:
        spoil_batches(patch, [40], targets=2)
        result = train(*keys, "faults.spikes=rollback")
    assert [row["spike"] for row in events("rollback")] == [40]
    assert result["wall_seconds"]["lost"] > 0

    read = TrainSet.batch  # the same run by other means: batches 31 to 40 are not in the data
    without = lambda self, examples: read(self, [n + 80 * (n >= 240) for n in examples])  # noqa: E731
    monkeypatch.setattr(TrainSet, "batch", without)
    train(*keys, "run.dir=plain")
    assert column("run", "loss") == column("plain", "loss")


def test_one_changed_bit_in_a_replica_stops_the_run_before_it_is_saved(keys, monkeypatch):
    keys += ["mesh.ici.data=2", "run.steps=6", "checkpoint.every=2", "faults.checksum_every=100"]
    before_steps(
        monkeypatch.setattr, lambda n, state: change_replica(state, 3) if n == 4 else state
    )
    with pytest.raises(Corrupted, match=r"after step 4, weights\.embedding is not as in the other"):
        train(*keys, devices=4)
    assert (saved_steps(), events("failure")[0]["cause"]) == ([2], "corruption")


def test_a_replayed_step_changes_nothing_unless_its_result_differs(keys, monkeypatch):
    train(*keys, "run.steps=4", "run.dir=plain")
    train(*keys, "run.steps=4", "faults.replay_every=2")
    assert_same_weights("run", "plain")
    # The third call of a run that resumes after step 4 is the second go at step 6.
    before_steps(
        monkeypatch.setattr, lambda n, state: change_replica(state, 0) if n == 3 else state
    )
    with pytest.raises(Corrupted, match=r"step 6 gave weights\.embedding another value.*on host 0"):
        train(*keys, "run.steps=8", "faults.replay_every=2")


def test_a_run_saves_by_the_clock(keys, monkeypatch):
    before_steps(monkeypatch.setattr, lambda n, state: time.sleep(0.3 * (n == 3)) or state)
    train(*keys, "run.steps=5", "checkpoint.every=0", "checkpoint.seconds=0.3")
    assert 3 in saved_steps()


def test_each_injected_delay_shows_in_its_own_part_of_the_wall_time(keys, monkeypatch):
    def delay(owner, name, when=lambda *_: True):
        plain = getattr(owner, name)
        slow = lambda *a, **k: time.sleep(0.5 * when(*a)) or plain(*a, **k)  # noqa: E731
        monkeypatch.setattr(owner, name, slow)

    def fail(call, state):
        if call == 15:
            time.sleep(0.5)
            raise OSError("made up")
        return state

    keys += ["run.steps=20", "checkpoint.every=10"]
    began = time.time()
    with monkeypatch.context() as patch, pytest.raises(RunError, match="made up"):
        before_steps(patch.setattr, fail)
        train(*keys)
    time.sleep(0.5)
    delay(TrainSet, "batch", lambda _, examples: examples[0] == 80)  # nothing hides the first
    delay(Checkpoints, "save")
    delay(Checkpoints, "restore")
    delay(callbacks, "evaluate")
    result = train(*keys)
    parts, wall = result["wall_seconds"], events("stop")[0]["time"] - began
    for part in ("data_wait", "save", "restore", "evaluation", "lost", "downtime"):
        assert parts[part] >= 0.35, part
    assert sum(parts.values()) == pytest.approx(wall, rel=0.02)
    stepping = sum(column("run", "step_seconds")) - parts["data_wait"]
    assert parts["steps"] == pytest.approx(stepping, abs=0.25 + parts["other"])
    assert result["failures"] == 1


def test_a_host_stands_out_only_by_a_margin():
    sound = [0.01, 0.0, 0.004]
    assert outliers([sound, [0.04, 0.03, 0.0055], sound]) == {}
    found = outliers([sound, [0.4, 0.0, 0.004], [0.0, 0.2, 0.009]])
    assert [*found] == [(1, "data"), (2, "stalls"), (2, "chips")]
    assert found[2, "chips"] == "host 2 takes 9 ms for a matmul, against 4 on a typical host"


@pytest.mark.slow
def test_a_hang_becomes_exit_code_76_with_every_threads_stack(keys):
    script = Path(__file__).parents[1] / "faults.py"
    arguments = [sys.executable, script, "hang", "train", *TINY, *keys, "run.steps=1e6"]
    ended = subprocess.run([*arguments, "faults.hang_seconds=2"], capture_output=True, text=True)
    assert ended.returncode == 76
    assert "no progress for 2 seconds after step" in ended.stderr.splitlines()[-1]
    (failure,) = events("failure")
    for stacks in (ended.stderr, failure["stacks"]):
        assert "Thread MainThread" in stacks and "in hang" in stacks


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "mesh.slices=2 diloco.sync_every=2 mesh.ici.tensor=2 optim.name=muon",
        "mesh.dcn.pipeline=2 mesh.ici.expert=2 model.experts=2",
    ],
)
def test_sound_hardware_passes_both_checks_in_other_layouts(keys, layout):
    checks = ["faults.checksum_every=1", "faults.replay_every=2", "run.steps=3"]
    train(*keys, *layout.split(), *checks, devices=4)
    assert len(events("verify")) == 4
