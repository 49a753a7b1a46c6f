"""A tokenizer with several chat templates, in either of the forms that transformers saves."""

import json
from pathlib import Path

import pytest
from chat_support import PLAIN, answer, chat_tokenizer, encoded, message, shown, turns, user
from model_support import export
from support import documents_of, train

from slicewise.data.chat import with_template
from slicewise.data.tokenizer import load_tokenizer

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height"}}]
# As Hermes's: it fails without tools, and ends a result with a new line unless that is the last.
TOOL_USE = turns(
    "{{ m.content }}{{ '\\n' if m.role == 'tool' and not loop.last }}",
    before="{% for tool in tools %}{{ tool.function.name }};{% endfor %}",
)
TEMPLATES = {"default": PLAIN, "tool_use": TOOL_USE, "rag": turns(before="rag")}
ROWS = [{"messages": [user(), answer()], "tools": tools} for tools in (TOOLS, None, TOOLS)]
SHOWN = [f"{tools}[go]user:Q[end][go]assistant:«A[end]»" for tools in ("tide;", "", "tide;")]
forms = pytest.mark.parametrize("form", ["settings", "files"])


def saved(form, templates=TEMPLATES, folder="tokenizer"):
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    inside = listed if form == "settings" else "hidden by the files"
    files = chat_tokenizer(inside, tokenizer_class="PreTrainedTokenizerFast").files
    for name, text in templates.items() if form == "files" else ():
        path = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        files[f"{path}.jinja"] = text.encode()
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder


@forms
def test_a_row_with_tools_takes_the_template_for_them(form):
    assert shown(load_tokenizer(saved(form)), ROWS) == SHOWN
    chosen = with_template(load_tokenizer("tokenizer"), "simple").portable
    assert chosen.chat_templates.keys() == {"default"}


def test_a_turn_after_a_result_is_learnt_after_the_prompt_that_sampling_gives():
    chat = [user(), answer(weight=0), message("tool", "high"), answer("B")]
    [example] = shown(load_tokenizer(saved("files")), [{"messages": chat, "tools": TOOLS}])
    assert example.endswith("[go]tool:high[end][go]assistant:«B[end]»")


def test_a_store_is_not_reused_once_the_template_for_tools_has_changed():
    keys = {"tokenizer": saved("files"), "field": "messages"}
    before = documents_of("rows.jsonl", **keys)
    Path("tokenizer/additional_chat_templates/tool_use.jinja").write_text("!" + TOOL_USE)
    assert documents_of("rows.jsonl", **keys) == [[33, *before[0]], before[1], [33, *before[2]]]


@pytest.mark.slow
@forms
def test_a_run_and_its_export_keep_every_template_and_agree_with_transformers(form):
    transformers = pytest.importorskip("transformers")
    keys = ["data.train=rows.jsonl", "data.field=messages", "data.eval=rows.jsonl", "run.steps=1"]
    train(*keys, f"data.tokenizer={saved(form)}", "data.seq_len=48", "run.dir=run")
    export("run", "out")
    for folder in ("tokenizer", "out"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert theirs.chat_template == TEMPLATES
        for row in ROWS:
            ids = theirs.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]
            assert encoded(load_tokenizer("run"), [row])[0].tolist() == ids
