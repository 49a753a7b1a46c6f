"""Sweeps of real trials, in real processes."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import TINY, column, finish, rows_of, start_command, wait_until, write_corpus
from sweep_support import invoke

import slicewise
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import read_trials
from slicewise.studies.worker import run_trial

pytestmark = pytest.mark.slow
SMALL = [*TINY, "model.layers=1", "data.train=corpus.jsonl", "run.dir=sweep"]


def trial(rate):
    return next(Path("sweep").glob(f"lr-{rate}_*"), Path("absent"))


def starts(rate):
    return [row for row in rows_of(trial(rate), "events.jsonl") if row["event"] == "start"]


def test_a_sweep_outlives_a_diverged_trial_a_crashed_one_and_its_own_death(monkeypatch):
    write_corpus()
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    for variable in ("JAX_EXPLAIN_CACHE_MISSES", "JAX_LOG_COMPILES"):
        monkeypatch.setenv(variable, "1")
    # The last two trials never end on their own, since a target is all that can stop them.
    keys = [*SMALL, "run.steps=1e6", "eval.every=20", "eval.target_loss=3", "optim.warmup_steps=0"]
    sweep = start_command("sweep", *keys, "optim.lr=1e30,0.02,0.005,1e-9,2e-9")
    wait_until(lambda: rows_of(trial("1e-9")), sweep)
    os.kill(starts("1e-9")[0]["pid"], signal.SIGKILL)
    wait_until(lambda: rows_of(trial("2e-9")), sweep)
    worker = psutil.Process(starts("2e-9")[0]["pid"])
    sweep.kill()
    sweep.communicate()
    psutil.wait_procs([worker], timeout=5)
    assert not worker.is_running() or worker.status() == "zombie"
    assert "SIGKILL" in json.loads((trial("1e-9") / "outcome.json").read_text())["reason"]

    # Again: the crashed trial has another try, and Ctrl-C saves it.
    sweep = start_command("sweep", *keys, "optim.lr=1e30,0.02,0.005,0.01,1e-9", "--json")
    wait_until(lambda: len(starts("1e-9")) == 2, sweep)
    wait_until(lambda: rows_of(trial("1e-9"), "events.jsonl")[-1]["event"] == "evaluation", sweep)
    sweep.send_signal(signal.SIGINT)
    result = json.loads(finish(sweep, 130)[0])
    statuses = ["diverged", *["reached_target"] * 3, "waiting"]
    assert [run["status"] for run in result["runs"]] == statuses
    assert [run["eval_loss"] is None for run in result["runs"]] == [True, False, False, False, True]
    assert result["best"] == str(trial("0.02").resolve())
    assert [len(starts(rate)) for rate in ("1e30", "0.02", "0.005", "0.01")] == [1] * 4
    assert list(trial("1e-9").glob("checkpoints/*"))

    logs = "".join(log.read_text() for log in Path("sweep").glob("*/log.txt"))
    assert logs.count("CACHE MISS for 'jit_train_step'") == 1
    assert logs.count("cache hit for 'jit_train_step'") == 6

    # A trial is an ordinary run, and the same as one made alone.
    alone = slicewise.train(trial("0.01") / "config.yaml", ["run.dir=alone"], devices=1, quiet=True)
    assert alone["eval_loss"] == pytest.approx(result["runs"][3]["eval_loss"], rel=1e-4)


def test_trials_run_side_by_side_and_one_that_is_far_behind_is_stopped():
    write_corpus()
    keys = [*SMALL, "run.steps=60", "optim.lr=0.01,0.015,1e-6,0.012,20", "optim.weight_decay=0"]
    result, _ = invoke("sweep", *keys[:-2], "optim.lr=0.01,0.015", keys[-1], "--devices", 2)
    assert starts("0.01")[0]["pid"] != starts("0.015")[0]["pid"]
    assert starts("0.01")[0]["hardware"] == "1 x cpu"
    assert result["best"] == min(result["runs"], key=lambda run: run["eval_loss"])["dir"]

    # The rest as a Slurm array, with an srun that only runs its command.
    _, said = invoke("sweep", *keys, "--stop-early", "--slurm")
    script = Path("sweep/sweep.sbatch").resolve()
    assert "sbatch sweep/sweep.sbatch" in said and "#SBATCH --array=0-2\n" in script.read_text()
    Path("srun").write_text('#!/bin/sh\nshift; exec "$@"')
    Path("srun").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": "0"}
    subprocess.run(["bash", script], env=os.environ | environment, cwd="/", check=True)
    assert column(trial("1e-6"), "step")[-1] == 18

    trials = read_trials(RunFolder("sweep"))
    assert trials[2].outcome().status == "stopped"
    assert run_trial(trials[3], trials, 1).status == "finished"  # it is close to the best

    # Without the option, the stopped trial goes on.
    result, said = invoke("sweep", *keys)
    assert "at the speed of the trials so far" in said
    assert [run["status"] for run in result["runs"]][2:] == ["finished", "finished", "diverged"]
    reason = result["runs"][4]["reason"]
    assert reason.startswith("the loss left its level") and "checkpoint" not in reason
