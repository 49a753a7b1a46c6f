"""The program in the sandbox: a chat template's text, and what in it the assistant wrote."""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slicewise.spec import limits

Message = dict[str, Any]
Marked = tuple[str, list[tuple[int, int]]]  # a text, and the assistant's stretches of it

# Non-characters, which no text has: one to find a place by, and two around what a template marks.
_MARK, _OPEN, _CLOSE = "\U000fffff", "\U0010fffe", "\U0010ffff"


class Renderer:
    def __init__(self, source: str, special: dict[str, str], today: str, seconds: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # compiling works out constants
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        known = {"raise_exception": _raise, "strftime_now": datetime.fromisoformat(today).strftime}
        self._template = sandbox.from_string(source, {**special, **known, "documents": None})
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy
        self._seconds = seconds

    def prompt(self, messages: list[Message], tools: Any) -> str:
        """The text after which the assistant speaks."""
        return self._render(messages, tools, asking=True)[0]

    def after_answer(self) -> str:
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        return self._last_turn(chat, None)[0].rpartition(_MARK)[2]

    def examples(self, messages: list[Message], tools: Any, first: int) -> list[Marked]:
        """The conversation, with the assistant's turns from message `first` on marked.

        Some templates rewrite a turn once another follows, as Qwen3's drops its reasoning. Such
        a turn becomes an example of its own, so that each is learnt as it will be sampled.
        """
        examples: list[Marked] = []
        for turn in reversed(range(first, len(messages))):
            if messages[turn]["role"] == "assistant" and messages[turn].get("weight") != 0:
                text, own = self._last_turn(messages[: turn + 1], tools)
                if not examples or not examples[-1][0].startswith(text):
                    examples.append((text, []))
                examples[-1][1].extend(own)
        return examples[::-1]

    def _last_turn(self, messages: list[Message], tools: Any) -> Marked:
        """The prompt as it is in sampling, and then the last message."""
        text, marked = self._render(messages, tools)
        prompt, start = self._split(messages, tools, text)
        # What follows the token that ends a turn, such as a new line, is not the assistant's.
        spans = [span for span in marked if span[1] > start] or [(start, len(text.rstrip()))]
        shift = len(prompt) - start
        return prompt + text[start:], [(low + shift, high + shift) for low, high in spans]

    def _split(self, messages: list[Message], tools: Any, text: str) -> tuple[str, int]:
        """The last message's prompt, and where that message starts in the whole chat's `text`."""
        *earlier, last = messages
        if not earlier:
            start = _shared(text, self._render([last | {"content": _MARK}], tools)[0])
            return text[:start], start
        prompt = self.prompt(earlier, tools)
        if text.startswith(prompt):
            return prompt, len(prompt)
        # Earlier text can differ too: Mistral's template writes the system message only while a
        # user's turn is the last. So the two are lined up at the end of the message before.
        earlier[-1] = earlier[-1] | {"content": earlier[-1]["content"] + _MARK}
        asked = self.prompt(earlier, tools).rpartition(_MARK)[2]
        whole = self._render([*earlier, last], tools)[0].rpartition(_MARK)[2]
        if not (prompt.endswith(asked) and text.endswith(whole)):
            asked, whole = prompt, text
        header = _shared(asked, whole)
        return prompt[: len(prompt) - len(asked) + header], len(text) - len(whole) + header

    def _render(self, messages: list[Message], tools: Any, asking: bool = False) -> Marked:
        signal.setitimer(signal.ITIMER_PROF, self._seconds)  # whose signal ends the process
        text = self._template.render(messages=messages, tools=tools, add_generation_prompt=asking)
        plain, *parts = text.split(_OPEN)
        spans = []
        for part in parts:
            inside, _, after = part.partition(_CLOSE)
            spans.append((len(plain), len(plain) + len(inside)))
            plain += inside + after
        return plain, spans


class _Generation(Extension):
    """`{% generation %}`, with which a template can mark the assistant's text itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.Const(_OPEN)]), *body, nodes.Output([nodes.Const(_CLOSE)])]


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _serve() -> None:
    """A line of JSON in, and one out: the result and an error."""
    settings = renderer = None
    for line in sys.stdin.buffer:
        wanted, method, arguments = json.loads(line)
        try:
            if wanted != settings:
                renderer, settings = Renderer(*wanted), wanted
            answer = getattr(renderer, method)(*arguments), ""
        except MemoryError:
            raise
        except jinja2.TemplateSyntaxError as error:
            answer = None, f"is not valid Jinja: {error}"
        except Exception as error:  # a template can raise anything
            answer = None, f"refused these messages: {str(error)[:500]}"
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in place
        resource.setrlimit(resource.RLIMIT_AS, (limits.TEMPLATE_MEMORY,) * 2)
    with suppress(MemoryError, BrokenPipeError):
        _serve()
