"""Roles, reasoning and tool calls reach a template in the form that it reads."""

import json

import pytest
from chat_support import (
    ALTERNATING,
    CALLS,
    LAST_REASONING,
    NO_REASONING,
    PLAIN,
    answer,
    call,
    message,
    shown_chat,
    turns,
    user,
)

from slicewise import InputError

EXCHANGE = "[go]user:Q[end][go]assistant:«A[end]»"
THOUGHTS = [
    answer("A", reasoning_content="R"),
    answer("A", reasoning="R"),
    answer("A", thinking="R"),
    answer([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    answer("<think>\nR\n</think>\n\nA"),
]


@pytest.mark.parametrize(
    ("template", "role", "expected"),
    [
        (turns(only="m.role != 'developer'"), "developer", f"[go]system:S[end]{EXCHANGE}"),
        (turns(only="m.role != 'system'"), "system", f"[go]developer:S[end]{EXCHANGE}"),
        (PLAIN, "developer", f"[go]developer:S[end]{EXCHANGE}"),
        (ALTERNATING, "developer", "[go]S|Q[end]\n[go]«A[end]»\n"),
    ],
)
def test_instructions_take_the_role_that_the_template_knows(template, role, expected):
    assert shown_chat(template, message(role, "S"), user(), answer()) == [expected]


def test_a_tools_result_takes_the_role_that_the_template_knows():
    template = turns(only="m.role in ('user', 'assistant', 'ipython')")
    assert shown_chat(template, user(), answer(), message("tool", "4"), answer("B")) == [
        f"{EXCHANGE}[go]ipython:4[end][go]assistant:«B[end]»"
    ]


def test_a_role_that_would_be_written_as_the_assistants_is_refused():
    template = (
        "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>"
        "{% endfor %}{{ '<bot>' if add_generation_prompt }}"
    )
    with pytest.raises(InputError, match=r"line 1: .* a system message as the assistant's; move"):
        shown_chat(template, message("system", "S"), user(), answer())


@pytest.mark.parametrize("turn", THOUGHTS)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "«[think]\nR\n[/think]\n\nA[end]»"),
        (LAST_REASONING, "«[think]R[/think]A[end]»"),
        (NO_REASONING, "[think]\n«R\n[/think]\n\nA[end]»"),
    ],
    ids=["plain", "last", "stripped"],
)
def test_reasoning_in_any_form_is_trained_on(template, expected, turn):
    assert shown_chat(template, user(), turn) == [f"[go]user:Q[end][go]assistant:{expected}"]


def test_each_turns_reasoning_is_learnt_after_the_prompt_that_sampling_gives():
    chat = [user(), answer(thinking="R"), user("P"), answer("B", thinking="S")]
    assert shown_chat(LAST_REASONING, *chat) == [
        "[go]user:Q[end][go]assistant:«[think]R[/think]A[end]»",
        "[go]user:Q[end][go]assistant:A[end][go]user:P[end][go]assistant:«[think]S[/think]B[end]»",
    ]


def test_reasoning_that_a_template_writes_only_before_a_call_is_not_written_twice():
    body = "{% for c in m.tool_calls %}({{ m.thinking }}){{ c.function | tojson }}{% endfor %}"
    turn = answer("", thinking="R", tool_calls=[call({})])
    assert shown_chat(turns(body + "{{ m.content }}"), user(), turn) == [
        '[go]user:Q[end][go]assistant:«(R){"name": "tide", "arguments": {}}[end]»'
    ]


@pytest.mark.parametrize(
    "arguments", [{"port": "Hull", "days": 2}, '{"port":"Hull",\n"days":2}'], ids=["object", "text"]
)
@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"port": "Hull", "days": 2}'),
        ("{{ '' + c.function.arguments }}", '{"port": "Hull", "days": 2}'),
        ("{{ c.function.arguments }}", '{"port": "Hull", "days": 2}'),
        ("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }};{% endfor %}", None),
    ],
)
def test_arguments_are_the_same_as_an_object_and_as_json_text(form, expected, arguments):
    body = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}" + form + "{% endfor %}"
    assert shown_chat(turns(body), user(), answer(None, tool_calls=[call(arguments)])) == [
        f"[go]user:Q[end][go]assistant:«tide{expected or 'port=Hull;days=2;'}[end]»"
    ]


def test_a_template_that_writes_calls_only_when_the_content_is_null_gets_null():
    body = "{{ m.tool_calls[0].function | tojson if m.content is none else m.content }}"
    assert shown_chat(turns(body), user(), answer("", tool_calls=[call({"a": 1})])) == [
        '[go]user:Q[end][go]assistant:«{"name": "tide", "arguments": {"a": 1}}[end]»'
    ]


def test_openais_older_function_calls_read_as_tool_calls():
    older = {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"a": 1}'}}
    chat = [user(), older, message("function", "4", name="tide"), answer()]
    tools = json.dumps([{"type": "function", "function": {"name": "tide"}}])
    assert shown_chat(CALLS, *chat, functions=[{"name": "tide"}]) == [
        f'[s]{tools}[go]user:Q[end][go]assistant:«tide{{"a": 1}}[end]»'
        "[go]tool:4[end][go]assistant:«A[end]»"
    ]
