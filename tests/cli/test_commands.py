import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import TINY, command_json, finish, rows_of, start_command, wait_until, write_corpus
from typer.testing import CliRunner

from slicewise.cli.app import app
from slicewise.report.terminal import printable


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["prepare", "data.train=synthetic"]]
)
def test_help_and_prepare_do_not_import_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "slicewise", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "slicewise.cli.app" in modules
    assert "jax" not in modules


def test_a_first_step_waits_for_no_package_that_it_does_not_use():
    code = "import sys, slicewise.cli.app, slicewise.training.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = "orbax plotly pyarrow scipy tensorboardX huggingface_hub jinja2 jax.experimental.pallas"
    assert {*modules} & {*slow.split(), "slicewise.planning", "slicewise.analysis"} == set()


def test_train_eval_and_generate_agree_through_the_command_line():
    Path("config.yaml").write_text(f"data:\n  train: {write_corpus()}\n  eval: val.txt\n")
    Path("val.txt").write_text("the lazy dog jumps over the naïve fox")
    trained = command_json(
        "train", "config.yaml", *TINY, "run.dir=run", "--devices", "2", "run.steps=5"
    )
    assert json.loads(Path("run/run.json").read_text())["hardware"]["mesh"]["fsdp"] == 2
    assert trained["parameters"] == 2 * 257 * 32 + 2 * (4 * 32 * 32 + 3 * 32 * 128 + 64) + 32
    evaluated = command_json("eval", "run", "--data", "val.txt", "--dtype", "float32")
    assert evaluated["loss"] == pytest.approx(trained["eval_loss"], rel=1e-5)
    assert evaluated["tokens"] == 38
    out, errors = finish(
        start_command("generate", "run", "--prompt", "the", "--max-tokens", "6", "--json")
    )
    assert (len(json.loads(out)["token_ids"]), errors) == (6, "")
    assert json.loads(out)["mbu"] > 0


def test_a_piped_first_run_prints_plain_lines_from_what_it_derived_to_what_is_next():
    out, errors = finish(start_command("train", *TINY, "run.steps=3"))
    for expected in (
        "parameters",
        "cpu device",
        "Mesh",
        "stdlib",
        "epochs",
        "held out",
        "tokens/s",
    ):
        assert expected in out
    assert (
        out.index("Training 100%")
        < out.index("Sample")
        < out.index("slicewise generate runs/stdlib-")
    )
    assert "\x1b" not in out
    assert errors == ""


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    keys = [*TINY, "data.train=synthetic", "run.steps=3"]
    process = start_command("train", *keys, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    finish(process)
    assert "━" in screen.decode()
    assert "step 3/3  loss" in screen.decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train model.layerz=2", "did you mean model.layers"),
        ("train --batch-size 4 --json", "write data.batch_size=VALUE"),
        ("train --device 2", "--devices"),
        ("launch --json", "Missing option '--hosts'; see"),
        ("train absent.yaml", "absent.yaml"),
        ("train data.train=absent.txt --devices 1", "no file matches absent.txt"),
        ("train data.batch_size=12 --devices 8", "use 8 or 16"),
        ("train --devices 0", "--devices 0"),
        ("train run.dir=a.txt/run", "not a folder"),
        ("train data.train=a.txt --devices 1", "too few to hold some out"),
        ("prepare data.tokenizer=a.txt", "not a tokenizer"),
        ("eval ./absent --data a.txt", "absent does not exist"),
        ("generate . --prompt a", ". has no run.json and no config.json"),
        ("generate . --top-p 0", "top_p=0.0 should be above 0"),
        ("train optim.name=adam", "use one of adamw, muon, sgd"),
        ("train lora.rank=2 --devices 1", "set model.load"),
        ("train lora.rank=2 lora.targets=q_proj,qery", "lora.targets has qery"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_leaves_no_run(arguments, message):
    Path("a.txt").write_text("a")
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (result.stdout and "--json" in arguments)
    assert result.stderr.count("\n") == 1
    assert not Path("runs").exists()


def test_a_failed_run_exits_1():
    arguments = ["train", *TINY, "data.train=synthetic", "optim.lr=1e30", "--devices", "1"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stderr[:23]) == (1, "Error: the run diverged")


def test_sampled_text_cannot_steer_the_terminal():
    assert printable("[red]é\tb\n\x1b[2J\r") == "[red]é\tb\n\ufffd[2J\ufffd"


@pytest.mark.slow
def test_ctrl_c_saves_though_it_also_ended_the_reader_of_the_output():
    keys = [*TINY, "data.train=synthetic", "run.dir=run", "run.steps=1e6", "eval.every=1"]
    process = start_command("train", *keys)
    wait_until(lambda: rows_of("run"), process)
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert Path("run/checkpoints", str(len(rows_of("run")))).is_dir()


def test_bash_completes_commands_options_keys_and_files():
    Path("corpus.txt").touch()
    Path("config.yaml").touch()
    typed = "slicewise tr\tcon\toptim.warmup_s\t5 data.train=cor\t--dev\t2"
    script = f'eval "$(slicewise --show-completion)"\n{typed}\x01echo \n'  # Ctrl-A
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = subprocess.run(
        ["bash", "--norc", "-i"],
        input=script,
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path, "HISTFILE": os.devnull, "INPUTRC": os.devnull},
        start_new_session=True,
    )
    assert shell.stdout == (
        "slicewise train config.yaml optim.warmup_steps=5 data.train=corpus.txt --devices 2\n"
    )


def test_the_schema_has_each_keys_choices_and_range():
    sections = json.loads(CliRunner().invoke(app, ["--schema"]).stdout)["$defs"]
    optim, run = sections["OptimConfig"]["properties"], sections["RunConfig"]["properties"]
    assert "wsd" in optim["schedule"]["anyOf"][0]["enum"]
    assert optim["lr"]["anyOf"] == [{"type": "number", "exclusiveMinimum": 0}, {"type": "null"}]
    assert run["steps"]["anyOf"][0] == {"type": "integer", "minimum": 1, "maximum": 10**18}
