"""What release 1 stored opens, resumes to the same losses, and is found by the same commands."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import column, command_json, corpus_of
from sweep_support import invoke

import slicewise
from slicewise.intake.request import resolve_run
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import read_trials


@pytest.fixture
def release(tmp_path):
    """The recorded folder, as if it had been made here."""
    shutil.unpack_archive(Path(__file__).with_name("release1.zip"), tmp_path)
    recorded = json.loads(Path("expected.json").read_text())
    for name in ("config.yaml", "sweep.json", "expected.json"):
        for file in tmp_path.rglob(name):
            file.write_text(file.read_text().replace(recorded["folder"], str(tmp_path)))
    return json.loads(Path("expected.json").read_text()) | {"recorded_in": recorded["folder"]}


@pytest.fixture
def same_names(release, monkeypatch):
    """Default folders and token stores are named by a hash of paths and of files' times. This
    gives the hash the recorded ones."""
    swaps = {}
    for name, recorded in release["versions"].items():
        stat = os.stat(name)
        now = [name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        swaps[json.dumps(now)] = json.dumps([name, *recorded])
    swaps[release["folder"]] = release["recorded_in"]
    sha256 = hashlib.sha256

    def as_recorded(content=b"", **options):
        for now, then in swaps.items():
            content = bytes(content).replace(now.encode(), then.encode())
        return sha256(content, **options)

    monkeypatch.setattr(hashlib, "sha256", as_recorded)


def train(line, config=None):
    settings, _, devices = line.partition(" --devices ")
    return slicewise.train(config, settings.split(), devices=int(devices or 1), quiet=True)


def assert_as_recorded(name, result, release):
    expected = release["runs"][name]
    assert column(name, "loss") == pytest.approx(expected["losses"], rel=2e-5)
    assert result["eval_loss"] == pytest.approx(expected["eval_loss"], rel=2e-5)


@pytest.mark.parametrize(
    "name", ["dense", "experts", "diloco", "lora", "lora-open", "tuned", "splits"]
)
def test_the_same_command_resumes_to_the_same_losses(release, name):
    result = train(f"run.dir={name} run.steps=6 {release['runs'][name]['line']}")
    assert_as_recorded(name, result, release)


@pytest.mark.parametrize("name", ["dense", "lora"])
def test_its_config_resumes_to_the_same_losses(release, name):
    assert_as_recorded(name, train("run.steps=6", f"{name}/config.yaml"), release)


def test_a_run_of_the_example_plugin_resumes_to_the_same_losses(release):
    path = os.pathsep.join(filter(None, ["site", os.getenv("PYTHONPATH")]))
    line = f"train run.dir=plugin run.steps=6 {release['runs']['plugin']['line']}"
    result = command_json(*line.split(), env=os.environ | {"PYTHONPATH": path})
    assert_as_recorded("plugin", result, release)


def test_a_flipped_bit_in_its_checkpoint_is_found(release):
    files = Path("dense").glob("checkpoints/*/weights/**/d/*")
    file = max(files, key=lambda file: (int(file.parts[2]), file.stat().st_size))
    content = file.read_bytes()
    file.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(slicewise.RunError, match=f"{file.name} does not match its checksum"):
        slicewise.load("dense")


def test_a_run_and_its_export_give_the_same_logits(release):
    tokens = np.arange(8)[None]
    run, exported = (slicewise.load(name).logits(tokens) for name in ("dense", "open"))
    np.testing.assert_allclose(run, exported, atol=1e-5)


def test_a_command_with_no_run_dir_finds_its_folder(release, same_names):
    for line, folder in release["unnamed"].items():
        losses = column(folder, "loss")
        result = train(line)
        assert (result["dir"], [result["loss"]]) == (folder, losses)


@pytest.mark.parametrize("name", ["sweep", "sweep-open"])
def test_a_sweep_finds_its_finished_runs(release, name):
    expected = release["sweeps"][name]
    result = command_json("sweep", *expected["line"].split(), f"run.dir={name}")
    found, recorded = (
        [(run["dir"], run["eval_loss"]) for run in one["runs"]] for one in (result, expected)
    )
    assert (found, result["best"]) == (recorded, expected["best"])


def test_a_trial_that_is_added_to_a_sweep_holds_out_the_same_text(release):
    line = ["sweep", *f"{release['sweeps']['sweep']['line']},3e-2".split(), "run.dir=sweep"]
    assert {trial.config.data.version for trial in read_trials(RunFolder("sweep"))} == {1}
    invoke(*line, "data.version=2", "--slurm")
    assert not any(trial.folder.exists for trial in read_trials(RunFolder("sweep")))
    invoke(*line, "--slurm")
    assert [trial.config.data.version for trial in read_trials(RunFolder("sweep"))] == [1, 1, 1]


def test_a_lora_runs_base_stays_when_that_run_trains_on(release):
    train("run.dir=dense run.steps=9 checkpoint.every=1 checkpoint.keep=1")
    assert_as_recorded("lora", train("run.dir=lora run.steps=6"), release)
    shutil.rmtree("dense")
    assert train("run.dir=lora run.steps=7")["steps"] == 7


def test_a_new_run_from_its_config_has_todays_data_rules(release):
    assert resolve_run("dense/config.yaml").config.data.version == 1
    assert resolve_run("dense/config.yaml", ["run.dir=new"]).config.data.version == 2


def test_a_token_store_is_found_and_read(release, same_names):
    store = corpus_of("a.jsonl").spans[0].store
    assert [str(store.folder)] == release["store"]["stores"]
    rows = map(json.loads, Path("a.jsonl").read_text().splitlines())
    tokens = [token for row in rows for token in (*row["text"].encode(), 256)]
    assert store.read(0, store.tokens)[0].tolist() == tokens
