"""Which Python `make` builds its environment with, and what it trains."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

# Runs the code that it is given, as another version would, and perhaps with a module missing.
PYTHON = """#!{real} -S
import sys
code, sys.argv = sys.argv[2], ["-c", *sys.argv[3:]]
import bz2, ctypes, ensurepip, lzma, ssl, sysconfig, venv
sysconfig.get_config_vars()
sys.version_info = (3, {minor}, 0)
sys.modules[{lacks!r}] = None
exec(code)
"""


def install(path, minor=None, lacks="nothing"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = PYTHON.format(real=sys.executable, minor=minor, lacks=lacks)
    Path(path).write_text(text if minor else "#!/bin/sh\nexit 127\n")
    Path(path).chmod(0o755)


def chosen(here, *options):
    command = [shutil.which("make"), "-n", "-f", ROOT / "Makefile", ".venv/bin/python", *options]
    env = {"PATH": f"{here}/shims:{here}/my bin", "PYENV_ROOT": f"{here}/pyenv"}
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    made = [line.removesuffix(" -m venv .venv") for line in lines if " -m venv " in line]
    return made[0].strip("'").removeprefix(f"{here}/") if made else None


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("make"), reason="it needs make")
def test_make_takes_the_newest_supported_python_that_works(tmp_path):
    install("shims/python3.13")
    install("my bin/python3.13", 13, lacks="ensurepip")
    install("my bin/python3.14", 14)
    install("my bin/python3", 11)
    assert chosen(tmp_path) == "my bin/python3"
    install("pyenv/versions/3.12.4/bin/python3.12", 12)
    assert chosen(tmp_path) == "pyenv/versions/3.12.4/bin/python3.12"
    assert chosen(tmp_path, "PYTHON=mine") == "mine"
    install(".venv/bin/python", 11)
    assert chosen(tmp_path) is None


@pytest.mark.skipif(not shutil.which("make"), reason="it needs make")
@pytest.mark.parametrize(
    ("given", "recipe"),
    [
        ("", "speedrun"),
        ("run.dir=new --devices 2", "speedrun"),
        ("run.dir=old", ""),
        ("my.yaml run.steps=5", ""),
        ("model.load=base", ""),
    ],
)
def test_make_train_takes_the_recipe_only_for_a_new_model(given, recipe):
    Path("old").mkdir()
    Path("old/config.yaml").touch()
    command = ["make", "-snf", ROOT / "Makefile", "-o", "install", "train", f"ARGS={given}"]
    assert subprocess.check_output(command, text=True).split()[2:] == f"{recipe} {given}".split()
