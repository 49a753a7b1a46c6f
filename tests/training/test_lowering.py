"""Traced steps that are kept for a later start."""

import os
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, TINY, column, finish, start_command

from slicewise.parallel import own_source, trace_cache
from slicewise.parallel.sharding import described
from slicewise.spec.config_file import load_config
from slicewise.spec.plugins import load_plugin
from slicewise.training.executables import _train_step
from slicewise.training.lowering import StateFunction
from slicewise.training.program import Program

TRACED = Path("own/traced")


@pytest.fixture
def restart(monkeypatch):
    """Makes this process as a command's is, with a package of one file."""

    def restart():
        monkeypatch.setattr(own_source, "_at_start", own_source._read())
        own_source.own_source.cache_clear()
        trace_cache.keep_traced_programs()

    Path("package/model").mkdir(parents=True)
    Path("package/model/layer.py").write_text('SCALE = os.getenv("MY_SCALE")')
    monkeypatch.setattr(own_source, "_PACKAGE", Path("package").absolute())
    monkeypatch.setattr(trace_cache, "_settings", {})
    monkeypatch.setenv("SLICEWISE_CACHE", "own")
    restart()
    yield restart
    own_source.own_source.cache_clear()


def program_of(*keys, devices=1):
    return Program.on(load_config(None, [*TINY, *keys]), jax.devices()[:devices])


def start(*keys, devices=1, body=lambda x, config: x * config.optim.beta1):
    """Whether a small step was traced, and what it makes of ones."""
    program, traced = program_of(*keys, devices=devices), []

    def step(x, program):
        traced.append(True)
        return body(x, program.config)

    like = described(program.mesh, (None,), (512,), np.float32)
    compiled = StateFunction(step, (like,), like).lower(program).compile()
    result = compiled(ones := jax.device_put(np.ones(512, np.float32), like.sharding) + 0)
    assert ones.is_deleted()
    return bool(traced), pytest.approx(float(result[-1]))


def test_all_that_tracing_can_read_is_in_the_key(restart, monkeypatch):
    assert start() == (True, 0.9)
    monkeypatch.setenv("SOME_JOBS_NUMBER", "7")
    assert start("run.dir=b", "run.seed=1", "run.steps=7", "optim.lr=1") == (False, 0.9)
    assert start("optim.beta1=0.5") == (True, 0.5)
    assert start(devices=2)[0]
    assert start("compute.attention=reference")[0]
    for change in (
        lambda: Path("package/model/layer.py").write_text('SCALE = os.getenv("MY_SCALE") # '),
        lambda: Path("package/kernels.so").write_bytes(b"\0"),
        lambda: monkeypatch.setenv("MY_SCALE", "2"),
        lambda: monkeypatch.setenv("LIBTPU_INIT_ARGS", "--flag"),
        lambda: monkeypatch.setattr(trace_cache, "_versions", lambda: {"optax": "9"}),
    ):
        change()
        restart()
        assert [start()[0], start()[0]] == [True, False]
    with jax.default_matmul_precision("highest"):
        restart()
    assert start()[0]


def test_a_large_constant_is_kept_with_its_step(restart):
    def body(x, config):
        return x * np.arange(512, dtype=np.float32)

    assert [start(body=body), start(body=body)] == [(True, 511), (False, 511)]


def test_nothing_is_kept_where_it_could_be_stale(restart):
    for lr in (0.1, 0.2):
        assert start(f"optim.lr={lr}", body=lambda x, config: x * config.optim.lr) == (True, lr)
    assert start(body=lambda x, _: x + jax.pure_callback(np.sum, jnp.float32(0), x)) == (True, 513)
    Path("package/model/layer.py").write_text("edited while the command starts")
    start()
    assert not TRACED.exists()
    restart()
    start()
    Path("plugin.py").touch()
    load_plugin("plugin.py")
    assert start()[0]


def test_a_damaged_entry_is_replaced_and_the_least_used_ones_make_room(restart, monkeypatch):
    start()
    (entry,) = TRACED.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        entry.write_bytes(damaged)
        assert [start(), start()] == [(True, 0.9), (False, 0.9)]
    monkeypatch.setattr(trace_cache, "_CACHE_BYTES", 2.5 * len(whole))
    start("optim.beta1=0.1")
    for file in TRACED.iterdir():
        os.utime(file, (1, 1 + (file != entry)))
    assert [start()[0], start("optim.beta1=0.2")[0], start()[0]] == [False, True, False]
    assert len([*TRACED.iterdir()]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "mesh.ici.tensor=2 model.experts=4 optim.name=muon compute.offload_optimizer=true",
        "mesh.slices=2 diloco.sync_every=2 mesh.ici.pipeline=2",
    ],
)
def test_the_compiler_gets_the_same_step_with_its_shardings_and_donation(restart, keys):
    program = program_of(*keys.split(), devices=4)
    step = _train_step(program)
    cold = step.lower(program)

    def never(*arguments, program):
        pytest.fail("it was traced")

    never.__name__ = step.function.__name__
    warm = step._replace(function=never).lower(program)
    # MLIR's bytecode drops the end of a source range that starts at column 0, as xdist's does.
    texts = (re.sub(r":0 to :\d+\)", ":0)", one.as_text(debug_info=True)) for one in (warm, cold))
    assert next(texts) == next(texts)
    assert (warm.args_info, warm.out_tree) == (cold.args_info, cold.out_tree)


@pytest.mark.slow
def test_a_warm_run_traces_nothing_and_has_the_same_losses_until_the_source_is_edited():
    shutil.copytree(ROOT / "src/slicewise", "src/slicewise")

    def edit(name, old, new):
        file = Path("src/slicewise", name)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def run(name):
        keys = *TINY, "data.train=synthetic", "run.steps=3", f"run.dir={name}"
        env = os.environ | {"PYTHONPATH": os.path.abspath("src"), "PYTHONDONTWRITEBYTECODE": ""}
        out, _ = finish(start_command("train", *keys, "compute.dtype=auto", env=env))
        return out.count("Tracing"), column(name, "loss")

    edit("training/step.py", "    if optim.clip_norm:", "    print('Tracing')\n    if True:")
    edit(
        "training/state.py", "return _start(program,", "return print('Tracing') or _start(program,"
    )
    traced, losses = run("cold")
    assert (traced, run("warm")) == (2, (0, losses))
    edit("training/step.py", "-lr, direction", "+lr, direction")
    traced, others = run("edited")
    assert traced == 2
    assert others[0] == losses[0] and others[1] != losses[1]
