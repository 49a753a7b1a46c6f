"""The manual and `--help` against the product. Every command here is read from them."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from mlperf_support import write_result
from model_support import write_chats
from posttraining_support import pairs, write_rows
from support import ROOT, command_json, prose, write_corpus
from typer.testing import CliRunner

import slicewise
from slicewise.cli.app import app
from slicewise.cli.shared import split_settings
from slicewise.spec.config_file import KEYS, is_key, load_config
from slicewise.spec.yaml_file import RECIPES
from slicewise.studies.grid import read_grid

PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
COMMANDS = {
    name: one for name, one in typer.main.get_command(app).commands.items() if not one.hidden
}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHORT = ["run.steps=2", "data.seq_len=64", "data.eval=validation.txt", "compute.dtype=float32"]
NARROW = ["model.layers=2", "model.width=32", "model.heads=4", "model.mlp_width=32"]


def blocks(*languages):
    return [
        (page, text)
        for page in PAGES
        for language, text in FENCED.findall(PAGES[page])
        if language in languages
    ]


def commands_in(script):
    """The words after each `slicewise` that starts a line, without comments and redirections."""
    lines = re.findall(r"^\s*slicewise (.*)", script.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


SCRIPTS = [text for _, text in blocks("sh", "")] + [one.help for one in COMMANDS.values()]
EXAMPLES = [words for script in SCRIPTS for words in commands_in(script) if words[0] in COMMANDS]


def parsed(words):
    name, *arguments = words
    return COMMANDS[name].make_context(name, arguments).params


def invoke(*words):
    return CliRunner().invoke(app, words, input="Hi\n", catch_exceptions=False)


def run(*words):
    result = invoke(*words)
    assert result.exit_code == 0, f"slicewise {shlex.join(words)}\n{result.stderr}"


def check_config(source, overrides):
    """Of each trial, if it is a sweep's."""
    grid = read_grid(source, overrides)
    for _, keys in grid.points():
        load_config(grid.file, grid.fixed + keys)


@pytest.fixture
def plugin():
    runpy.run_path(ROOT / "examples/plugin/slicewise_example_plugin.py")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_and_a_summary_that_fits_the_list(name):
    assert name in [words[0] for words in commands_in(invoke(name, "--help").stdout)]
    assert COMMANDS[name].help.splitlines()[0] in invoke("--help").stdout


def test_the_version_is_the_one_that_heads_the_changelog():
    newest = re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[0]
    assert invoke("--version").stdout.split() == ["slicewise", newest]


@pytest.mark.parametrize("words", EXAMPLES, ids=lambda words: " ".join(words)[:60])
def test_an_example_has_valid_options_and_settings(words):
    given = parsed(words)
    source, overrides = split_settings(list(given.get("settings") or ()))
    if given.get("maxtext"):
        run("from-maxtext", *given["settings"])
    elif words[0] == "sweep" and not given["ladder"]:
        is_ours = (source or "").startswith("examples/")
        check_config(str(ROOT / source) if is_ours else None, overrides)
    else:
        load_config(source if source in RECIPES else None, overrides)


def test_the_configs_that_the_manual_shows_are_valid():
    for _, text in blocks("yaml"):
        Path("shown.yaml").write_text(text)
        (check_config if "sweep:" in text else load_config)("shown.yaml", [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_options_and_keys_that_exist(page):
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    attributes = "logits|generate|weights|config|frozen"
    attributes += r"|lora_\w+|enable_lora" * (page.name == "maxtext.md")  # MaxText's own keys
    files = rf"(?!(?:json|jsonl|yaml|py|html|sbatch|safetensors|{attributes})\b)"
    for span in re.findall(r"`([^`]+)`", FENCED.sub("", PAGES[page])):
        for key in re.findall(rf"(?<!\S)(?:{sections})\.{files}[\w.]*\w", span):
            assert (
                is_key(key)
                or key.endswith(".options")
                or any(known.startswith(f"{key}.") for known in KEYS)
            ), span
        name, *words = span.removeprefix("slicewise ").split()
        if span.startswith("slicewise ") and not name.startswith("-"):
            assert name in COMMANDS, span
        if name in COMMANDS:
            options = {option for param in COMMANDS[name].params for option in param.opts}
            assert {word for word in words if word.startswith("--")} <= {*options, "--help"}, span


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    text = re.sub("`[^`]*`", "", FENCED.sub("", PAGES[page]))
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", text):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", PAGES[target]), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert anchor in slugs, link


def test_the_readme_lists_every_page():
    for page in list(PAGES)[1:]:
        assert f"](docs/{page.name})" in PAGES[ROOT / "README.md"]


def write_what_the_examples_read():
    for name in ("corpus.jsonl", "more.jsonl"):
        write_corpus(name)
    for seed, name in enumerate(("validation.txt", "train.txt")):
        Path(name).write_text(prose(100, seed), "utf-8")
    write_chats("chats.jsonl", [(f"Say {number}", str(number)) for number in range(40)])
    answers = [{"instruction": f"Say {number}", "output": str(number)} for number in range(40)]
    Path("chats.json").write_text(json.dumps(answers))
    Path("questions.jsonl").write_text('{"question": "Say 1", "answer": 1}\n')
    write_rows("preferences.json", pairs(20))
    Path("corpus").mkdir()
    pq.write_table(pa.table({"text": [prose(100)]}), "corpus/0.parquet")
    for folder in ("benchmarks", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    for chips in (512, 1024):
        name, home = f"cloud-tpu-trillium-{chips}-maxtext", "training_results_v4.1/Google"
        write_result(name, [60, 61, 62], chips, "TPU-trillium", home)
    # Folders named like hub ids stand in for them.
    run("train", *NARROW, *SHORT, "run.dir=base", "data.chat_template=simple", "--devices", "1")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
        run("export", "base", name)


def run_shrunk(words, seen):
    name, given, line = words[0], parsed(words), " ".join(words)
    source = split_settings(list(given.get("settings") or ()))[0]
    small = SHORT + NARROW * ("model.load" not in line and not given.get("maxtext"))
    small += ["model.layers=4"] * ("layer_kinds" in line)
    swept = {word.partition("=")[0] for word in words if "," in word}
    small = [key for key in small if key.partition("=")[0] not in swept]
    small += ["data.eval=null", "data.seq_len=128"] * bool(re.search("=dpo|prompt_field", line))
    if re.search(r"(s3|gs|hf)://|items@", line):
        return  # tests/files, data and maxtext have the servers and the checkpoints
    if "--tasks" in words or "eval.tasks" in line:
        return  # their data is on the hub; see tests/inference/test_tasks.py
    if re.search(r"ladder|law\.", line):
        return  # they need minutes of training; see tests/planning/test_sizing.py
    if name in ("compile", "serve"):
        return  # see the last test, and tests/serving
    if name == "check" and given["save"]:  # which a later example reads
        run(*words, *small, "--devices", "1")
    elif name == "check" or (name == "launch" and given["check"]):
        load_config(source, split_settings(list(given["settings"] or ()))[1])  # see tests/checks
    elif name == "train" and source and not given["maxtext"]:
        load_config(source)  # it is for a cluster
    elif name == "train":
        run(*words, *small, "--devices", str(given["devices"] or 1))
    elif name in ("launch", "sweep") and name not in seen:
        command_json(*words, *small)
    elif name == "launch":  # each would take a quarter of a minute to start its processes
        load_config(source, [*given["settings"], *small])
    elif name in ("sweep", "scale"):
        run(*words, *small, "--dry-run" if name == "sweep" else "--slurm")
    else:
        if name == "export":
            with suppress(FileNotFoundError):
                shutil.rmtree(words[2])
        run(*(re.sub(r"checkpoints/\d+", "checkpoints/2", word) for word in words))


@pytest.mark.slow
def test_the_examples_run_in_the_manuals_order(monkeypatch, plugin):
    write_what_the_examples_read()
    seen = set()
    guide = commands_in(PAGES[ROOT / "docs/pretraining.md"])  # which has a test of its own
    for words in map(list, dict.fromkeys(tuple(one) for one in EXAMPLES if one not in guide)):
        run_shrunk(words, seen)
        seen.add("check" if "--check" in words else words[0])

    train = slicewise.train
    monkeypatch.setattr(
        slicewise, "train", lambda config, keys: train(config, keys + SHORT + NARROW, devices=1)
    )
    for page, text in blocks("python"):
        exec(compile(text, page, "exec"), {"slicewise": slicewise})


@pytest.mark.slow
@pytest.mark.tpu
@pytest.mark.skipif(not find_spec("libtpu"), reason="the tpu extra is not installed")
@pytest.mark.parametrize("words", [w for w in EXAMPLES if w[0] == "compile"], ids=" ".join)
def test_the_examples_of_compile_fit(words):
    assert command_json(*words)["fits"]
