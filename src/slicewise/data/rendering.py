"""A chat template in Jinja's sandbox, with what transformers gives it."""

import json
from datetime import datetime
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = dict[str, Any]
Spans = list[tuple[int, int]]
Marked = tuple[str, Spans]  # a text, and the assistant's spans of it

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function")
# For the made-up chats that show what a template does.
USER = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "b"}

# Unicode's non-characters, which are for a program's own use.
MARK, ANCHOR = "\U000fffff", "\U000efffe"  # to find a place by
ESCAPE = "\U000ffffe"  # after the first character of a special token that is to stay text
_OPEN, _CLOSE = "\U0010fffe", "\U0010ffff"  # around a {% generation %} block
RESERVED = MARK + ANCHOR + ESCAPE + _OPEN + _CLOSE
_SPELT_OUT = (json.dumps(ESCAPE)[1:-1], ascii(ESCAPE)[1:-1])


class Refusal(Exception):
    """Its message follows the words "the chat template"."""


class Render(NamedTuple):
    """A template, with one row's variables."""

    template: jinja2.Template
    variables: dict[str, Any]

    def __call__(self, messages: list[Message], generation_prompt: bool = False) -> Marked:
        text = self.template.render(
            self.variables, messages=messages, add_generation_prompt=generation_prompt
        )
        for form in _SPELT_OUT:
            text = text.replace(form, ESCAPE)
        plain, *blocks = text.split(_OPEN)
        parts, spans, length = [plain], [], len(plain)
        for block in blocks:
            inside, _, after = block.partition(_CLOSE)
            spans.append((length, length + len(inside)))
            parts += inside, after
            length += len(inside) + len(after)
        return "".join(parts), spans

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant speaks."""
        return self(messages, generation_prompt=True)[0]

    def probe(self, messages: list[Message], generation_prompt: bool = False) -> str:
        """The text of a made-up chat, or nothing if the template refuses it."""
        try:
            return self(messages, generation_prompt)[0]
        except MemoryError:
            raise
        except Exception:  # a template can raise anything
            return ""


def compile_template(source: str, special: dict[str, str], today: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    known = {"raise_exception": _raise, "strftime_now": datetime.fromisoformat(today).strftime}
    template = sandbox.from_string(source, {**special, **known, "tools": None, "documents": None})
    template.globals = dict(template.globals)  # a ChainMap is slow to copy
    return template


class _Generation(Extension):
    """`{% generation %}`, with which a template can mark the assistant's text itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.Const(_OPEN)]), *body, nodes.Output([nodes.Const(_CLOSE)])]


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
