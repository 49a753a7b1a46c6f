"""A run is its folder, and remembers its settings."""

import os
import shutil
from pathlib import Path

import pytest
import yaml
from support import TINY, column, contents, resume, saved_steps, train, write_corpus
from tokenizers import Tokenizer, models

from slicewise import InputError, RunError
from slicewise.intake.request import resolve_run
from slicewise.intake.resolve import resolve_config
from slicewise.training import loop

KEYS = ["data.train=corpus.jsonl", "optim.schedule=constant", "optim.lr=1e-3"]
SAVES = ["checkpoint.every=1", "checkpoint.keep=20"]


@pytest.fixture(autouse=True)
def corpus():
    write_corpus(documents=400)


@pytest.fixture
def run():
    return train(*KEYS, *SAVES, "run.dir=run", "run.steps=4")


def resolved(*keys, config=None):
    return resolve_run(config, keys).config


def test_a_key_that_a_resume_leaves_out_keeps_its_value_and_null_resets_it(run):
    resume("run.dir=run", "run.steps=6")
    assert (saved_steps(), column("run", "lr")) == ([1, 2, 3, 4, 5, 6], [1e-3] * 6)
    resume("run.dir=run", "run.steps=8", "checkpoint.keep=null", "optim.lr=null")
    assert saved_steps() == [4, 6, 7, 8]  # the newest three, and each end
    assert column("run", "lr")[-1] == 3e-3
    assert resolved("run.dir=run").checkpoint.keep == 3


def test_what_a_run_derived_stays_when_it_is_extended(run):
    assert resolved("run.dir=new", "run.steps=4000").optim.warmup_steps == 200
    for length in ("run.steps=4000", "run.tokens=512000"):
        config = resolved(*TINY, *KEYS, "run.dir=run", length)
        assert (config.steps, config.optim.warmup_steps) == (4000, 0)


def test_a_run_with_no_named_folder_remembers_too():
    folder = train(*KEYS, *SAVES, "run.steps=4")["dir"]
    assert train(*KEYS, "run.steps=6")["dir"] == folder
    assert saved_steps(folder) == [1, 2, 3, 4, 5, 6]


def test_a_given_key_displaces_the_saved_ones_that_would_hide_it(run):
    ici = resolved("run.dir=run", "mesh.ici.data=-1").mesh.ici
    assert (ici.data, ici.fsdp) == (-1, 1)
    with pytest.raises(InputError, match=r"model.layers=12 \(was 2\)"):
        resume("run.dir=run", "model.preset=gpt2", "run.steps=6")


def test_a_remembered_layout_gives_way_to_other_devices_and_a_given_one_does_not():
    train(*KEYS, "run.dir=run", "run.steps=1", "mesh.ici.tensor=2", devices=2)
    with pytest.raises(InputError, match="does not fit 1 device"):
        resume("run.dir=run", "run.steps=2", "mesh.ici.tensor=2")
    assert resume("run.dir=run", "run.steps=2")["steps"] == 2
    assert resolved("run.dir=run").mesh.ici.tensor == 2


@pytest.mark.parametrize("link", [shutil.copy2, os.link])
def test_a_copy_trains_on_alone(run, link):
    shutil.copytree("run", "copy", copy_function=link)
    before = contents("run")
    resume("run.steps=7", "checkpoint.keep=1", config="copy/config.yaml")
    assert (contents("run"), saved_steps("copy")) == (before, [4, 7])


def test_a_copy_that_shares_its_checkpoints_through_a_link_is_refused(run):
    Path("run/checkpoints").symlink_to(Path(shutil.move("run/checkpoints", "large")).absolute())
    shutil.copytree("run", "copy", symlinks=True)
    with pytest.raises(InputError, match="leads to the checkpoints of"):
        resume("run.dir=copy", "run.steps=5")
    shutil.move("run", "moved")
    assert resume("run.dir=moved", "run.steps=5")["steps"] == 5


def test_a_moved_runs_configs_mean_its_new_place(run):
    shutil.copy("run/config.yaml", "run/longer.yaml")
    shutil.move("run", "moved")
    for name in ("config.yaml", "longer.yaml"):
        assert resolve_config(f"moved/{name}").run.dir == "moved"
    resume("run.steps=5", config="moved/config.yaml")
    assert (Path("run").exists(), column("moved", "step")) == (False, [1, 2, 3, 4, 5])


def test_an_edit_of_config_yaml_is_a_change_like_any_other(run):
    def edit(section, **keys):
        config = yaml.safe_load(Path("run/config.yaml").read_text())
        config[section] |= keys
        Path("run/config.yaml").write_text(yaml.safe_dump(config))

    edit("run", seed=5, steps=6)
    with pytest.raises(InputError, match=r"run.seed=5 \(was 0\)"):
        resume(config="run/config.yaml")
    edit("run", seed=0)
    assert resume("run.dir=run")["steps"] == 6


def test_a_finished_run_refuses_settings_that_it_did_not_use(run):
    before = contents("run")
    for key in ("optim.lr=0.01", "optim.beta2=0.5", "compute.dtype=bfloat16", "eval.target_loss=9"):
        with pytest.raises(InputError, match=f"nothing left to train at step 4.*{key}"):
            resume("run.dir=run", key)
    assert resume("run.dir=run", "optim.accumulate=2")["loss"] == run["loss"]
    assert contents("run") == before
    resume("run.dir=run", "checkpoint.keep=50")
    assert resolved("run.dir=run").checkpoint.keep == 50


def test_an_extension_that_failed_leaves_the_run_what_it_was(run):
    with pytest.raises(RunError, match="last good checkpoint is step 4"):
        resume("run.dir=run", "run.steps=30", "optim.lr=1e30")
    with pytest.raises(InputError, match=r"not trained with optim\.lr=1e\+30"):
        resume("run.dir=run", "run.steps=4")
    assert train(*KEYS, "run.dir=run", "run.steps=4")["loss"] == run["loss"]
    assert resolved("run.dir=run").optim.lr == 1e-3


def test_a_data_version_that_was_asked_for_goes_with_the_config():
    train(*KEYS, "run.dir=run", "run.steps=1", "data.version=1")
    assert resolved("run.dir=new", config="run/config.yaml").data.version == 1


def test_a_run_is_not_extended_past_the_end_of_its_schedule():
    train(*KEYS, "run.dir=run", "run.steps=2", "optim.schedule_steps=2")
    with pytest.raises(InputError, match="schedule_steps=2, after which the rate is 0"):
        resume("run.dir=run", "run.steps=4")


def test_before_its_first_step_a_run_remembers_only_what_was_given(monkeypatch):
    def fail(*_):
        raise InputError("out of memory")

    monkeypatch.setattr(loop, "_load", fail)
    with pytest.raises(InputError, match="out of memory"):
        train(*KEYS, "run.dir=run")
    config = resolved("run.dir=run", "model.width=64")
    assert (config.optim.lr, config.model.layers, config.model.head_dim) == (1e-3, 2, 16)


def test_a_run_outlives_its_tokenizers_file():
    letters = {letter: n for n, letter in enumerate(["</s>", *"abcdefghijklmnopqrstuvwxyz"])}
    Tokenizer(models.BPE(letters, [])).save("tokenizer.json")
    train(*KEYS, "run.dir=run", "run.steps=1", "data.tokenizer=tokenizer.json")
    os.remove("tokenizer.json")
    assert resume("run.dir=run", "run.steps=2")["steps"] == 2


@pytest.mark.parametrize("text", ['{"experiment": "mine"}', '{"version": 1}', "[]", ""])
def test_another_tools_run_json_is_no_run(text):
    Path("project/tokenizer").mkdir(parents=True)
    for name in ("run.json", "config.yaml", "tokenizer/vocab.txt"):
        Path("project", name).write_text(text)
    before = contents("project")
    with pytest.raises(InputError, match=r"run\.json is another tool's"):
        train(*KEYS, "run.dir=project")
    assert contents("project") == before


def test_only_the_command_line_names_an_executable(run):
    Path("a.yaml").write_text("compute: {executable: step.bin}")
    with pytest.raises(InputError, match="give it on the command line"):
        resolved(config="a.yaml")
    assert resolved("compute.executable=step.bin").compute.executable == "step.bin"
    saved = Path("run/config.yaml")
    saved.write_text(saved.read_text().replace("executable: null", "executable: step.bin"))
    for config in (resolved("run.dir=run"), resolved(config=saved)):
        assert config.compute.executable is None


@pytest.mark.parametrize("key", ["data.seq_len=1e9", "data.batch_size=1e18", "model.width=1e12"])
def test_a_size_past_any_machine_is_refused_at_once(key):
    with pytest.raises(InputError, match="past the limit"):
        resolved(key)
