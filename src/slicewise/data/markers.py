"""The tokens with which a template opens and ends turns, and keeping them out of messages."""

import re
from collections.abc import Iterable
from typing import Any

from slicewise.data.rendering import ESCAPE, MARK, RESERVED, Marked, Message, Refusal, Render

USER = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "b"}
TOOL_ROLES = ("tool", "ipython", "function")

# Tokens that a model writes within its turn, such as <think> and [TOOL_CALLS].
_INNER = re.compile(r"think|thought|reason|tool|function|python_tag|args|call_id", re.IGNORECASE)
_RESERVED = re.compile(f"[{RESERVED}]")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Markers:
    def __init__(self, render: Render, named: dict[str, str], tokens: dict[str, bool]) -> None:
        """`tokens` has those that could be markers, and whether each is flagged as special."""
        self._bos, self._eos = named.get("bos_token", ""), named.get("eos_token", "")
        special = {token for token in tokens if tokens[token]} | {*named.values()} & {*tokens}
        self._any, self._special = any_of(tokens), any_of(special)

        asked = [USER, ANSWER | {"content": MARK}]
        after = render.probe(asked).rpartition(MARK)[2]
        found = self._special.search(after) or self._any.search(after)
        self._turn_end = found[0] if found else ""
        # Where nothing ends a turn, as in GLM's template, the model writes the next one's header.
        self._headers = {}
        for role in () if found else ("user", "tool"):
            following = render.probe([*asked, USER | {"role": role}]).rpartition(MARK)[2]
            header = self._any.search(following, len(after))
            if header and following[: header.start()].rstrip() == after.rstrip():
                self._headers[role] = following[len(after) : header.end()]
        self.stops = [self._turn_end] if found else [*map(str.strip, self._headers.values())]
        self._stop = any_of(filter(None, [self._eos, self._turn_end]))

        opening, _, self.answer_header = render.probe([USER | {"content": MARK}], True).partition(
            MARK
        )
        self._has_opening = bool(opening)
        chats = ([USER, ANSWER, USER], [USER | {"role": "system"}, USER])
        written = self._any.findall("".join(render.probe(chat, True) for chat in chats))
        turns = {token for token in written if not _INNER.search(token)} | {*self.stops}
        result = render.probe([*asked, USER | {"role": "tool"}]).rpartition(MARK)[2]
        turns.update(self._special.findall(result), {*named.values()} & {*tokens})
        paired = {one for one in special if one[1] == "/" and one[0] + one[2:] in special}
        inner = {*filter(_INNER.search, special), *paired, *(one[0] + one[2:] for one in paired)}
        self._escaped = dict.fromkeys(TOOL_ROLES, turns | special | {*self._any.findall(result)})
        self._escaped |= {"assistant": turns | (special - inner), "user": turns | special}

    def as_text(self, messages: list[Message]) -> list[Message]:
        """Without a start or an end that the template adds again, and other markers escaped."""
        cleaned = []
        for message in messages:
            role, content, start, end = message["role"], message["content"], "", ""
            if role == "assistant":
                content, end = self._without_end(content)
            elif len(cleaned) < 2 and self._bos and content.startswith(self._bos):
                content = content.removeprefix(self._bos)
                start = "" if self._has_opening else self._bos
            own = self.escaped(message | {"content": content}, role)
            cleaned.append(own | {"content": start + own["content"] + end})
        return cleaned

    def escaped(self, value: Any, role: str = "user") -> Any:
        if isinstance(value, dict):
            return {key: self.escaped(part, role) for key, part in value.items()}
        if isinstance(value, list):
            return [self.escaped(part, role) for part in value]
        if not isinstance(value, str):
            return value
        if not value.isascii() and (found := _RESERVED.search(value)):
            raise Refusal(f"can't be given the non-character {found[0]!a}; remove it")
        tokens = self._escaped.get(role, self._escaped["user"])
        return self._any.sub(lambda m: m[0][0] + ESCAPE * (m[0] in tokens) + m[0][1:], value)

    def is_formatted(self, prompt: str) -> bool:
        """Whether a prompt has been through this template already."""
        header = self.answer_header.strip()
        opens = self._any.match(prompt.lstrip()) and self._any.search(header)
        return bool(opens) and prompt.rstrip().endswith(header)

    def with_stop(self, turn: Marked, tool_next: bool) -> Marked:
        """A chat's last turn, with a token at which sampling stops among those trained on."""
        text, (*spans, (low, high)) = turn
        if any(self._stop.search(text, *span) for span in turn[1]):
            return turn
        if found := self._stop.search(text, high) or self._special.search(text, high):
            return text, [*spans, (low, found.end())]
        # A tool call may have an end of its own, as Llama 3's <|eom_id|>.
        if self._turn_end and any(m.end() == high for m in self._special.finditer(text, low)):
            return turn
        if header := self._headers.get("tool" if tool_next else "user", self._headers.get("user")):
            text += header
        elif stop := self._turn_end or self._eos:
            text = text[: max(low, len(text.rstrip()))] + stop
        else:
            raise Refusal(
                "ends an answer with no special token, so the model would never stop; name an "
                "eos_token in the tokenizer's tokenizer_config.json"
            )
        return text, [*spans, (low, len(text))]

    def _without_end(self, answer: str) -> tuple[str, str]:
        """An answer's text, and its end token if the template has none of its own."""
        text, end = answer, ""
        if self._bos == "<s>" and "<s>" in answer[1:]:  # HTML's, which </s> closes
            return text, end
        for token in (self._eos, self._turn_end, self._eos):
            if token and text.rstrip().endswith(token):
                text, end = text.rstrip().removesuffix(token), token
        return text, "" if self._turn_end else end
