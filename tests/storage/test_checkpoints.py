import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import TINY, column, finish, rows_of, saved_weights, train, write_corpus

import slicewise
from slicewise import InputError
from slicewise.runs.folder import RunFolder
from slicewise.spec.config import CheckpointConfig
from slicewise.spec.errors import RunError
from slicewise.storage.checkpoints import Checkpoints


def opened(**keys):
    return Checkpoints(RunFolder("run"), CheckpointConfig(**keys))


def save(*steps, **keys):
    checkpoints = opened(**keys)
    for step in steps:
        weights = {"w": jnp.arange(4096.0) + step}
        checkpoints.save(step, weights, {"count": jnp.int32(step)}, examples=8 * step)
    checkpoints.wait()


def names():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def largest(folder):
    return max((f for f in Path(folder).rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("harm", [flip, truncate, Path.unlink])
def test_harm_to_any_one_file_is_found_and_names_it(harm):
    save(1)
    saved, files = RunFolder("run").saved, [f for f in Path("run").rglob("*") if f.is_file()]
    assert len(files) > 10
    for file in files:
        content = file.read_bytes()
        harm(file)
        assert str(file.relative_to("run/checkpoints/1")) in saved.damage(1)
        assert sum(bool(saved.damage(1, host, 3)) for host in range(3)) in (1, 3)
        file.write_bytes(content)
    assert saved.damage(1) is None


def test_a_run_goes_back_past_damaged_checkpoints_and_ends_as_an_unbroken_one(capsys):
    keys = [f"data.train={write_corpus()}", "run.steps=6", "checkpoint.every=2"]
    train(*keys, "run.dir=whole")
    shutil.copytree("whole", "run")
    flip(largest("run/checkpoints/6/weights"))
    truncate(largest("run/checkpoints/4/optimizer"))
    with pytest.raises(RunError, match=r"checkpoints/6 is damaged .* does not match its checksum"):
        slicewise.load("run")

    slicewise.train(None, [*TINY, *keys, "run.dir=run"], devices=1)
    said = " ".join("".join(capsys.readouterr()).split())
    assert re.search(r"step 6 is damaged .* checksum.* step 4 is damaged .* back to step 2", said)
    assert names() == ["2", "4", "4.damaged", "6", "6.damaged"]
    events = [
        (row["event"], row["step"]) for row in rows_of("run", "events.jsonl") if "step" in row
    ]
    assert [step for event, step in events if event in ("damage", "restore")] == [6, 4, 2]
    assert column("run", "step") == [1, 2, 3, 4, 5, 6]
    assert column("run", "loss") == column("whole", "loss")
    jax.tree.map(np.testing.assert_array_equal, saved_weights("run"), saved_weights("whole"))


def test_a_run_whose_every_checkpoint_is_damaged_does_not_start_over_unasked():
    save(1, 2, keep=1)
    flip(largest("run/checkpoints/2"))
    with pytest.raises(InputError, match=r"2 is damaged .* no sound one before it"):
        opened()
    assert names() == ["2"]


def test_a_file_that_cannot_be_read_is_not_taken_for_a_damaged_one():
    save(1, 2)
    file = largest("run/checkpoints/2")
    file.unlink()
    file.symlink_to(file.name)  # an error of the system's, which even root gets
    with pytest.raises(RunError, match="2 can't be read"):
        opened()
    assert names() == ["1", "2"]


def test_a_partial_checkpoint_is_never_used_and_is_cleared_away():
    save(1, 2)
    Path("run/checkpoints/2").rename("run/checkpoints/2.tmp")
    assert RunFolder("run").latest_step == opened().latest == 1
    assert names() == ["1"]


def test_milestones_outlast_the_key_that_made_them():
    save(1, 2, 3, 4, 5, keep=1, keep_every=2)
    assert names() == ["2", "4", "5"]
    save(6, 7, 8, keep=2)
    assert names() == ["2", "4", "7", "8"]


def test_orbax_reads_our_checkpoints_and_we_read_its_own():
    save(3)
    with ocp.CheckpointManager(Path("run/checkpoints").absolute()) as manager:
        wanted = ocp.args.Composite(weights=ocp.args.PyTreeRestore(), data=ocp.args.JsonRestore())
        found = manager.restore(manager.latest_step(), args=wanted)
        np.testing.assert_array_equal(found.weights["w"], np.arange(4096) + 3)
        assert found.data == {"version": 1, "examples": 24}
        weights, data = {"w": jnp.ones(4096)}, ocp.args.JsonSave({"version": 1, "examples": 32})
        manager.save(4, args=ocp.args.Composite(weights=ocp.args.PyTreeSave(weights), data=data))
    checkpoints = opened()
    found = checkpoints.restore(checkpoints.latest, weights=weights)
    assert (found["data"]["examples"], float(found["weights"]["w"].sum())) == (32, 4096)


def test_a_failed_write_leaves_the_only_checkpoint_as_it_was():
    save(1, keep=1)
    checkpoints = opened(keep=1)
    Path("run/checkpoints/2.tmp").mkdir()
    Path("run/checkpoints/2.tmp/data").touch()  # in the way of the last item
    checkpoints.save(2, {"w": jnp.ones(4)}, {"count": jnp.int32(2)}, examples=16)
    with pytest.raises(RunError, match=r"2 was not written: .* step 1 is intact"):
        checkpoints.wait()
    assert names() == ["1"]
    assert checkpoints.latest == opened().latest == 1


def test_a_row_that_a_kill_cut_short_does_not_spoil_the_next_event():
    folder = RunFolder("run")
    with folder.locked():
        folder.record("start")
    with folder.events.open("a") as file:
        file.write('{"event": "sa')
    with folder.locked():
        folder.record("start")
    assert [row["event"] for row in rows_of("run", "events.jsonl")] == ["start", "start"]


@pytest.mark.slow
@pytest.mark.parametrize(("every", "file"), [(2, "checkpoints/4"), (0, "metrics.jsonl")])
def test_a_full_disk_stops_the_run_with_a_message_and_it_goes_on_once_there_is_room(every, file):
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    Path("disk").mkdir()
    if not shutil.which("unshare") or subprocess.call([*mounting, "mount -t tmpfs none disk"]):
        pytest.skip("a small disk needs unshare, and the right to mount in a namespace")
    keys = [f"data.train={write_corpus()}", "checkpoint.keep=1", "optim.schedule=constant"]
    keys += ["optim.warmup_steps=1"]
    train(*keys, "run.dir=first", "run.steps=2")
    Path("first/report.html").unlink()
    room = sum(f.stat().st_size + 4096 for f in Path("first").rglob("*") if f.is_file()) + 2**15
    script = (
        f"mount -t tmpfs -o size={room} none disk && cp -r first disk/run && "
        '"$@"; code=$?; cp -r disk/run run; exit $code'
    )
    command = [sys.executable, "-m", "slicewise", "train", *TINY, *keys, "run.dir=disk/run"]
    command += ["run.steps=1e5", f"checkpoint.every={every}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    _, errors = finish(subprocess.Popen([*mounting, script, "sh", *command], **options), 1)
    assert re.fullmatch(rf"Error: .*{file} .*No space left on device.*\n", errors)
    assert RunFolder("run").latest_step == 2

    train(*keys, "run.dir=run", "run.steps=5")
    train(*keys, "run.dir=whole", "run.steps=5")
    assert column("run", "loss") == column("whole", "loss")
