"""What many tests share: small inputs, and ways to run the product."""

import html
import json
import math
import os
import random
import re
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh
from store_support import store_of

import slicewise
from slicewise.checks.inputs import as_stored
from slicewise.data.corpus import open_parts, tokenizer_for
from slicewise.data.packing import Span, pack
from slicewise.data.sources import train_and_eval_parts
from slicewise.intake.request import new_request
from slicewise.intake.with_data import with_data, with_tokenizer
from slicewise.model.weights import describe_stored
from slicewise.parallel.mesh import make_mesh
from slicewise.parallel.sharding import described
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.config import DataConfig, LoraConfig, ObjectiveConfig, OptimConfig
from slicewise.spec.config_file import load_config
from slicewise.spec.kernels import KERNELS
from slicewise.spec.mesh import stages
from slicewise.spec.parameters import parameter_table, trained_table
from slicewise.spec.plugins import load_plugin
from slicewise.spec.stored import Stages
from slicewise.training.executables import _train_step
from slicewise.training.gradients import sums_and_gradients
from slicewise.training.objective import BASE, objective_sums
from slicewise.training.program import Program
from slicewise.training.step import with_seeds

ROOT = Path(__file__).parents[1]
TINY = [
    *("model.layers=2", "model.width=32", "model.heads=4", "data.seq_len=16"),
    *("data.batch_size=8", "compute.dtype=float32"),
]


def full_speed():
    """The environment for a command that computes more than it compiles."""
    return {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not distributed with the project; see docs/contributing.md")
    return path


def prose(words, seed=0):
    choose = random.Random(seed).choice
    vocabulary = ["the", "quick", "fox", "naïve", "日本", "jumps,", "over.\n", "lazy", "dog\n\n"]
    return " ".join(choose(vocabulary) for _ in range(words))


def write_corpus(path="corpus.jsonl", documents=40, seed=0):
    rows = [{"text": prose(3 + index % 9, seed + index)} for index in range(documents)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def no_progress(label, total):
    return nullcontext(lambda done, remark: None)


def corpus_of(source, progress=no_progress, **keys):
    data = DataConfig(train=source, **keys)
    tokenizer = tokenizer_for(data)
    return open_parts(train_and_eval_parts(data), data, tokenizer, tokenizer.size, progress)[0]


def datasets_of(source, **keys):
    """What a run trains on and evaluates."""
    request = new_request({"data": {"train": source, "seq_len": 128, **keys}})
    _, data = with_data(*with_tokenizer(request), no_progress)
    return data.train_set(1), data.eval_set(1)


def documents_of(source, **keys):
    """Each document's tokens, after a trip through the token store."""
    store = corpus_of(str(source) if isinstance(source, Path) else source, **keys).spans[0].store
    tokens, opens = store.read(0, store.tokens)
    return [part.tolist() for part in np.split(tokens, np.flatnonzero(opens)[1:])]


def span_of(documents):
    store = store_of(documents)
    return Span(store, [(0, store.tokens)])


def packed_batch(rows, seq_len, vocab_size, seed=0):
    """Rows of a few documents each, and the last one part padding."""
    generator = np.random.default_rng(seed)
    lengths = [seq_len + 1] * (rows - 1) + [seq_len // 2]
    windows = [
        (generator.integers(vocab_size, size=n), generator.random(n) < 3 / n) for n in lengths
    ]
    return pack(windows, seq_len)


def mesh_of(**degrees):
    shape = dict.fromkeys(MESH_AXES, 1) | degrees
    return make_mesh(shape, jax.devices()[: np.prod(list(shape.values()))])


def random_weights(model, seed=0):
    """With norms and biases perturbed too, since ones and zeros hide mistakes."""
    generator = np.random.default_rng(seed)
    return {
        path: generator.normal(parameter.mean, 0.2, parameter.shape).astype(np.float32)
        for path, parameter in parameter_table(model).items()
    }


def placed(mesh, array, *axes):
    return jax.device_put(array, described(mesh, axes, array.shape, array.dtype).sharding)


def stored_on(mesh, table, layers, interleave=1, spread=False):
    return describe_stored(
        table, mesh, Stages(stages(mesh.shape), interleave, layers), spread=spread
    )


def held_as(weights, like):
    return {p: jax.device_put(as_stored(weights[p], x), x.array.sharding) for p, x in like.items()}


def as_in_files(arrays, like):
    """Without their padding, which must be zeros."""
    found = {}
    for path, x in arrays.items():
        places = [np.argsort(source)[(source < 0).sum() :] for source in like[path].sources]
        found[path] = np.asarray(x)[np.ix_(*places)]
        assert np.count_nonzero(x) == np.count_nonzero(found[path])
    return found


def on_mesh(mesh, model, weights, batch, interleave=1):
    like = stored_on(mesh, parameter_table(model), model.layers, interleave)
    return held_as(weights, like), jax.tree.map(lambda x: placed(mesh, x, "examples", None), batch)


def use_example(name):
    load_plugin(str(ROOT / "examples" / f"{name}.py"))


def gradients_of(model, compute, parts=1, noise=False, objective=None, lora=None):
    """A function from weights and a batch to the sums, the gradients and their spread."""
    sums = partial(
        objective_sums,
        objective=objective or ObjectiveConfig(),
        model=model,
        lora=lora or LoraConfig(),
        compute=compute,
        frozen_models={},
    )

    table = trained_table(model, lora or LoraConfig())

    def step(weights, batch, base=None):
        optim, frozen = OptimConfig(accumulate=parts, noise_scale=noise), {BASE: base or {}}
        return sums_and_gradients(
            sums, weights, frozen, with_seeds(batch, 0), compute, optim, table
        )

    return jax.jit(step)


def lowered_for(device, monkeypatch, keys, **degrees):
    """The text of a small model's step, for an accelerator that is not there."""

    def described(mesh):
        absent = AbstractDevice(
            platform=device.platform, device_kind=device.device_kind, num_cores=1
        )
        return AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=absent
        )

    monkeypatch.setattr(Mesh, "abstract_mesh", property(described))
    monkeypatch.setattr(Program, "device", device)
    shape = "model.layers=2 model.width=256 model.heads=2 data.seq_len=256 data.batch_size=8 "
    # In an order that no other test has, since JAX remembers what it learns of a mesh.
    devices = jax.devices()[::-1][: math.prod(degrees.values())]
    mesh = make_mesh(dict.fromkeys(MESH_AXES, 1) | degrees, devices)
    program = Program(load_config(None, (shape + keys).split()), mesh)
    traced = _train_step(program).trace(program)
    platform = "cuda" if device.platform == "gpu" else device.platform
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return traced.lower(lowering_platforms=(platform,)).as_text()


def change_kernels(monkeypatch, **fields):
    """In the CPU's row of the kernel table."""
    monkeypatch.setitem(KERNELS, "cpu", replace(KERNELS["cpu"], **fields))


def assert_close(actual, expected, tolerance=1e-5):
    """Every array within `tolerance` of the largest value of its expected twin."""

    def check(path, a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.isfinite(b).all()
        bound = tolerance * max(np.abs(b).max(), 1e-2)
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=jax.tree_util.keystr(path))

    jax.tree_util.tree_map_with_path(check, actual, expected)


def train(*keys, devices=1):
    return slicewise.train(None, [*TINY, *keys], devices=devices, quiet=True)


def resume(*keys, config=None):
    """With none of the tests' usual keys."""
    return slicewise.train(config, keys, devices=1, quiet=True)


def saved_steps(folder="run"):
    names = (path.name for path in Path(folder).glob("checkpoints/*"))
    return sorted(int(name) for name in names if name.isdecimal())


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def rows_of(folder, name="metrics.jsonl"):
    path = Path(folder, name)
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def column(folder, key):
    return [row.get(key) for row in rows_of(folder)]


def charts_of(page):
    """Each chart's traces, by its title."""
    figures = r"<figcaption>([^<]*)</figcaption>\s*<div[^>]*></div>\s*<script[^>]*>([^<]*)</script>"
    return {
        html.unescape(title): json.loads(figure, parse_constant=pytest.fail)["data"]
        for title, figure in re.findall(figures, Path(page).read_text())
    }


def saved_weights(folder):
    return jax.device_get(slicewise.load(folder)._weights)


def start_command(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-m", "slicewise", *map(str, arguments)], **options)


def finish(process, code=0, seconds=900):
    try:
        out, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == code, errors
    assert "Traceback" not in errors
    return out, errors


def command_json(*arguments, **options):
    return json.loads(finish(start_command(*arguments, "--json", **options))[0])


def wait_until(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(f"the condition never held: {process.communicate()}")
        time.sleep(0.01)
