"""The job that `plan --slurm` writes, under a real Slurm."""

import json
import shlex
from pathlib import Path

import pytest
from slurm_support import local_slurm
from support import TINY, rows_of, saved_steps, write_corpus
from sweep_support import invoke

pytestmark = pytest.mark.slow

# Takes the place of each command. At its n-th start, a job does what play.json's n-th entry says.
PLAY = """
import json, os, sys, time
if "SLURM_PROCID" in os.environ:
    start = int(os.getenv("SLURM_RESTART_COUNT", 0))
    with open(f"host{os.environ['SLURM_PROCID']}.jsonl", "a") as log:
        print(json.dumps(sys.argv[1:]), file=log)
    act = json.load(open("play.json"))[start].get(sys.argv[1], 0)
    if act == "wait":
        time.sleep(600)
    os._exit(act)
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with local_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def play(slurm, *starts, on="h100-8", keys=()):
    Path("play.py").write_text(PLAY)
    Path("play.json").write_text(json.dumps(starts))
    options = ["--on", on, "--slices=2", "--plugin=play.py", "--slurm=job.sbatch"]
    invoke("plan", *TINY, "data.batch_size=16", *keys, *options)
    return slurm.submit("job.sbatch")


def commands(host=0):
    return [words[0] for words in rows_of(".", f"host{host}.jsonl")]


def test_two_nodes_check_then_train_and_save_when_the_time_is_up(slurm):
    corpus = write_corpus("it's $HOME; a corpus.jsonl")
    Path("my job.yaml").write_text(json.dumps({"data": {"train": corpus}, "run": {"steps": 10**5}}))
    options = ["--on=cpu-1", "--slices=2", "--slurm=job.sbatch"]
    said = invoke("plan", "my job.yaml", *TINY, *options)[1]
    assert "sbatch job.sbatch" in said
    job = slurm.submit("--chdir=/", f"--output={Path.cwd()}/log", "job.sbatch")

    def folder():
        return next(Path().glob("runs/*"), "nowhere")

    assert slurm.wait(job, lambda: rows_of(folder()))["JobState"] == "RUNNING", Path(
        "log"
    ).read_text()
    slurm.run("scancel", "--signal=TERM", job)  # as --signal does
    state = slurm.wait(job, lambda: slurm.show(job)["Restarts"] == "1")
    slurm.run("scancel", job)
    log = Path("log").read_text()
    assert slurm.show(job)["Restarts"] == "1", (state, log)
    assert saved_steps(folder())[-1] == rows_of(folder())[-1]["step"]
    hardware = json.loads(Path(folder(), "run.json").read_text())["hardware"]
    assert (hardware["chips"], hardware["slices"]) == (2, 2)
    assert shlex.quote(f"run.dir={folder()}") in Path("job.sbatch").read_text()


@pytest.mark.parametrize(
    ("start", "on", "ran"),
    [({"check": 1}, "h100-8", ["check"]), ({"train": 2}, "h100-2", ["check", "train"])],
)
def test_a_failed_check_or_bad_input_ends_the_job(slurm, start, on, ran):
    state = slurm.wait(play(slurm, start, on=on))
    assert (state["ExitCode"], state["Restarts"]) == (f"{max(start.values())}:0", "0")
    assert state["NumNodes"] == "2" and state["TresPerNode"].endswith(f"gpu:{on[-1]}")
    assert commands(0) == commands(1) == ran


def test_the_job_starts_again_after_a_failure_to_join_and_after_a_node_fails(slurm):
    text = "data.train=a \"b\" 'c' $(d) `e`\n#SBATCH --nodes=9"
    job = play(slurm, {"check": 75}, {"train": "wait"}, {}, keys=[text])
    slurm.wait(job, lambda: "train" in commands(0) and "train" in commands(1))
    slurm.fail_second_node()
    state = slurm.wait(job)
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "2")
    assert commands(0) == commands(1) == ["check", "check", "train", "check", "train"]
    first, *others = (words[1:] for words in rows_of(".", "host1.jsonl"))
    assert text in first and all(words == first for words in others)
