"""The batch ramp, saved executables, the phases of a start and the profile."""

import gzip
from pathlib import Path

import jax
import numpy as np
import pytest
from support import TINY, column, packed_batch, rows_of, train, write_corpus

import slicewise
from slicewise.data.datasets import TrainSet
from slicewise.parallel.mesh import batch_reader
from slicewise.spec.config_file import load_config
from slicewise.training import executables
from slicewise.training.executables import compile_train_step
from slicewise.training.program import Program
from slicewise.training.state import initial_state
from slicewise.training.step import Controls

RAMP = ("data.start_batch_size=2", "data.ramp_steps=4", "optim.accumulate=2")


@pytest.mark.slow
def test_a_ramp_keeps_the_order_of_the_data_and_resumes_exactly(monkeypatch):
    keys, read, batch = (f"data.train={write_corpus()}", *RAMP), [], TrainSet.batch
    keys += ("optim.schedule=constant", "optim.warmup_steps=0")
    monkeypatch.setattr(TrainSet, "batch", lambda self, n: read.extend(n) or batch(self, n))
    result = train(*keys, "run.dir=whole", "run.tokens=440")
    assert read == list(range(28))
    assert column("whole", "tokens") == [32, 64, 128, 192, 320, 448]
    assert (result["steps"], result["tokens"]) == (6, 448)
    train(*keys, "run.dir=parts", "run.steps=3")
    train(*keys, "run.dir=parts", "run.steps=6")
    assert column("parts", "loss") == column("whole", "loss")
    with pytest.raises(slicewise.InputError, match="start_batch_size=2 does not divide over 4"):
        train(*keys, devices=4)


def test_a_saved_step_is_run_without_compiling_and_only_for_its_own_config(monkeypatch):
    keys = (
        "data.train=synthetic",
        "run.steps=5",
        "mesh.slices=2",
        "diloco.sync_every=2",
        "diloco.lr=0.77",
    )
    keys += ("optim.beta1=0.87",)  # like no other test's steps, so that these are not in the cache
    program = Program.on(load_config(None, [*TINY, *keys]), jax.devices()[:2])
    compiled = executables.compile_all(program)
    for _ in range(2):  # an earlier one is replaced
        executables.save(program, compiled, "step.zip")
    keys += ("optim.lr=0.01", "run.seed=3")
    train(*keys, "run.dir=compiled", devices=2)
    monkeypatch.setattr(executables, "_compile", None)
    train(*keys, "run.dir=loaded", "compute.executable=step.zip", devices=2)
    assert column("loaded", "loss") == column("compiled", "loss")
    with pytest.raises(slicewise.InputError, match=r"optim\.beta2=0\.95, not 0\.9;.*the mesh"):
        train(*keys, "compute.executable=step.zip", "optim.beta2=0.9", devices=4)
    Path("step.zip").write_bytes(Path("step.zip").read_bytes()[:-99])
    with pytest.raises(slicewise.InputError, match="can't be read"):
        train(*keys, "compute.executable=step.zip", devices=2)


def test_the_phases_of_a_start_are_recorded_and_a_profile_has_named_scopes():
    train(
        "data.train=synthetic", "run.dir=run", "run.steps=4", "profile.start=2", "profile.steps=2"
    )
    start, *events = rows_of("run", "events.jsonl")
    phases = events[: [event["event"] for event in events].index("compile") + 1]
    assert {"imports", "devices", "data", "initialize"} < {phase["event"] for phase in phases}
    ends = [start["time"]] + [phase["time"] for phase in phases]
    assert all(gap >= p["seconds"] - 1e-3 for gap, p in zip(np.diff(ends), phases, strict=True))
    (profile,) = Path("run").rglob("*.xplane.pb")
    for scope in (b"attention", b"mlp", b"loss", b"optimizer", b"embedding"):
        assert any(scope + end in profile.read_bytes() for end in (b"/", b")/"))
    assert b"fusion" in gzip.decompress(next(Path("run").rglob("perfetto*")).read_bytes())


@pytest.mark.parametrize("limit", ["max_loss", "max_grad_norm"])
def test_a_step_past_a_limit_changes_nothing(limit):
    program = Program.on(load_config(None, TINY), jax.devices()[:1])
    with jax.set_mesh(program.mesh):
        state = initial_state(program)
        before = jax.tree.map(np.array, state)
        batch = batch_reader(lambda _: packed_batch(8, 16, 257), program.batch)(0)
        controls = Controls(0.1, **{limit: 1e-3}).as_arguments()
        state, figures = compile_train_step(program)(state, {}, batch, controls)
    assert figures["skipped"] == 1
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), before)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="it needs a GPU")
@pytest.mark.parametrize("quantize", ["none", "int8", "fp8"])
def test_a_gpus_fast_paths_learn_as_the_plain_ones_do(quantize):
    keys = [f"data.train={write_corpus(documents=400)}", "model.width=128", "data.seq_len=128"]
    keys += ["model.kv_heads=2", "run.steps=40"]
    fast = train(
        *keys, "compute.dtype=auto", f"compute.quantize={quantize}", "run.dir=a", devices=None
    )
    plain = train(*keys, "compute.attention=reference", "run.dir=b", devices=None)
    assert fast["eval_loss"] == pytest.approx(plain["eval_loss"], rel=0.05)
