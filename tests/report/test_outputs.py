"""No output takes the place of a user's file, and none is left half written."""

import csv
import errno
import os
import re
import zipfile
from pathlib import Path

import pytest
from mlperf_support import write_result
from support import TINY, contents, write_corpus
from sweep_support import invoke

from slicewise.spec.config_file import load_config

PLAN = ["plan", *TINY, "--on", "v6e-8"]
COMMANDS = {
    "plan --yaml": [*PLAN, "--yaml"],
    "plan --html": [*PLAN, "--html"],
    "plan --check --html": ["plan", "--check", "published.csv", "--html"],
    "analyze --csv": ["analyze", "v9.0", "--csv"],
    "analyze --html": ["analyze", "v9.0", "--html"],
}
each_command = pytest.mark.parametrize("words", COMMANDS.values(), ids=COMMANDS)


@pytest.fixture(autouse=True)
def inputs():
    write_result("small", [60])
    Path("published.csv").write_text(
        "layers,d_model,seq_len,global_batch_seqs,accelerator,chips\n2,256,128,8,v5e,4\n"
    )


def refused(*words):
    """What the command said, if it left every file as it was."""
    before, said = contents("."), invoke(*words, code=2)[1]
    assert contents(".") == before
    return said


@each_command
def test_a_users_file_is_kept_under_any_of_its_names(words):
    Path("link").symlink_to(write_corpus())
    os.link("corpus.jsonl", "twin")
    for name in ("corpus.jsonl", "link", "twin"):
        assert "is not an earlier output" in refused(*words, name)


@each_command
def test_an_earlier_output_is_replaced_until_it_is_edited(words):
    Path("out").touch(0o600)  # as mktemp leaves it
    invoke(*words, "out")
    earlier = Path("out").rename("moved").read_text()
    write_result("large", [40], chips=16)
    changed = [word.replace("v6e-8", "v6e-4") for word in words]
    Path("published.csv").write_text(Path("published.csv").read_text().replace("256", "512"))
    invoke(*changed, "moved")
    assert Path("moved").read_text() != earlier
    assert Path("moved").stat().st_mode & 0o777 == 0o600

    Path("moved").write_text(f"{earlier}# mine\n")
    assert "has been edited" in refused(*words, "moved")


def test_an_output_of_another_kind_is_kept():
    invoke(*PLAN, "--yaml", "best.yaml", "--html", "page.html")
    assert "is not an earlier output" in refused(*PLAN, "--html", "best.yaml")
    assert "is not an earlier output" in refused("analyze", "v9.0", "--csv", "page.html")


def test_an_input_is_kept_even_if_it_is_an_earlier_output():
    invoke(*PLAN, "--yaml", "best.yaml")
    invoke("analyze", "v9.0", "--csv", "table.csv")
    again = ["plan", "best.yaml", "--on", "v6e-8", "--yaml", "./best.yaml"]
    assert "would overwrite an input" in refused(*again)
    assert "would overwrite an input" in refused("analyze", "table.csv", "--csv", "table.csv")


def test_a_file_with_no_checksum_is_replaced_only_if_nothing_in_it_is_lost():
    invoke(*PLAN, "--yaml", "best.yaml")
    bare = re.sub("# Once edited.*\n", "", Path("best.yaml").read_text())
    Path("best.yaml").write_text(bare.replace("layers: 2", "layers: 3"))
    assert "has been edited" in refused(*PLAN, "--yaml", "best.yaml", "--html", "page.html")
    Path("best.yaml").write_text(bare)
    invoke(*PLAN, "--yaml", "best.yaml")

    invoke("analyze", "v9.0", "--csv", "table.csv")
    rows = [row[:-1] for row in csv.reader(Path("table.csv").read_text().splitlines())]
    with open("table.csv", "w") as file:
        csv.writer(file, lineterminator="\n").writerows([*rows, ["mine"]])
    assert "has been edited" in refused("analyze", "v9.0", "--csv", "table.csv")


@each_command
def test_a_full_disk_leaves_the_earlier_output(words, monkeypatch):
    invoke(*words, "out")
    write_bytes = Path.write_bytes

    def half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", half)
    assert "out can't be written: No space left" in refused(*words, "out")


def test_a_link_is_written_through_and_a_pipe_is_written_to():
    Path("link").symlink_to("best.yaml")
    invoke(*PLAN, "--yaml", "link")
    assert Path("link").is_symlink()
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        invoke(*PLAN, "--yaml", "pipe")
        assert pipe.read() == Path("best.yaml").read_text()


def test_a_read_only_output_is_kept():
    invoke(*PLAN, "--yaml", "best.yaml")
    Path("best.yaml").chmod(0o444)
    assert "is read-only" in refused(*PLAN, "--yaml", "best.yaml")


def test_compile_keeps_a_users_file_and_says_so_before_it_compiles():
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("header.json", "{}")
    for name in (write_corpus(), "photos.zip"):
        assert "not an earlier output" in refused("compile", *TINY, "--on", "v6e-4", "--save", name)


def test_a_planned_config_names_no_executable():
    invoke(*PLAN, "compute.executable=step.zip", "--yaml", "best.yaml")
    assert "step.zip" not in Path("best.yaml").read_text()
    assert load_config("best.yaml").model.width == 32
