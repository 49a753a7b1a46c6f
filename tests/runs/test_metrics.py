import json
import sys
from pathlib import Path

import pytest
from support import column, train

from slicewise import InputError


def sent(file):
    """The records of an offline run, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, held = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        held, at = held + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(held)
            held = b""


@pytest.mark.slow
def test_every_step_reaches_wandb_under_one_id_over_a_resume(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (settings | {"CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    # Its monitors of the system are no part of the test, and some look for a cloud.
    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True))
    try:
        for steps in (2, 4):
            train("data.train=synthetic", "run.dir=r", f"run.steps={steps}", "run.wandb=team/own")
    finally:
        wandb.teardown()
    files = sorted(Path("r/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in sent(file)]
    runs = {(r.run.entity, r.run.project, r.run.run_id) for r in records if r.HasField("run")}
    assert runs == {("team", "own", json.loads(Path("r/run.json").read_text())["id"])}
    items = [item for record in records for item in record.history.item]
    losses = [json.loads(i.value_json) for i in items if "loss" in (i.key, *i.nested_key)]
    assert losses == column("r", "loss") and len(losses) == 4


def test_a_missing_extra_is_named_before_the_run_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install 'slicewise\[wandb\]'"):
        train("run.dir=r", "run.wandb=own")
    assert not Path("r").exists()
