"""The pool's rules, on real processes that play a script in place of training."""

import sys

from sweep_support import invoke

from slicewise import processes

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
