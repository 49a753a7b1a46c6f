from pathlib import Path

import pytest
from support import TINY, column
from sweep_support import invoke

from slicewise.spec.config_file import load_config

SMALL = [*TINY, "model.layers=1", "data.train=synthetic", "run.dir=study"]


@pytest.mark.parametrize(("flags", "batches"), [([], [8, 12, 32]), (["--strong"], [8, 8, 8])])
def test_a_cluster_gets_a_job_and_a_config_for_each_count(flags, batches):
    result, said = invoke("scale", "--hosts", "8,2,3", *SMALL, "--slurm", *flags)
    assert not result["systems"] and len(result["jobs"]) == 3
    for hosts, batch, job in zip((2, 3, 8), batches, result["jobs"], strict=True):
        script = Path(job.removeprefix("sbatch ")).read_text()
        assert f"#SBATCH --nodes={hosts}\n" in script and job in said
        config = load_config(f"{result['dir']}/hosts-{hosts}.yaml")
        assert (config.data.batch_size, config.steps) == (batch, 20)
        assert config.run.dir == f"{result['dir']}/hosts-{hosts}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hosts 2", "two or more host counts"),
        ("--hosts 1,two", "two or more host counts"),
        ("--hosts 3,6", "data.batch_size=8 should be a multiple of 3"),
        ("--hosts 1,3 --strong", "with 3 hosts: data.batch_size=8 does not divide over 3 devices"),
    ],
)
def test_every_count_is_checked_before_the_first_runs(arguments, message):
    assert message in invoke("scale", *SMALL, *arguments.split(), code=2)[1]
    assert not Path("study").exists()


@pytest.mark.slow
def test_a_local_study_is_analyzed_and_says_when_hosts_outnumber_cores(monkeypatch):
    monkeypatch.setattr("slicewise.studies.scale.usable_cores", lambda: [0])
    result, said = invoke("scale", "--hosts", "1,2", *SMALL, "run.steps=5")
    one, two = result["systems"]
    assert [(row["chips"], row["global_batch"]) for row in (one, two)] == [(1, 8), (2, 16)]
    seconds = [sorted(column(row["path"], "step_seconds"))[2] for row in (one, two)]
    assert two["weak_scaling"] == pytest.approx(seconds[0] / seconds[1])
    assert "2 hosts outnumber the 1 core" in said and "outnumber" in result["problems"][0]

    monkeypatch.setattr("slicewise.studies.scale.supervise", None)  # nothing runs again
    assert invoke("scale", "--hosts", "1,2", *SMALL, "run.steps=5")[0] == result
