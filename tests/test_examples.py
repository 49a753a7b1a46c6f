"""The one-file examples, as users run them."""

import ast

import numpy as np
import pytest
from support import (
    ROOT,
    assert_close,
    column,
    rows_of,
    saved_weights,
    train,
    use_example,
    write_corpus,
)

import slicewise

EXAMPLES = {
    "label_smoothing": "objective.name=smoothed objective.smoothing=0.2",
    "short_conv": "model.layer_kinds=[conv,attention] model.layers=4",
    "dropout_mlp": "model.mlp_block=drop model.options.drop.rate=0.3",
}
SGD = ["optim.name=sgd", "optim.lr=0.3", "run.steps=3"]


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_an_example_is_short_and_imports_nothing_internal(file):
    text = file.read_text()
    assert file.stem in EXAMPLES and len(text.splitlines()) <= 40
    imports = [node for node in ast.walk(ast.parse(text)) if "Import" in type(node).__name__]
    ours = {node.module for node in imports if "slicewise" in ast.unparse(node)}
    assert ours == {"slicewise.extend"}


def assert_trains_alike(name, layout):
    use_example(name)
    keys = [*EXAMPLES[name].split(), *SGD, f"data.train={write_corpus()}"]
    train(*keys, "run.dir=one")
    train(*keys, "run.dir=many", *layout.split(), devices=8)
    for key in rows_of("one")[0].keys() - {"step_seconds", "mfu", "emfu"}:
        assert column("many", key) == pytest.approx(column("one", key), rel=1e-4)
    assert_close(saved_weights("many"), saved_weights("one"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_trains_the_same_on_a_sharded_mesh_and_samples_what_its_logits_say(name):
    assert_trains_alike(name, "mesh.ici.data=2 mesh.ici.tensor=2 optim.accumulate=2")
    prompts = [[*b"the"], [*b"lazy dog"]]
    model = slicewise.load("many", devices=4)
    for prompt, sample in zip(
        prompts, model.generate(["the", "lazy dog"], max_tokens=6, temperature=0), strict=True
    ):
        new = sample["token_ids"]
        logits = model.logits([prompt + new])[0, len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == new


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("label_smoothing", "mesh.ici.context=2 mesh.ici.pipeline=2 mesh.ici.tensor=2"),
        ("short_conv", "mesh.ici.pipeline=2 mesh.slices=2"),
        ("dropout_mlp", "mesh.ici.context=2 mesh.ici.pipeline=2 mesh.slices=2"),
    ],
)
def test_it_trains_the_same_on_the_other_axes(name, layout):
    assert_trains_alike(name, layout)


def test_the_convolution_is_refused_on_the_context_axis_and_left_off_it_by_the_planner():
    use_example("short_conv")
    with pytest.raises(slicewise.InputError, match="conv does not support the mesh's context axis"):
        train("model.attention_block=conv", "mesh.ici.context=2", devices=2)
    keys = ["model.width=1024", "model.heads=8", "data.seq_len=65536", "data.batch_size=2"]

    def uses_context(*more):
        layouts = slicewise.plan(None, [*keys, *more], on="v5p-8", top=20)["layouts"]
        return any("context" in key for one in layouts for key in one["overrides"])

    assert uses_context() and not uses_context("model.attention_block=conv")


@pytest.mark.slow
def test_dropout_changes_the_loss_and_is_the_same_after_a_resume():
    use_example("dropout_mlp")
    keys = ["model.mlp_block=drop", "data.train=synthetic", "optim.warmup_steps=0"]
    keys += ["optim.schedule=constant"]
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        train(*keys, f"run.dir={folder}", f"run.steps={steps}")
    train(*keys, "run.dir=plain", "run.steps=4", "model.options.drop.rate=0")
    assert column("parts", "loss") == column("whole", "loss")
    assert not np.isclose(column("plain", "loss"), column("whole", "loss"), rtol=1e-6).any()
