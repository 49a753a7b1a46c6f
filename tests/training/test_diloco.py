import jax
import numpy as np
import plain_model
import pytest
from support import (
    TINY,
    assert_close,
    column,
    corpus_of,
    mesh_of,
    saved_weights,
    train,
    write_corpus,
)

from slicewise import InputError
from slicewise.data.corpus import make_datasets
from slicewise.parallel.collectives import find_collectives
from slicewise.spec.config import DataConfig
from slicewise.spec.config_file import load_config
from slicewise.training.executables import compile_all
from slicewise.training.program import Program
from slicewise.training.state import initial_state

SGD = ["optim.name=sgd", "optim.lr=0.2", "optim.clip_norm=0", "optim.weight_decay=0"]
DILOCO = ["diloco.sync_every=2", "mesh.slices=2", "optim.schedule=constant", "optim.warmup_steps=0"]


def test_the_inner_step_sends_only_its_figures_between_slices():
    program = Program(load_config(None, [*TINY, *DILOCO]), mesh_of(dcn_data=2))
    inner, outer = (
        sum(one.bytes for one in find_collectives(compiled.as_text()))
        for compiled in compile_all(program).by_name.values()
    )
    assert inner <= 16
    assert outer == 4 * sum(one.size for one in program.table.values())


@pytest.mark.slow
def test_two_rounds_and_a_half_follow_the_paper():
    keys = [
        *SGD,
        *DILOCO,
        "data.train=synthetic",
        "data.batch_size=2",
        "run.steps=5",
        "model.layers=1",
    ]
    config = load_config(None, [*TINY, *keys])
    train(*keys, "run.dir=run", devices=2)

    with jax.set_mesh(mesh := mesh_of(dcn_data=2)):
        shared = jax.device_get(initial_state(Program(config, mesh)).shared)
    data, _ = make_datasets([corpus_of("synthetic")], DataConfig(seq_len=16), seed=0)
    slices, momentum = [shared, shared], dict.fromkeys(shared, 0)
    for step in range(5):
        for n, own in enumerate(slices):
            _, gradients = plain_model.loss_and_gradients(
                own, data.batch([2 * step + n]), config.model
            )
            slices[n] = {path: own[path] - 0.2 * gradients[path] for path in own}
        mean = {path: (slices[0][path] + slices[1][path]) / 2 for path in shared}
        if step % 2:
            change = {path: shared[path] - mean[path] for path in shared}
            momentum = {path: 0.5 * momentum[path] + change[path] for path in shared}
            shared = {p: shared[p] - 0.8 * (change[p] + 0.5 * momentum[p]) for p in shared}
            slices = [shared, shared]
    assert_close(saved_weights("run"), mean)


@pytest.mark.slow
def test_a_resume_in_mid_round_is_exact_and_the_layout_within_a_slice_changes_nothing():
    keys = [*DILOCO, f"data.train={write_corpus()}", "model.layers=4", "optim.eps=1e-4"]
    train(*keys, "run.steps=6", "run.dir=plain", devices=2)
    keys += [
        "mesh.ici.pipeline=2",
        "compute.interleave=2",
        "mesh.ici.tensor=2",
        "optim.accumulate=2",
    ]
    for folder, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        train(*keys, f"run.steps={steps}", f"run.dir={folder}", devices=8)
    whole, parts = saved_weights("whole"), saved_weights("parts")
    assert all(np.array_equal(whole[path], parts[path]) for path in whole)
    assert column("whole", "loss") == pytest.approx(column("plain", "loss"), abs=1e-4)
    with pytest.raises(InputError, match=r"DiLoCo on 1 slice\(s\) \(was 2\)"):
        train(*keys, "run.steps=8", "run.dir=parts", "mesh.slices=1", devices=4)
