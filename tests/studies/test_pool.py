"""How devices are split among workers, and workers that play a script in place of training."""

import sys

from sweep_support import invoke, made_up_sweep

from slicewise import processes
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import read_trials
from slicewise.studies.pool import LocalDevices, split_devices

WORKER = """
import os, sys
from slicewise.processes import Parent
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import Outcome, read_trials

parent = Parent(supervised=True)
trials = {trial.folder.path.name: trial for trial in read_trials(RunFolder("sweep"))}
while True:
    name = parent.receive()["trial"]
    seed = trials[name].config.run.seed
    if seed == 2:
        parent.send(cause="hang", error="a made-up hang")
    if seed in (2, 3):
        os._exit(76)
    trials[name].end(Outcome("diverged", str(os.getpid())))
    parent.send(ended=name)
"""


def test_a_worker_serves_many_trials_and_takes_only_one_along_when_it_dies(monkeypatch):
    monkeypatch.setattr(processes, "_SLICEWISE", (sys.executable, "-c", WORKER))
    keys = ["data.train=synthetic", "run.dir=sweep", "run.seed=0,1,2,3,4"]
    runs = invoke("sweep", *keys, code=1)[0]["runs"]
    assert [run["status"] == "crashed" for run in runs] == [False, False, True, True, False]
    first, second, hung, silent, last = (run["reason"] for run in runs)
    assert first == second != last
    assert hung == "a made-up hang"
    assert silent == "its process exited with code 76; see its log.txt"


def test_devices_are_split_as_far_as_the_trials_fit(monkeypatch):
    def groups(*keys, platform="gpu"):
        made_up_sweep(lambda *_: 2, "run.steps=1", "--slurm", *keys)
        return split_devices(
            LocalDevices(platform, 4, "", 2**30), read_trials(RunFolder("sweep")), None
        )

    def visible(*keys):
        return [group.environment.get("CUDA_VISIBLE_DEVICES") for group in groups(*keys)]

    four = "optim.lr=1,2,3,4"
    assert [s.environment["TPU_VISIBLE_CHIPS"] for s in groups(four, platform="tpu")] == [*"0123"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert visible(four) == [*"4567"]
    assert visible("optim.lr=1,2,3") == visible(four, "mesh.ici.tensor=2") == ["4,5", "6,7"]
    assert visible(four, "model.width=2048") == [None]  # 3 GiB of state needs all four
