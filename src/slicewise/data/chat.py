"""Conversations to text, through a model's chat template, and what in it the assistant wrote."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slicewise.data.tokenizer import TEMPLATE, Tokenizer
from slicewise.spec.errors import InputError

Message = dict[str, Any]

# For a model that has none. It needs no new token.
_SIMPLE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_OPEN, _CLOSE = "\U0010fffe", "\U0010ffff"  # non-characters, which no text has


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the stretches of it that are trained on


class _Generation(Extension):
    """`{% generation %}`, with which a template can mark the assistant's text itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.Const(_OPEN)]), *body, nodes.Output([nodes.Const(_CLOSE)])]


class Template:
    """A template is someone else's code, and runs in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer, today: datetime) -> None:
        if not (source := tokenizer.chat_template):
            raise InputError(
                "the tokenizer has no chat template; to train one in, set "
                "data.chat_template=simple or name a Jinja file"
            )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        known = {"raise_exception": _raise, "strftime_now": today.strftime}
        self._known = known | tokenizer.portable.special_tokens
        try:
            self._template = sandbox.from_string(source)
        except TemplateError as error:
            raise InputError(f"the chat template is not valid Jinja: {error}") from None

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        """The text after which the assistant speaks."""
        return _unmarked(self._render(messages, tools, True)).text

    def examples(self, messages: list[Message], tools: Any, first: int) -> list[Rendered]:
        """The conversation, with the assistant's turns from message `first` on marked.

        Some templates rewrite a turn once another follows, as Qwen3's drops its reasoning. Such
        a turn becomes an example of its own, so that each is learnt as it will be sampled.
        """
        turns = [n for n, one in enumerate(messages) if n >= first and one["role"] == "assistant"]
        examples: list[Rendered] = []
        for turn in reversed(turns):
            text, marked = _unmarked(self._render(messages[: turn + 1], tools, False))
            before = self.prompt(messages[:turn], tools) if turn else ""
            start = len(os.path.commonprefix([text, before]))  # noqa: RUF071
            if not turn:
                start = max(text.find(str(messages[0].get("content"))), 0)
            # What follows the token that ends a turn, such as a new line, is not the assistant's.
            own = [span for span in marked if span[1] > start] or [(start, len(text.rstrip()))]
            if not examples or not examples[-1].text.startswith(text):
                examples.append(Rendered(text, []))
            examples[-1].answers.extend(own)
        return examples[::-1]

    def _render(self, messages: list[Message], tools: Any, asking: bool) -> str:
        given = {"messages": messages, "tools": tools, "documents": None}
        try:
            return self._template.render(self._known | given, add_generation_prompt=asking)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refused these messages: {error}") from None


def with_template(tokenizer: Tokenizer, choice: str | None) -> Tokenizer:
    """Give the tokenizer `data.chat_template`, which then goes wherever its files go."""
    if choice:
        built_in = {"simple": _SIMPLE, "none": ""}.get(choice.lower())
        try:
            path = Path(os.path.expanduser(choice))
            source = path.read_text("utf-8-sig") if built_in is None else built_in
        except (OSError, ValueError):
            raise InputError(
                f"data.chat_template={choice} should be simple, none or a Jinja file in UTF-8"
            ) from None
        tokenizer.files[TEMPLATE] = source.encode()
    return tokenizer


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
        if isinstance(content, list) and all(
            isinstance(p, dict) and p.get("text") for p in content
        ):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(content, str):
            raise InputError("a message's content should be text")
        messages.append(message | {"role": role.strip().lower(), "content": content})
    return messages


def _unmarked(text: str) -> Rendered:
    plain, *parts = text.split(_OPEN)
    spans = []
    for part in parts:
        inside, _, after = part.partition(_CLOSE)
        spans.append((len(plain), len(plain) + len(inside)))
        plain += inside + after
    return Rendered(plain, spans)


def _raise(message: str) -> None:
    raise TemplateError(message)
