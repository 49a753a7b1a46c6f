"""A study writes only in its own folder, and there replaces only its own files."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import TINY, contents
from sweep_support import invoke, made_up_sweep
from typer.testing import CliRunner

from slicewise.cli.app import app
from slicewise.runs.folder import RunFolder
from slicewise.runs.trials import read_trials

SMALL = [*TINY, "data.train=synthetic", "run.steps=2"]
SWEEP = ["sweep", *SMALL, "optim.lr=1,2", "--slurm"]
SCALE = ["scale", *SMALL, "--hosts", "1,2", "--slurm"]


def submitted(script):
    """The words that srun gets. As Slurm does, this runs a copy, and says where the script lay."""
    Path("bin").mkdir(exist_ok=True)
    answer = f"echo JobId=7; echo '   Command={Path(script).resolve()}'"
    for name, line in {"srun": 'printf "%s\\n" "$@"', "scontrol": answer}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{line}\n")
        Path("bin", name).chmod(0o755)
    job = {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": "1"}
    spooled = os.path.abspath(shutil.copy(script, "bin/slurm_script"))
    return subprocess.check_output(["bash", spooled], env=job, cwd="/", text=True).splitlines()


@pytest.mark.parametrize(
    ("words", "name", "text"),
    [
        (SWEEP, "sweep.json", '{"method": "bayes"}'),
        (SWEEP, "sweep.json", '{"version": 1, "trials": []}'),
        (SWEEP, "sweep.json", '{"version": 1, "trials": [{"name": "a", "loss": 2}]}'),
        (SWEEP, "sweep.json", "[1"),
        (SWEEP, "sweep.sbatch", "#!/bin/bash\n#SBATCH --nodes=2\nsrun mine\n"),
        (SWEEP, "report.html", "<!doctype html>\n<p>Mine</p>"),
        (SCALE, "report.html", "<!doctype html>\n<p>Mine</p>"),
    ],
)
def test_a_folder_with_someone_elses_file_is_refused(words, name, text):
    Path("study").mkdir()
    Path("study", name).write_text(text)
    assert f"study/{name}" in invoke(*words, "run.dir=study", code=2)[1]
    assert contents("study") == {name: text.encode()}


@pytest.mark.parametrize(
    ("words", "pattern"), [(SWEEP, "*.sbatch"), (SCALE, "*2.sbatch"), (SCALE, "*2.yaml")]
)
def test_a_jobs_file_is_written_again_until_it_is_edited(words, pattern):
    for _ in range(2):
        invoke(*words, "run.dir=study")
    (file,) = Path("study").rglob(pattern)
    file.write_text(file.read_text() + "# mine\n")
    before = contents("study")
    assert "has been edited" in invoke(*words, "run.dir=study", code=2)[1]
    assert contents("study") == before


def test_a_copied_or_moved_sweep_works_on_itself():
    rates = set()

    def sweep(folder, values):
        rates.clear()
        keys = ["run.steps=1", f"run.dir={folder}", f"optim.lr={values}"]
        return made_up_sweep(lambda config, _: rates.add(config.optim.lr) or 2, *keys)[0]

    sweep("first", "1,2")
    before = contents("first")
    shutil.copytree("first", "copy")
    # A worker has only sweep.json to go by.
    folders = {Path(trial.config.run.dir).parent for trial in read_trials(RunFolder("copy"))}
    assert folders == {Path.cwd() / "copy"}
    assert Path(sweep("copy", "1,2,3")["best"]).parent.name == "copy" and rates == {3}
    assert contents("first") == before
    Path("copy").rename("moved")
    assert Path(sweep("moved", "1,2,3")["best"]).parent.name == "moved" and not rates
    assert not Path("copy").exists()


def test_a_sweeps_list_cannot_name_a_folder_outside_it():
    invoke(*SWEEP, "run.dir=study")
    listed = Path("study/sweep.json")
    listed.write_text(listed.read_text().replace('"name": "lr-', '"name": "../lr-'))
    assert "is damaged" in invoke("plan", "--on", "v6e-8", "--critical-batch", "study", code=2)[1]


def test_the_job_scripts_of_a_copy_train_the_copy():
    invoke(*SWEEP, "run.dir=sweep")
    study = invoke(*SCALE, "run.dir=scale")[0]["dir"]
    array = shutil.copytree("sweep", Path.cwd() / "a copy")
    second = read_trials(RunFolder(array))[1].folder.path.name
    assert submitted(array / "sweep.sbatch")[-4:] == ["sweep-worker", str(array), "--trial", second]
    copy = shutil.copytree(study, Path.cwd() / "another")
    expected = ["train", f"{copy}/hosts-2.yaml", f"run.dir={copy}/hosts-2"]
    assert submitted(copy / "hosts-2.sbatch")[-3:] == expected
    # The user's own version of a script, kept elsewhere, still finds the study.
    assert submitted(shutil.copy("sweep/sweep.sbatch", "mine"))[-3] == str(Path.cwd() / "sweep")


def test_a_task_whose_trial_has_left_the_sweep_is_refused():
    invoke(*SWEEP, "run.dir=study")
    for words, message in ((["--trial=old"], "old is no longer a trial"), ([], "--trial NAME")):
        result = CliRunner().invoke(app, ["sweep-worker", "study", *words])
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_an_executable_reaches_a_trial_only_by_the_command_line():
    invoke(*SWEEP, "run.dir=study", "compute.executable=step.zip")
    assert submitted("study/sweep.sbatch")[-1] == "--executable=step.zip"
    listed = Path("study/sweep.json")
    assert "step.zip" not in listed.read_text()
    stored = json.loads(listed.read_text())
    stored["trials"][0]["config"]["compute"]["executable"] = "step.zip"
    listed.write_text(json.dumps(stored))
    assert read_trials(RunFolder("study"))[0].config.compute.executable is None

    for text in ("compute: {executable: a}", "sweep: {compute.executable: [a, b]}"):
        Path("sweep.yaml").write_text(text)
        assert "command line" in invoke("sweep", "sweep.yaml", *SWEEP[1:], code=2)[1]
    assert "leave it out" in invoke(*SCALE, "compute.executable=step.zip", code=2)[1]
