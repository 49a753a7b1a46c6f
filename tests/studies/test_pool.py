"""How devices are split among workers, and workers that play a script in place of training."""

import sys
from unittest.mock import Mock

from sweep_support import invoke, made_up_sweep

from slicewise import processes
from slicewise.parallel.joining import find_job
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import read_trials
from slicewise.studies import pool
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


def test_a_worker_joins_no_job_that_the_sweep_is_started_in(monkeypatch):
    started = []
    monkeypatch.setattr(
        pool, "Child", lambda *_, environment, **__: started.append(environment) or Mock()
    )
    pool.Worker([], pool.DeviceGroup(1, {}, [])).start(Mock())
    job = {"SLICEWISE_COORDINATOR": "a:1", "SLICEWISE_HOSTS": "4", "SLICEWISE_HOST_ID": "3"}
    for around in (job, {"SLURM_STEP_NUM_TASKS": "8"}):
        assert find_job(around) and find_job(around | started[0]) is None


def test_devices_are_split_as_far_as_the_trials_fit(monkeypatch):
    def groups(*keys, platform="gpu", kind=""):
        made_up_sweep(lambda *_: 2, "run.steps=1", "--slurm", *keys)
        return split_devices(
            LocalDevices(platform, 4, kind, 2**30), read_trials(RunFolder("sweep")), None
        )

    def visible(*keys):
        return [group.environment.get("CUDA_VISIBLE_DEVICES") for group in groups(*keys)]

    four = "optim.lr=1,2,3,4"
    assert [s.environment["TPU_VISIBLE_CHIPS"] for s in groups(four, platform="tpu")] == [*"0123"]
    chips = groups(four, platform="tpu", kind="TPU7x")  # of two devices each
    assert [(s.devices, s.environment["TPU_VISIBLE_CHIPS"]) for s in chips] == [(2, "0"), (2, "1")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert visible(four) == [*"4567"]
    assert visible("optim.lr=1,2,3") == visible(four, "mesh.ici.tensor=2") == ["4,5", "6,7"]
    assert visible(four, "model.width=2048") == [None]  # 3 GiB of state needs all four
