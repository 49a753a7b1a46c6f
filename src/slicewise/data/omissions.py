"""Find what a template leaves out of a chat.

Two checks complement each other. A stand-in for each part shows whether the template writes it at
all, however short the part is. The real words then show whether it writes the whole of it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from slicewise.data.dialect import REASONING_KEYS, split_reasoning, with_reasoning
from slicewise.data.rendering import TOOL_ROLES, Message

# Templates rewrite tags such as <think>, and take out switches such as /no_think.
_WORDS = re.compile(r"</?\w+>|/\w+|(\w+)")


class StandIns:
    """A chat with a made-up word for each of its parts. Most rows of a data set give the same."""

    def __init__(
        self, messages: list[Message], variables: Message, start: int, trained: Collection[int]
    ) -> None:
        """The messages before `start` have been seen in an earlier example."""
        self._parts: dict[str, str] = {}
        self._speakers: dict[str, set[str]] = defaultdict(set)
        for one in messages:
            if one.get("name") and one["role"] not in TOOL_ROLES and "tool_calls" not in one:
                self._speakers[one["role"]].add(str(one["name"]))
        self.messages = messages[:start] + [
            self._message(messages[n], n, n in trained) for n in range(start, len(messages))
        ]
        self.variables = dict(variables)
        # Some data sets describe their tools or quote their documents in the prompt as well.
        for name, stand_in in (("tools", self._tool), ("documents", self._document)):
            if variables.get(name) and not start:
                prompt = "".join(m["content"] or "" for m in messages if m["role"] != "assistant")
                self.variables[name] = [stand_in(one, prompt) for one in variables[name]]

    def missing_from(self, text: str) -> str | None:
        found = set(re.findall(r"zq\d+x", text.lower()))
        return next((part for word, part in self._parts.items() if word not in found), None)

    def _word(self, part: str) -> str:
        word = f"zq{len(self._parts)}x"
        self._parts[word] = part
        return word

    def _message(self, message: Message, index: int, trained: bool) -> Message:
        own, content = dict(message), message["content"] or ""
        reasoning, rest = split_reasoning(content)
        if rest.strip():
            own["content"] = self._word(_name("the text", message, index))
        if trained and (reasoning or any(message.get(key) for key in REASONING_KEYS)):
            word = self._word(_name("the reasoning", message, index))
            own |= {key: word for key in REASONING_KEYS if message.get(key)}
            if reasoning:
                own["content"] = with_reasoning(word, own["content"] if rest.strip() else "")
        # A name says more than the role does only where the role has several.
        if message.get("name") and len(self._speakers[message["role"]]) > 1:
            own["name"] = self._word(_name("the name", message, index))
        if "tool_calls" in message:
            part = f"tool_calls, in message {index + 1}"
            own["tool_calls"] = self._calls(message["tool_calls"], part)
        return own

    def _calls(self, value: Any, part: str) -> Any:
        if isinstance(value, list):
            return [self._calls(one, part) for one in value]
        if not isinstance(value, dict):
            return self._word(part)
        if isinstance(value.get("function"), dict):
            return value | {"function": self._calls(value["function"], part)}
        own = value | {"name": self._word(part)} if "name" in value else dict(value)
        if (given := value.get("arguments")) and given != "{}":
            arguments = {"key": self._word(part)}
            own["arguments"] = json.dumps(arguments) if isinstance(given, str) else arguments
        return own

    def _tool(self, tool: Any, prompt: str) -> Any:
        if not isinstance(tool, dict):
            return tool if str(tool) in prompt else self._word("the row's tools")
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"], prompt)}
        if re.search(rf"""["']{re.escape(str(tool.get("name")))}["']""", prompt):
            return tool
        return tool | {"name": self._word("the row's tools")}

    def _document(self, document: Any, prompt: str) -> Any:
        if not isinstance(document, dict):
            return document if str(document) in prompt else self._word("the row's documents")
        body = max(document, key=lambda key: len(str(document[key])), default=None)
        return document | {body: self._document(document[body], prompt)} if body else document


def cut_short(
    messages: list[Message], start: int, trained: Collection[int], text: str
) -> str | None:
    """The first part with a word that is not in the text, in its order."""
    place = 0
    for index in range(start, len(messages)):
        for what, part in _texts(messages[index], index in trained):
            # The bound keeps a long chat's search linear.
            if (found := text.find(part, place, place + len(part) + 4096)) >= 0:
                place = found + len(part)
                continue
            words = [word for word in _WORDS.findall(part) if word]
            # A template may move a message, or change its letter case.
            end = _end_of(words, text, place) or _end_of(words, text, 0)
            if words and not end and not _end_of([w.casefold() for w in words], text.casefold(), 0):
                return _name(f"some of {what}", messages[index], index)
            place = end or place
    return None


def _texts(message: Message, trained: bool) -> Iterator[tuple[str, str]]:
    content = message["content"] or ""
    if message["role"] == "assistant":
        inline, content = split_reasoning(content)
        if trained:
            given = (message[key].strip() for key in REASONING_KEYS if message.get(key))
            yield from (("the reasoning", text) for text in {*given, inline} if text)
    yield "the text", content.strip()


def _end_of(words: list[str], text: str, place: int) -> int | None:
    for word in words:
        found = text.find(word, place)
        if found < 0 and (found := text.find(json.dumps(word)[1:-1], place)) < 0:
            return None
        place = found + len(word)
    return place


def _name(what: str, message: Message, index: int) -> str:
    return f"{what} of message {index + 1} ({message['role']})"
