"""One file is enough for every command, and a run never passes for the result of other code."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import optax
import pytest
from model_support import CONFIG, write_model
from pydantic import Field
from support import ROOT, TINY, charts_of, column, command_json, rows_of, train, write_corpus
from typer.testing import CliRunner

import slicewise
from slicewise import InputError
from slicewise.cli.app import app
from slicewise.extend import Family, Options, register_block, register_family, register_optimizer
from slicewise.families.llama import LLAMA
from slicewise.launch.supervisor import LaunchOptions, supervise
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import read_trials
from slicewise.spec import plugins
from slicewise.spec.blocks import BLOCKS
from slicewise.spec.config_file import load_config
from slicewise.spec.plugins import load_plugin
from slicewise.studies.grid import read_grid
from slicewise.studies.worker import run_trial

BLOCK = """import jax.numpy as jnp
from slicewise.extend import register_block
print("loading")
register_block("mlp", lambda model: {}, lambda x, layer: jnp.tanh(x))  # a remark
"""
KEYS = ("data.train=synthetic", "optim.schedule=constant", "optim.warmup_steps=0")
SMOOTHING = ROOT / "examples" / "label_smoothing.py"


def invoke(*words, code=0):
    """As a new process would, it knows no plugin but those that it is given."""
    BLOCKS._added.clear()
    plugins._files.clear()
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result.stderr if code else json.loads(result.stdout)


def accepting(refusal):
    return next(word for word in refusal.split() if word.startswith("run.accept_code="))


def test_edited_code_is_refused_until_it_is_accepted_and_each_version_is_kept(caplog):
    Path("mine.py").write_text(BLOCK)
    line = ("train", "--plugin", "mine.py", "--devices", 1, *TINY, *KEYS, "run.dir=run")
    invoke(*line, "run.steps=1")
    Path("mine.py").write_text(
        "\ufeff# More remarks.\r\n\r\n" + BLOCK.replace("a remark", "another")
    )
    invoke(*line, "run.steps=2")

    Path("mine.py").write_text(BLOCK.replace("tanh", "sin"))
    refusal = invoke(*line, "run.steps=2", code=2)
    assert "the code of the block mlp has changed since run was trained" in refusal
    accept = accepting(refusal)
    assert "not trained with the edited code" in invoke(*line, accept, "run.steps=2", code=2)
    invoke("generate", "run", "--plugin", "mine.py", "--max-tokens", 1, "--devices", 1)
    assert "run was not trained with this code of the block mlp" in caplog.text
    assert invoke(*line, accept, "run.steps=3")["steps"] == 3
    assert rows_of("run", "events.jsonl")[-1]["step"] == 3
    copies = [file.read_text() for file in Path("run/plugins").glob("*/mine.py")]
    assert sorted("tanh" in text for text in copies) == [False, True]

    Path("mine.py").write_text(BLOCK.replace("tanh", "cos"))
    assert "has changed" in invoke(*line, accept, "run.steps=4", code=2)
    for words in (("train", "run.dir=run"), ("generate", "run"), ("export", "run", "out")):
        refusal = invoke(*words, code=2)
        assert "trained with a plugin's block mlp; give its file as --plugin" in refusal
    assert "sin" in Path(refusal.split()[-1]).read_text()
    assert invoke("analyze", "run")["systems"]


def test_with_no_run_dir_edited_code_starts_a_new_run():
    folders = []
    for function in ("tanh", "sin", "tanh", "sin"):
        Path("mine.py").write_text(BLOCK.replace("tanh", function))
        load_plugin("mine.py")
        folders.append(train(*KEYS, "run.steps=1")["dir"])
    assert folders[:2] == folders[2:]
    assert column(folders[0], "loss") != column(folders[1], "loss")


def test_a_run_of_a_built_in_block_does_not_go_on_with_a_plugins():
    train(*KEYS, "run.steps=1", "run.dir=run")
    register_block("attention", BLOCKS["attention"].parameters, lambda x, layer: x)
    with pytest.raises(InputError, match="the code of the block attention has changed"):
        train(*KEYS, "run.steps=2", "run.dir=run")


def digest_in_a_process(*arguments):
    code = "import sys; from slicewise.spec.blocks import BLOCKS\n" + arguments[0]
    command = [sys.executable, "-B", "-c", f"{code}\nprint(BLOCKS.code('own').digest)"]
    return subprocess.check_output([*command, *arguments[1:]], text=True)


def test_the_modules_beside_a_plugin_that_it_imports_are_part_of_its_code():
    Path("lab/parts").mkdir(parents=True)
    Path("lab/parts/__init__.py").write_text("from .names import NAME\n")
    Path("lab/parts/names.py").write_text("NAME = 'a'\n")
    Path("lab/unused.py").write_text("")
    Path("lab/own.py").write_text(
        "from parts import NAME\nfrom slicewise.extend import register_block\n"
        "register_block('own', dict, lambda x, layer: layer.weights[NAME])\n"
    )
    load = "from slicewise.spec.plugins import load_plugin; load_plugin(sys.argv[1])"
    first = digest_in_a_process(load, "lab/own.py")
    shutil.move("lab", "moved")
    Path("moved/unused.py").write_text("X = 1\n")
    assert digest_in_a_process(load, "moved/own.py") == first
    Path("moved/parts/names.py").write_text("NAME = 'b'\n")
    assert digest_in_a_process(load, "moved/own.py") != first


def test_code_with_no_file_and_the_numbers_that_it_captures_count_too():
    script = (
        "from slicewise.extend import register_block\nSCALE = float(sys.argv[1])\n"
        "register_block('own', dict, lambda x, layer: SCALE * x)"
    )
    cases = [(script, "1"), (script, "1"), (script, "2"), (script.replace("* x", "+ x"), "1")]
    first, again, *others = (digest_in_a_process(*case) for case in cases)
    assert first == again and first not in others

    def scaled(x, layer, by):
        return by * x

    digests = set()
    for by in (1, 2, 1):
        register_block("own", dict, partial(scaled, by=by))
        digests.add(BLOCKS.code("own").digest)
    assert len(digests) == 2


SCRIPT = """import argparse, dataclasses, sys
from slicewise.extend import register_block
from slicewise.spec.blocks import BLOCKS

@dataclasses.dataclass(slots=True)
class Sizes:
    scale: float = 1.0

given = argparse.Namespace(mode="a", steps=1)
SIZES, TABLE, CALLS = Sizes(), {"taps": (1, 2), "rate": 3}, []

def helper(x):
    return x + 1

def first(x, layer):
    CALLS.append(x)
    return helper(x) * SIZES.scale * TABLE["taps"][0] if given.mode == "a" else x

def second(x, layer):
    return x

register_block("own", dict, first)
pass
print(BLOCKS.code("own").digest)
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("pass", "import slicewise; slicewise.train  # run.steps=4 run.accept_code=1", False),
        ("pass", "given.steps = TABLE['rate'] = 9; CALLS.append(1)", False),
        ("pass", "given.mode = 'b'", True),
        ("pass", "SIZES.scale = 2.0", True),
        ("pass", "helper = second", True),
        ("(1, 2)", "(2, 2)", True),
        ("x + 1", "x - 1", True),
        ("dict, first", "dict, second", True),
    ],
)
def test_of_a_script_only_what_its_functions_use_counts(old, new, matters):
    def digest(text):
        Path("script.py").write_text(text)
        return subprocess.check_output([sys.executable, "script.py"])

    assert (digest(SCRIPT.replace(old, new)) != digest(SCRIPT)) == matters


def test_a_library_of_the_users_own_counts_wherever_it_lies(monkeypatch):
    Path("far").mkdir()
    monkeypatch.setenv("PYTHONPATH", "far", prepend=":")
    script = "import mylib\nfrom slicewise.extend import register_block\n"
    script += "register_block('own', dict, lambda x, layer: mylib.mix(x))"
    digests = set()
    for sign in "+-":
        Path("far/mylib.py").write_text(f"def mix(x):\n    return {sign}x\n")
        digests.add(digest_in_a_process(script))
    assert len(digests) == 2


def test_two_plugins_with_a_helper_of_one_name_are_refused():
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "own.py").write_text("import shared_helper\n")
        Path(folder, "shared_helper.py").write_text("")
    refusal = invoke("plan", "--plugin", "a/own.py", "--plugin", "b/own.py", code=2)
    assert "b/own.py: the shared_helper.py beside it has the name of" in refusal


def test_accepted_code_that_never_saved_is_not_what_the_run_was_trained_with():
    line = ("train", "--plugin", "mine.py", "--devices", 1, *TINY, *KEYS, "run.dir=run")
    Path("mine.py").write_text(BLOCK)
    invoke(*line, "run.steps=1")
    Path("mine.py").write_text(BLOCK.replace("jnp.tanh(x)", "None"))
    accept = accepting(invoke(*line, "run.steps=2", code=2))
    assert "must return one array" in invoke(*line, "run.steps=2", accept, code=2)
    assert "not trained with the edited code" in invoke(*line, "run.steps=1", code=2)
    Path("mine.py").write_text(BLOCK)
    assert invoke(*line, "run.steps=2")["steps"] == 2


def test_launch_starts_no_host_with_code_that_has_changed_since():
    Path("mine.py").write_text(BLOCK)
    load_plugin("mine.py")
    Path("mine.py").write_text(BLOCK.replace("tanh", "sin"))
    with pytest.raises(InputError, match="has changed since this command began"):
        supervise([], load_config(), LaunchOptions(1), Terminal(quiet=True))


def test_a_sweep_reads_an_option_by_its_type():
    class Own(Options):
        sizes: list[int] = Field([1])
        weight: float = 1

    register_block("own", dict, print, options=Own)
    key = "model.options.own."
    grid = read_grid(None, [f"{key}sizes=[1,2],[3]", f"{key}weight=1"])
    assert [*grid.axes[f"{key}sizes"]] == ["[1,2]", "[3]"]
    Path("sweep.yaml").write_text(f"sweep: {{{key}weight: {{from: 1, to: 4, count: 5}}}}")
    grid = read_grid("sweep.yaml", [f"{key}sizes=[1,2]"])
    assert [[*axis] for axis in grid.axes.values()] == [["1", "1.41", "2", "2.83", "4"]]


def test_a_name_that_is_registered_again_is_not_served_from_compiled_code():
    register_block("own", lambda model: {}, lambda x, layer: x)
    train(*KEYS, "run.steps=1", "run.dir=run", "model.mlp_block=own")
    before = slicewise.load("run", devices=1).logits([[1]])
    register_block("own", lambda model: {}, lambda x, layer: -9 * x)
    assert abs(slicewise.load("run", devices=1).logits([[1]]) - before).max() > 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "--plugin mine.py can't be read: No such file"),
        ("def broken(:\n", "SyntaxError: invalid syntax (mine.py, line 1)"),
        ("\nimport absent\n", "mine.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        (
            "from slicewise.extend import *\nregister_objective('a', print, options={'b': 1})",
            "mine.py, line 2: the options of a must be a subclass of slicewise.extend.Options",
        ),
    ],
)
def test_a_plugin_that_does_not_load_gives_one_line(text, message):
    if text:
        Path("mine.py").write_text(text)
    refusal = invoke("plan", "--plugin", "mine.py", "--on", "v5e-4", code=2)
    assert message in refusal and refusal.count("\n") == 1


def test_an_optimizer_has_options():
    class Scale(Options):
        by: float = 1.0

    register_optimizer("scaled", lambda optim, _: optax.scale(optim.options.by), options=Scale)
    keys = (*KEYS, "run.steps=2", "optim.weight_decay=0")
    train(*keys, "run.dir=own", "optim.name=scaled", "optim.options.by=10", "optim.lr=0.1")
    train(*keys, "run.dir=sgd", "optim.name=sgd", "optim.lr=1")
    assert column("own", "loss") == pytest.approx(column("sgd", "loss"), rel=1e-6)


@pytest.mark.parametrize("model_type", ["MyModel", "llama"])
def test_a_family_is_found_in_any_letter_case_and_wins_over_a_built_in_one(model_type):
    def read(config):
        return LLAMA.read(config) | {"logit_softcap": 0.5}

    register_family(Family(model_type, "Mine", read, LLAMA.write, LLAMA.modules, LLAMA.defaults))
    folder = write_model(**CONFIG | {"model_type": model_type})
    assert abs(slicewise.load(folder, devices=1).logits([[1]])).max() <= 0.5
    assert invoke("export", folder, "out")["family"] == model_type


@pytest.mark.slow
def test_a_sweep_varies_a_plugins_option_charts_its_metric_and_notices_an_edit():
    shutil.copy(SMOOTHING, "mine.py")
    line = ["sweep", "--plugin", "mine.py", *TINY, f"data.train={write_corpus()}", "run.dir=sweep"]
    line += ["run.steps=20", "objective.name=smoothed", "objective.smoothing=0.9,0"]
    result = command_json(*line)
    worse, best = sorted(result["runs"], key=lambda run: -run["eval_loss"])
    assert (result["best"], best["overrides"]) == (best["dir"], ["objective.smoothing=0"])
    assert column(worse["dir"], "entropy")[-1] > column(best["dir"], "entropy")[-1]
    titles = charts_of("sweep/report.html")
    assert any(title.startswith("entropy") for title in titles)
    assert not any(title.startswith("Training loss") for title in titles)

    Path("mine.py").write_text(SMOOTHING.read_text().replace("mean(-1)", "max(-1)"))
    line[-1] += ",0.5"
    accept = accepting(invoke(*line, code=2))
    invoke(*line, accept, "--slurm")
    assert f"--plugin={Path('mine.py').absolute()}" in Path("sweep/sweep.sbatch").read_text()
    # The file changes again before the job starts.
    load_plugin(str(SMOOTHING))
    outcome = run_trial(read_trials(RunFolder("sweep"))[-1], [], 1)
    assert "its plugins have changed since the sweep began" in outcome.reason


@pytest.mark.slow
def test_launch_gives_its_hosts_the_plugins():
    files = [f"--plugin={ROOT}/examples/{name}.py" for name in ("label_smoothing", "dropout_mlp")]
    keys = (*TINY, *KEYS, "run.steps=2", "objective.name=smoothed", "model.mlp_block=drop")
    command_json("launch", "--hosts", 2, *files, *keys, "run.dir=two")
    invoke("train", *files, *keys, "run.dir=one", "--devices", 1)
    for key in ("loss", "entropy", "active_units"):
        assert column("two", key) == pytest.approx(column("one", key), rel=1e-5)
