"""Messages in the form that one template reads, which is found by rendering made-up chats."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from slicewise.data.markers import ANSWER, TOOL_ROLES, USER
from slicewise.data.rendering import Message, Refusal, Render

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINK, END_THINK = "<think>", "</think>"

_SYSTEM_ROLES = ("system", "developer")
_WORD = "zqxj"  # which no template has


def split_reasoning(content: str) -> tuple[str, str]:
    """An answer's inline reasoning, and the rest."""
    reasoning, _, rest = content.rpartition(END_THINK)
    return reasoning.replace(THINK, "", 1).strip(), rest


class Dialect:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._roles = {"user": "user", "assistant": "assistant"}

    def adapted(self, message: Message, trained: bool) -> Message:
        role = message["role"]
        if role not in self._roles:
            self._roles[role] = self._role_for(role)
        message = message | {"role": self._roles[role]}
        if trained:  # what the template does with other turns' reasoning is its own affair
            message = self._with_reasoning(message)
        if "tool_calls" in message:
            as_text, blank = self._call_form
            message["tool_calls"] = _with_arguments(message["tool_calls"], as_text)
            message["content"] = message["content"] or blank
        return message

    @cached_property
    def strips_reasoning(self) -> bool:
        """Even from the last turn, as DeepSeek-R1's template does."""
        return not self._writes({"content": f"{THINK}\n{_WORD}\n{END_THINK}\n\nb"})

    def _role_for(self, role: str) -> str:
        """The role itself if the template knows it, or else another name for it."""
        if role in _SYSTEM_ROLES:
            names: tuple[str, ...] = _SYSTEM_ROLES
            before, after = [], [USER, ANSWER]
        elif role in TOOL_ROLES:
            names = TOOL_ROLES
            before, after = [USER, _call(*self._call_form)], [ANSWER]
        else:
            return role

        def text(name: str) -> str:
            message = {"role": name, "content": _WORD * 2, "name": "f", "tool_call_id": "call00001"}
            found = self._render.probe([*before, message, *after])
            return found if _WORD * 2 in found else ""

        # A template's last `else` takes any role that it doesn't know for the assistant's.
        mistaken = {text("assistant")} - {text("user"), ""}
        for name in (role, *names):
            if text(name) not in {"", *mistaken}:
                return name
        if text(role):
            raise Refusal(
                f"would write a {role} message as the assistant's; move its text into a user "
                f"message, or set data.chat_template to a Jinja file that knows the role"
            )
        return role

    def _with_reasoning(self, message: Message) -> Message:
        content, keys = message["content"] or "", self._reasoning_keys
        given = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        inline, rest = split_reasoning(content)
        if given.strip() and not inline:
            if any(message.get(key) for key in keys):
                return message
            if keys:
                return message | {keys[0]: given}
            rest = rest.lstrip("\n")
            return message | {"content": f"{THINK}\n{given.strip()}\n{END_THINK}\n\n{rest}"}
        if inline and keys and self.strips_reasoning:
            return message | {keys[0]: inline, "content": rest.lstrip("\n")}
        return message

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        return [key for key in REASONING_KEYS if self._writes({key: _WORD})]

    @cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether arguments are JSON text, and the content of a message that only calls."""
        for blank in ("", None):
            for as_text in (False, True):
                text = self._render.probe([USER, _call(as_text, blank)])
                if _WORD in text and "{'key'" not in text:  # as Python prints an object
                    return as_text, blank
        return False, ""

    def _writes(self, fields: Message) -> bool:
        return _WORD in self._render.probe([USER, ANSWER | fields])


def _call(as_text: bool, content: str | None) -> Message:
    function = _with_arguments({"name": "f", "arguments": {"key": _WORD}}, as_text)
    call = {"id": "call00001", "type": "function", "function": function, **function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _with_arguments(call: Any, as_text: bool) -> Any:
    if isinstance(call, list):
        return [_with_arguments(one, as_text) for one in call]
    if not isinstance(call, dict):
        return call
    return {
        key: (_arguments if key == "arguments" else _with_arguments)(value, as_text)
        for key, value in call.items()
    }


def _arguments(value: Any, as_text: bool) -> Any:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if as_text else value
    with suppress(ValueError):
        return value if as_text else json.loads(value)
    return value
