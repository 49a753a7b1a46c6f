"""A chat as its template writes it, and the marks by which places in that text are found."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import jinja2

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
OPEN, CLOSE = "\U0010fffe", "\U0010ffff"  # around a {% generation %} block
RESERVED = MARK + ANCHOR + ESCAPE + OPEN + CLOSE
_SPELT_OUT = (json.dumps(ESCAPE)[1:-1], ascii(ESCAPE)[1:-1])


class Refusal(Exception):
    """Its message follows the words "the chat template"."""


class Render(NamedTuple):
    """A template, with one row's variables."""

    template: "jinja2.Template"
    variables: dict[str, Any]

    def __call__(self, messages: list[Message], generation_prompt: bool = False) -> Marked:
        text = self.template.render(
            self.variables, messages=messages, add_generation_prompt=generation_prompt
        )
        for form in _SPELT_OUT:
            text = text.replace(form, ESCAPE)
        plain, *blocks = text.split(OPEN)
        parts, spans, length = [plain], [], len(plain)
        for block in blocks:
            inside, _, after = block.partition(CLOSE)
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
