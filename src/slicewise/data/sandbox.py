"""Run a chat template, which is someone else's code, within limits of time and memory.

Jinja's sandbox stops a template from reaching out, and not from looping or allocating without
end. So templates run in a child process, whose limits the system enforces.
"""

import atexit
import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slicewise.spec import limits
from slicewise.spec.errors import InputError

OPEN, CLOSE = "\U0010fffe", "\U0010ffff"  # non-characters, around what a template marks
_TURN = threading.Lock()


def render(source: str, variables: dict[str, Any], today: datetime) -> str:
    request = json.dumps(
        [source, variables, today.isoformat(), limits.TEMPLATE_SECONDS], default=str
    )
    with _TURN:
        child = _child()
        try:
            child.stdin.write(request.encode() + b"\n")
            child.stdin.flush()
            text, error = json.loads(child.stdout.readline())
        except BaseException as failure:  # after Ctrl-C too, its answer must not be the next one's
            _end(child)
            _child.cache_clear()
            if not isinstance(failure, OSError | ValueError):
                raise
            text, error = (
                "",
                (
                    f"took more than the limit of {limits.TEMPLATE_SECONDS} s or "
                    f"{limits.TEMPLATE_MEMORY // limits.MIB:,} MiB for one conversation; "
                    "set data.chat_template to another"
                ),
            )
    if error:
        raise InputError(f"the chat template {error}")
    return str(text)


@cache
def _child() -> Any:
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    atexit.register(_end, child)
    return child


def _end(child: Any) -> None:
    with suppress(OSError), child:
        child.kill()


class _Generation(Extension):
    """`{% generation %}`, with which a template can mark the assistant's text itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.Const(OPEN)]), *body, nodes.Output([nodes.Const(CLOSE)])]


@lru_cache(4)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    return sandbox.from_string(source, {"raise_exception": _raise})


def _raise(message: str) -> None:
    raise TemplateError(message)


def _answer(request: bytes) -> tuple[str, str]:
    source, variables, today, seconds = json.loads(request)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
    now = datetime.fromisoformat(today).strftime
    try:
        return _compiled(source).render(variables, strftime_now=now), ""
    except TemplateSyntaxError as error:
        return "", f"is not valid Jinja: {error}"
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        return "", f"refused these messages: {str(error)[:500]}"


if __name__ == "__main__":
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in place
        resource.setrlimit(resource.RLIMIT_AS, (limits.TEMPLATE_MEMORY,) * 2)
    with suppress(MemoryError, BrokenPipeError):
        for line in sys.stdin.buffer:
            print(json.dumps(_answer(line)), flush=True)
