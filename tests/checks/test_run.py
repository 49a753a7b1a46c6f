"""The command as a whole: its JSON, its exit codes, and under `launch`."""

import json
from pathlib import Path

import psutil
import pytest
from support import TINY, command_json, finish, start_command, wait_until
from typer.testing import CliRunner

from slicewise.cli.app import app

PLUGIN = f"--plugin={Path(__file__).with_name('trial_plugins.py')}"


def test_a_plugin_that_raises_while_the_config_is_read_is_a_failed_check():
    result = CliRunner().invoke(app, ["check", PLUGIN, "model.mlp_block=shapeless", "--json"])
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["passed"]) == (1, False)
    assert verdict["checks"][0]["detail"].startswith("the block shapeless (trial_plugins.py, line")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "--save=notes.csv"], "would overwrite a file"),
        (["check", "--devices=3"], "does not divide over 3 devices"),
        (["launch", "--hosts=2", "--save=rates.csv"], "add --check"),
    ],
)
def test_bad_input_is_refused_before_any_check(words, message):
    Path("notes.csv").write_text("mine")
    result = CliRunner().invoke(app, words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.slow
def test_launch_checks_two_hosts_with_no_data_and_saves_rates_for_the_planner():
    keys = [*TINY, "model.layers=1", "data.train=missing.jsonl", "run.dir=runs/new"]
    result = command_json("launch", "--hosts=2", "--check", "--save=rates.csv", *keys)
    assert result["passed"] and not Path("runs").exists()
    assert {"checkpoint", "later tokens", "decoding", "mesh", "step", "matmul", "dcn"} <= {
        check["name"] for check in result["checks"]
    }
    planned = CliRunner().invoke(app, ["plan", "--on=cpu-1", "--hardware=rates.csv", "--json"])
    assert json.loads(planned.stdout)["layouts"][0]["step_seconds"] > 0


@pytest.mark.slow
def test_a_host_that_freezes_ends_a_launched_check_and_is_named():
    job = start_command("launch", "--hosts=2", "--check", "--json", *TINY)

    def second():
        return [one for one in psutil.Process(job.pid).children() if "--host-id=1" in one.cmdline()]

    wait_until(second, job)
    second()[0].suspend()
    last = json.loads(finish(job, 1)[0])["checks"][-1]
    assert not last["passed"] and "host 1 gave no sign of life" in last["detail"]
