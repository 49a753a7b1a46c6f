"""Conversations to text, through a model's chat template, and what in it the assistant wrote."""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from slicewise.data.sandbox import CLOSE, OPEN, render
from slicewise.data.tokenizer import TEMPLATE, Tokenizer
from slicewise.files.places import copy_of, locate
from slicewise.spec.errors import InputError

Message = dict[str, Any]

# For a model that has none. It needs no new token.
_SIMPLE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_MARK = "\U000fffff"  # a non-character, which no text has


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the stretches of it that are trained on
    start: Sequence[int] = ()  # tokens that go before it


class Template:
    def __init__(self, tokenizer: Tokenizer, today: datetime) -> None:
        if not (source := tokenizer.chat_template):
            raise InputError(
                "the tokenizer has no chat template; for training or evaluation, set "
                "data.chat_template=simple or name a Jinja file"
            )
        self._source, self._today, self._known = source, today, tokenizer.portable.special_tokens

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        """The text after which the assistant speaks."""
        return _unmarked(self._render(messages, tools, True)).text

    def examples(self, messages: list[Message], tools: Any, first: int) -> list[Rendered]:
        """The conversation, with the assistant's turns from message `first` on marked.

        Some templates rewrite a turn once another follows, as Qwen3's drops its reasoning. Such
        a turn becomes an example of its own, so that each is learnt as it will be sampled.
        """
        if "tool_calls" not in self._source and any("tool_calls" in one for one in messages):
            raise InputError(
                "the chat template would drop tool_calls; set data.chat_template to a Jinja file "
                "that writes them"
            )
        examples: list[Rendered] = []
        for turn in reversed(range(first, len(messages))):
            if messages[turn]["role"] == "assistant" and messages[turn].get("weight") != 0:
                text, own, _ = self._last_turn(messages[: turn + 1], tools)
                if not examples or not examples[-1].text.startswith(text):
                    examples.append(Rendered(text, []))
                examples[-1].answers.extend(own)
        return examples[::-1]

    def _last_turn(self, messages: list[Message], tools: Any) -> Rendered:
        """The prompt as it is in sampling, and then the last message."""
        text, marked, _ = _unmarked(self._render(messages, tools, False))
        prompt, start = self._split(messages, tools, text)
        # What follows the token that ends a turn, such as a new line, is not the assistant's.
        spans = [span for span in marked if span[1] > start] or [(start, len(text.rstrip()))]
        shift = len(prompt) - start
        return Rendered(prompt + text[start:], [(low + shift, high + shift) for low, high in spans])

    def _split(self, messages: list[Message], tools: Any, text: str) -> tuple[str, int]:
        """The last message's prompt, and where that message starts in the whole chat's `text`."""
        *earlier, last = messages
        if not earlier:
            alone = _unmarked(self._render([last | {"content": _MARK}], tools, False)).text
            start = _shared(text, alone)
            return text[:start], start
        prompt = self.prompt(earlier, tools)
        if text.startswith(prompt):
            return prompt, len(prompt)
        # Earlier text can differ too: Mistral's template writes the system message only while a
        # user's turn is the last. So the two are lined up at the end of the message before.
        earlier[-1] = earlier[-1] | {"content": earlier[-1]["content"] + _MARK}
        asked = self.prompt(earlier, tools).rpartition(_MARK)[2]
        whole = _unmarked(self._render([*earlier, last], tools, False)).text.rpartition(_MARK)[2]
        if not (prompt.endswith(asked) and text.endswith(whole)):
            asked, whole = prompt, text
        header = _shared(asked, whole)
        return prompt[: len(prompt) - len(asked) + header], len(text) - len(whole) + header

    def _render(self, messages: list[Message], tools: Any, asking: bool) -> str:
        given = {"messages": messages, "tools": tools, "documents": None}
        given["add_generation_prompt"] = asking
        return render(self._source, self._known | given, self._today)


def with_template(tokenizer: Tokenizer, choice: str | None) -> Tokenizer:
    """Give the tokenizer `data.chat_template`, which then goes wherever its files go."""
    if choice:
        built_in = {"simple": _SIMPLE, "none": ""}.get(choice.lower())
        try:
            path = copy_of(locate(choice))
            source = path.read_text("utf-8-sig") if built_in is None else built_in
        except (OSError, ValueError):
            raise InputError(
                f"data.chat_template={choice} should be simple, none or a Jinja file in UTF-8"
            ) from None
        tokenizer.files[TEMPLATE] = source.encode()
    return tokenizer


def turn_end(tokenizer: Tokenizer) -> list[int]:
    """The special token after an answer, which a base model's `eos_token` often is not."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
    try:
        text = Template(tokenizer, datetime.now()).examples(chat, None, 0)[0].text
    except InputError:
        return []
    ids = tokenizer.portable.encode([text.rpartition(_MARK)[2].strip()])[0][:1]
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


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _unmarked(text: str) -> Rendered:
    plain, *parts = text.split(OPEN)
    spans = []
    for part in parts:
        inside, _, after = part.partition(CLOSE)
        spans.append((len(plain), len(plain) + len(inside)))
        plain += inside + after
    return Rendered(plain, spans)
