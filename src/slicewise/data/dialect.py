"""Messages in the form that one template reads, which is found by rendering made-up chats."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from slicewise.data.rendering import (
    ANSWER,
    SYSTEM_ROLES,
    TOOL_ROLES,
    USER,
    Message,
    Refusal,
    Render,
)

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINK, END_THINK = "<think>", "</think>"

_WORD = "zqxj"  # which no template has


def split_reasoning(content: str) -> tuple[str, str]:
    """An answer's inline reasoning, and the rest."""
    reasoning, _, rest = content.rpartition(END_THINK)
    return reasoning.replace(THINK, "", 1).strip(), rest


def with_reasoning(reasoning: str, answer: str) -> str:
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}"


def map_arguments(calls: Any, change: Callable[[Any], Any]) -> Any:
    """Tool calls with their arguments changed, whether or not they lie under `function`."""
    if isinstance(calls, list):
        return [map_arguments(one, change) for one in calls]
    if not isinstance(calls, dict):
        return calls
    return {
        key: change(value) if key == "arguments" else map_arguments(value, change)
        for key, value in calls.items()
    }


class Dialect:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._roles = {"user": "user", "assistant": "assistant"}

    def adapted(self, message: Message, trained: bool) -> Message:
        role = message["role"]
        if role not in self._roles:
            self._roles[role] = self._role_for(role)
        message = message | {"role": self._roles[role]}
        if trained:  # a template may leave out other turns' reasoning, as it does in sampling
            message = self._place_reasoning(message)
        if "tool_calls" in message:
            as_text, blank = self._call_form
            if as_text:
                message["tool_calls"] = map_arguments(message["tool_calls"], _json_text)
            message["content"] = message["content"] or blank
        return message

    @cached_property
    def strips_reasoning(self) -> bool:
        """Even from the last turn, as DeepSeek-R1's template does."""
        return not self._writes(ANSWER | {"content": with_reasoning(_WORD, "b")})

    def _role_for(self, role: str) -> str:
        """The role itself if the template knows it, or else another name for it."""
        if role in SYSTEM_ROLES:
            names: tuple[str, ...] = SYSTEM_ROLES
            before, after = [], [USER, ANSWER]
        elif role in TOOL_ROLES:
            names = TOOL_ROLES
            before, after = [USER, _call(*self._call_form)], [ANSWER]
        else:
            return role

        def text(name: str) -> str:
            message = {"role": name, "content": _WORD, "name": "f", "tool_call_id": "call00001"}
            found = self._render.probe([*before, message, *after])
            return found if _WORD in found else ""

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

    def _place_reasoning(self, message: Message) -> Message:
        """Under a key that the template reads, or else between think tags in the content."""
        keys = self._reasoning_keys["tool_calls" in message]
        given = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        inline, rest = split_reasoning(message["content"])
        answer = rest.lstrip("\n")
        if inline:
            if keys and self.strips_reasoning:
                return message | {keys[0]: inline, "content": answer}
            return message
        if not given.strip() or any(message.get(key) for key in keys):
            return message
        if keys:
            return message | {keys[0]: given}
        return message | {"content": with_reasoning(given.strip(), answer)}

    @cached_property
    def _reasoning_keys(self) -> dict[bool, list[str]]:
        """Those that the template writes, by whether the turn calls a tool."""
        turns = {False: ANSWER, True: _call(*self._call_form)}
        return {
            calls: [key for key in REASONING_KEYS if self._writes(turn | {key: _WORD})]
            for calls, turn in turns.items()
        }

    @cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether arguments are JSON text, and the content of a message that only calls."""
        for blank in ("", None):
            for as_text in (False, True):
                text = self._render.probe([USER, _call(as_text, blank, _WORD)])
                if _WORD in text and "{'key'" not in text:  # as Python prints an object
                    return as_text, blank
        return False, ""

    def _writes(self, answer: Message) -> bool:
        return _WORD in self._render.probe([USER, answer])


def _call(as_text: bool, content: str | None, value: str = "c") -> Message:
    arguments = {"key": value}
    function = {"name": "f", "arguments": _json_text(arguments) if as_text else arguments}
    call = {"id": "call00001", "type": "function", "function": function, **function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _json_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
