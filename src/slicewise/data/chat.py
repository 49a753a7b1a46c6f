"""Chats: their messages as people store them, and the template that a tokenizer has for them."""

import json
from datetime import date
from typing import Any

from slicewise.data.sandbox import Template
from slicewise.data.tokenizer import TEMPLATE, Tokenizer
from slicewise.files.places import locate
from slicewise.spec.errors import InputError

Message = dict[str, Any]

# For a model that has none. It needs no new token.
_SIMPLE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)


def with_template(tokenizer: Tokenizer, choice: str | None) -> Tokenizer:
    """Give the tokenizer `data.chat_template`, which then goes wherever its files go."""
    if not choice:
        return tokenizer
    source = {"simple": _SIMPLE, "none": ""}.get(choice.lower())
    if source is None:
        try:
            source = locate(choice).read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
        except (OSError, ValueError):
            raise InputError(
                f"data.chat_template={choice} should be simple, none or a Jinja file in UTF-8"
            ) from None
    tokenizer.files[TEMPLATE] = source.encode()
    return tokenizer


def turn_end(tokenizer: Tokenizer) -> list[int]:
    """The special token after an answer, which a base model's `eos_token` often is not."""
    try:
        text = Template(tokenizer, date.today()).ask("after_answer")
    except InputError:
        return []
    ids = tokenizer.portable.encode([text.strip()])[0][:1]
    return [] if tokenizer.portable.decode(ids) else ids


def as_tools(value: Any) -> list[Any] | None:
    """Data sets often hold the list as JSON text."""
    tools = _parsed(value) or None
    if not isinstance(tools, list | None):
        raise InputError("tools should be a list of JSON schemas")
    return tools


def as_messages(value: Any) -> list[Message]:
    """Checked, with null fields left out, as Parquet adds them, and text parts joined."""
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        raise InputError('a chat should be a list such as [{"role": "user", "content": "Hi"}]')
    messages = []
    for one in value:
        message = {key: part for key, part in one.items() if part is not None}
        role, content = message.get("role"), message.get("content", "")
        if not isinstance(role, str) or not message.keys() & {"content", "tool_calls"}:
            raise InputError(f"a message needs role and content, and has {', '.join(message)}")
        if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
            content = "".join(str(part["text"] or "") for part in content)
        if not isinstance(content, str):
            raise InputError("a message's content should be text")
        if calls := _parsed(message.pop("tool_calls", None)):
            message["tool_calls"] = _with_arguments(calls)
        messages.append(message | {"role": role.strip().lower(), "content": content})
    return messages


def _with_arguments(call: Any) -> Any:
    """OpenAI's format has arguments as JSON text, which a template would quote a second time."""
    if isinstance(call, list):
        return [_with_arguments(one) for one in call]
    if isinstance(call, dict):
        return {k: (_parsed if k == "arguments" else _with_arguments)(v) for k, v in call.items()}
    return call


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value
