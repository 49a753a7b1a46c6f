"""The program in the sandbox: a chat's prompt, or its examples, with nothing left out."""

import json
import re
import resource
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2

from slicewise.data.dialect import Dialect
from slicewise.data.markers import Markers
from slicewise.data.omissions import StandIns, cut_short
from slicewise.data.rendering import Marked, Message, Refusal, Render, compile_template
from slicewise.data.turns import Turns
from slicewise.spec import limits

_LISTS = ("tools", "documents")
# Keys of a message that some templates have for tool use, beside `tool_calls`.
_TOOL_KEYS = {"functions", "function_calls", "tools", "tool_plan", "tool_responses"}
_REMEDY = "move or remove it, or set data.chat_template to a Jinja file that writes it"


class Renderer:
    def __init__(
        self, source: str, named: dict[str, str], tokens: dict[str, bool], today: str
    ) -> None:
        self._template = compile_template(source, named, today)
        self._names = set(re.findall(r"\w+", source))
        self._markers = Markers(Render(self._template, {}), named, tokens)
        self._dialect = lru_cache(64)(
            lambda kwargs: Dialect(Render(self._template, json.loads(kwargs)))
        )
        self._complete: set[int] = set()  # the hashes of stand-ins that were all written

    def stops(self) -> list[str]:
        return self._markers.stops

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant speaks."""
        turns, messages = self._turns({}), self._markers.as_text(messages)
        messages = [turns.dialect.adapted(one, trained=False) for one in messages]
        text = turns.render.prompt(messages)
        if part := self._omitted(messages, {}, 0, (), text, Render.prompt):
            raise Refusal(f"would drop {part}; leave it out, or move it into a user message")
        return text

    def examples(
        self, messages: list[Message], variables: Message, first: int, raw_prompt: str | None
    ) -> list[Marked]:
        """The conversation, with the assistant's turns from message `first` on marked."""
        if raw_prompt and self._markers.is_formatted(raw_prompt):
            raise Refusal("has been applied to this prompt already; set data.chat_template=none")
        self._check_names(messages, variables)
        trained = {
            n
            for n in range(first, len(messages))
            if messages[n]["role"] == "assistant" and messages[n].get("weight") != 0
        }
        turns, messages = self._turns(variables), self._markers.as_text(messages)
        messages = [turns.dialect.adapted(one, n in trained) for n, one in enumerate(messages)]

        def whole(render: Render, chat: list[Message]) -> str:
            return Turns(render, turns.dialect, self._markers).up_to(chat, len(chat) - 1)[0]

        examples, start = turns.examples(messages, sorted(trained)), 0
        for one in examples:
            chat, variables = messages[: one.last + 1], turns.render.variables
            if part := self._omitted(chat, variables, start, trained, one.text, whole):
                raise Refusal(f"would drop {part}; {_REMEDY}")
            start = one.last + 1
        return [(one.text, one.spans) for one in examples]

    def _turns(self, variables: Message) -> Turns:
        kwargs = {name: value for name, value in variables.items() if name not in _LISTS}
        lists = {name: self._markers.escaped(variables[name]) for name in variables.keys() & _LISTS}
        render = Render(self._template, kwargs | lists)
        return Turns(render, self._dialect(json.dumps(kwargs)), self._markers)

    def _check_names(self, messages: list[Message], variables: Message) -> None:
        for name in sorted(variables.keys() - self._names - {*_LISTS}):
            value = variables[name]
            # A template with no switch for thinking has none to turn off.
            if value not in ("", [], {}) and (name, value) != ("enable_thinking", False):
                raise Refusal(f"would drop {name}, of chat_template_kwargs; {_REMEDY}")
        for number, message in enumerate(messages, 1):
            for name in sorted(message.keys() & _TOOL_KEYS - self._names):
                if message[name]:
                    raise Refusal(f"would drop {name}, in message {number}; {_REMEDY}")

    def _omitted(
        self,
        messages: list[Message],
        variables: Message,
        start: int,
        trained: Collection[int],
        text: str,
        write: Callable[[Render, list[Message]], str],
    ) -> str | None:
        """The first part of the chat, from message `start` on, that `write` left out of `text`."""
        chat = StandIns(messages, variables, start, trained)
        key = hash((json.dumps([chat.messages, chat.variables]), start, bool(trained)))
        render = Render(self._template, chat.variables)
        # A template that wants certain words in a message can't be tried with stand-ins.
        if key not in self._complete and render.probe(chat.messages):
            if part := chat.missing_from(write(render, chat.messages)):
                return part
            if len(self._complete) < 2**16:
                self._complete.add(key)
        return cut_short(messages, start, trained, text)


def _serve() -> None:
    """A line of JSON in, and one out: the result and an error. Settings come when they change."""
    settings: Any = None
    renderer = None
    for line in sys.stdin.buffer:
        fresh, seconds, method, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
        if fresh:
            settings, renderer = fresh, None
        try:
            renderer = renderer or Renderer(*settings)
            answer = getattr(renderer, method)(*arguments), ""
        except MemoryError:
            raise
        except Refusal as error:
            answer = None, str(error)
        except jinja2.TemplateSyntaxError as error:
            answer = None, f"is not valid Jinja: {error}"
        except Exception as error:  # a template can raise anything
            remedy = "change them, or set data.chat_template to another"
            answer = None, f"refused these messages: {str(error)[:500].rstrip('.')}; {remedy}"
        print(json.dumps(answer), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in place
        resource.setrlimit(resource.RLIMIT_AS, (limits.TEMPLATE_MEMORY,) * 2)
    with suppress(MemoryError, BrokenPipeError):
        _serve()
