"""A row is refused, with its line and a remedy, if the template would leave out a part of it."""

import pytest
from chat_support import CALLS, PLAIN, answer, call, message, shown, shown_chat, turns, user

from slicewise import InputError

GOOD = [user(), answer()]
CALLING = answer("", tool_calls=[call({"port": "Hull"})])
FIRST_CALL = turns("{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}")
NO_ARGUMENTS = turns("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}")
TWO_ROLES = turns(only="m.role in ('user', 'assistant')")
FIRST_SYSTEM = turns(only="m.role != 'system' or m == messages[0]")


@pytest.mark.parametrize(
    ("template", "messages", "columns", "part"),
    [
        (TWO_ROLES, [message("system", "Q"), *GOOD], {}, r"the text of message 1 \(system\)"),
        (TWO_ROLES, [*GOOD, message("tool", "A"), answer()], {}, r"the text of message 3 \(tool\)"),
        (TWO_ROLES, GOOD, {"system": "S"}, r"the text of message 1 \(system\)"),
        (FIRST_SYSTEM, [*GOOD, message("system", "S"), *GOOD], {}, "the text of message 3"),
        (turns("{{ m.content[:9] }}"), [user("one two three"), answer()], {}, "some of the text"),
        (PLAIN, [user(), CALLING], {}, "tool_calls, in message 2"),
        (NO_ARGUMENTS, [user(), CALLING], {}, "tool_calls, in message 2"),
        (FIRST_CALL, [user(), answer("", tool_calls=[call({})] * 2)], {}, "tool_calls"),
        (CALLS, [user(), CALLING | {"content": "Wait."}], {}, "the text of message 2"),
        (CALLS, [user(), CALLING | {"thinking": "R"}], {}, "the reasoning of message 2"),
        (PLAIN, [user(), answer(tool_plan="First this")], {}, "tool_plan, in message 2"),
        (PLAIN, [user(name="Ann"), user(name="Bo"), answer()], {}, "the name of message 1"),
        (PLAIN, GOOD, {"tools": [{"name": "tide"}]}, "the row's tools"),
        (PLAIN, GOOD, {"functions": [{"name": "tide"}]}, "the row's tools"),
        (PLAIN, GOOD, {"documents": [{"title": "T", "text": "Tides"}]}, "the row's documents"),
        (PLAIN, GOOD, {"chat_template_kwargs": {"effort": "high"}}, "effort, of chat_template"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "{" not in value else "",
)
def test_a_part_that_the_template_drops_is_named(template, messages, columns, part):
    pattern = f"rows.jsonl, line 2: the chat template would drop {part}.*set data.chat_template"
    with pytest.raises(InputError, match=pattern):
        shown(template, [{"messages": GOOD}, {"messages": messages, **columns}])


@pytest.mark.parametrize(
    ("body", "text", "written"),
    [
        ("{{ m.content | trim }}", " two words\n", "two words"),
        ("{{ m.content | tojson }}", 'say "so"\nnow', r'"say \"so\"\nnow"'),
        ("{{ m.content | upper }}", "two words", "TWO WORDS"),
        ("{{ m.content.replace('/no_think', '') }}", "Why?/no_think", "Why?"),
    ],
)
def test_a_template_may_reformat_a_text(body, text, written):
    assert shown_chat(turns(body), user(text), answer())[0].startswith(f"[go]user:{written}[end]")


def test_what_adds_nothing_to_the_chat_need_not_be_written():
    kwargs = {"enable_thinking": False, "instructions": "", "xml_tools": [], "effort": None}
    columns = {"tools": [{"name": "tide"}], "documents": ["Calm"], "chat_template_kwargs": kwargs}
    assert shown_chat(PLAIN, user('Calm. Use "tide"', name="Ann"), answer(), **columns) == [
        '[go]user:Calm. Use "tide"[end][go]assistant:«A[end]»'
    ]
