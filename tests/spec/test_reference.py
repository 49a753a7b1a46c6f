import runpy

from support import ROOT

from slicewise.runs.resume import default_folder
from slicewise.spec.config_file import KEYS, config_schema, load_config


def test_the_generated_pages_are_those_of_this_code():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "run python docs/generate.py"


def test_the_reference_has_every_key():
    manual = (ROOT / "docs" / "config.md").read_text("utf-8")
    names = [key.replace("local_rope_scaling", "rope_scaling") for key in KEYS]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_schema_explains_a_key_and_gives_no_default_that_is_worked_out():
    optim = config_schema()["$defs"]["OptimConfig"]["properties"]
    assert optim["beta2"]["default"] == 0.95
    assert "peak rate" in optim["lr"]["description"]
    assert "default" not in optim["lr"]


def test_a_command_with_no_run_dir_finds_the_folder_of_an_earlier_release():
    assert default_folder(load_config()) == "runs/stdlib-15236c"
