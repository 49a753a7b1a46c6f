from pathlib import Path

import pytest

from slicewise import InputError
from slicewise.spec.config_file import dump_config, load_config

CLEAN = "run:\n  tokens: 2000000\noptim:\n  name: muon\n  lr: 0.0003\nmodel:\n  bias: true\n"


def load(content, *overrides):
    Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config("c.yaml", overrides)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("0.0003", "3e-4"),
        CLEAN.replace("0.0003", '"3E-4"'),
        CLEAN.replace("2000000", "2e6"),
        CLEAN.replace("2000000", "2_000_000"),
        CLEAN.replace("2000000", "02000000"),
        CLEAN.replace("true", "Yes").replace("muon", "Muon").replace("optim", "Optim"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# café\n---\n{CLEAN}\n\neval:\n---\n",
        "run.tokens: 2e6\noptim.name: muon\noptim: {lr: 3e-4}\nmodel.bias: on",
    ],
)
def test_yaml_as_people_save_it_gives_the_same_settings(saved):
    assert load(saved) == load(CLEAN)
    assert load(saved).optim.lr == 0.0003


@pytest.mark.parametrize("name", ["2026-01-02", "010", "no", "1e3", "12:30"])
def test_a_name_that_looks_like_a_value_stays_text(name):
    assert load(f"run:\n  dir: {name}").run.dir == name


@pytest.mark.parametrize("name", ["a #1: b.txt", "*.txt", "[old] x.txt", "lr=3/x"])
def test_an_override_keeps_a_path_as_typed(name):
    assert load_config(None, [f"data.train={name}"]).data.train == name


@pytest.mark.parametrize("typed", ["{a.txt: 3, b.txt: 0.5}", "{a.txt:3,b.txt:5e-1}"])
def test_a_mixture_can_be_typed_with_or_without_spaces(typed):
    assert load_config(None, [f"data.train={typed}"]).data.train == {"a.txt": 3, "b.txt": 0.5}


def test_overrides_beat_the_file_which_beats_the_preset():
    config = load(
        "model: {preset: gpt2, layers: 3, width: 96}\nrun: {tokens: 1e9}",
        "model.layers=2",
        "run.steps=7",
    )
    assert (config.model.layers, config.model.width, config.model.heads) == (2, 96, 12)
    assert (config.model.kv_heads, config.model.head_dim, config.steps) == (12, 8, 7)


def test_a_new_preset_replaces_the_shape_of_a_resolved_config():
    assert load(dump_config(load_config()), "model.preset=gpt2").model.width == 768


def test_a_length_in_tokens_is_rounded_up_to_whole_steps():
    assert load_config(None, ["run.tokens=101", "data.seq_len=5", "data.batch_size=2"]).steps == 11


def test_a_dumped_config_reads_back_the_same():
    keys = {"model.preset": "llama3-8b", "data.train": {"null": 1, "é.txt": 2}, "optim.lr": 1e-9}
    config = load_config(keys)
    assert load(dump_config(config)).model_dump() == config.model_dump()


@pytest.mark.parametrize("lr", ["1e-30", "1e6"])
def test_any_positive_learning_rate_is_valid(lr):
    assert load_config(None, [f"optim.lr={lr}"]).optim.lr == float(lr)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layerz=2", "did you mean model.layers"),
        ("modle.width=2", "did you mean model.width"),
        ("batch_size=2", "did you mean data.batch_size"),
        ("optim.learning_rate=1", "did you mean optim.lr"),
        ("optim.xyzzyxyzzy=1", "use one of optim.name"),
        ("optim.lr=0", "optim.lr=0 should be greater than 0"),
        ("optim.lr=nan", "optim.lr=nan should be a finite number"),
        ("optim.lr=0,5", "optim.lr=0,5 should be a valid number"),
        ("model.heads=0", "model.heads=0 should be greater than or equal to 1"),
        ("run.steps=1.5", "run.steps=1.5 should be a valid integer"),
        ("model.heads=3", "model.width=128 does not divide into model.heads=3"),
        ("model.kv_heads=3", "model.kv_heads=3"),
        ("model.head_dim=7", "must be even"),
        ("model.preset=llama9", "llama3-8b"),
        ("mesh.ici.fsdp=0", "mesh.ici.fsdp=0 must be 1 or more"),
        ("data.train={a: 0}", "positive weight for a"),
        ("data.train=[]", "must be a path"),
        ("model=gpt2", "model is a section"),
        ("optim.lr", "write section.key=value"),
        ("version=2", "upgrade Slicewise"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(override, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("optim:\n\tlr: 1", "line 2.*indent with spaces"),
        ("optim:\n  lr: 1\n  lr: 2", "line 3: lr is set twice"),
        ("optim: {lr: 1}\noptim.lr: 2", "optim.lr is set twice"),
        ("run: {steps: 1, tokens: 2}", "give one"),
        ("# nothing", "is empty"),
        ("data:\n  train:", "data.train is blank"),
        ("Once upon a time", "use data.train=c.yaml"),
        (b"# caf\xe9\nrun: {}", "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_remedy(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_config_cannot_run_code():
    with pytest.raises(InputError, match="python/object"):
        load("run: {dir: !!python/object/apply:os.mkdir [ran]}")
    assert not Path("ran").exists()


def test_another_model_to_load_replaces_a_resolved_shape_and_not_a_users_own_keys():
    own = {"model": {"load": "a", "rope_theta": 5}}
    assert load_config(own, ["model.load=b"]).model.rope_theta == 5
    assert load_config(load_config(own).model_dump(), ["model.load=b"]).model.rope_theta == 10_000
