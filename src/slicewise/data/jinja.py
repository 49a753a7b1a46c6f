"""A chat template in Jinja's sandbox, with what transformers gives it."""

import json
from datetime import datetime

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slicewise.data.rendering import CLOSE, OPEN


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
        return [nodes.Output([nodes.Const(OPEN)]), *body, nodes.Output([nodes.Const(CLOSE)])]


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
