"""The tokens with which a template opens and ends turns, and keeping them out of messages."""

import re
from collections.abc import Iterable
from typing import Any

from slicewise.data.rendering import (
    ANSWER,
    ESCAPE,
    MARK,
    RESERVED,
    TOOL_ROLES,
    USER,
    Marked,
    Message,
    Refusal,
    Render,
)

# Tokens that a model writes within its turn, such as <think> and [TOOL_CALLS].
_WITHIN_TURN = re.compile(r"think|thought|reason|tool|function|python_tag|args|call_id", re.I)
_RESERVED = re.compile(f"[{RESERVED}]")
_EXCHANGE = [USER, ANSWER | {"content": MARK}]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Markers:
    def __init__(self, render: Render, named: dict[str, str], tokens: dict[str, bool]) -> None:
        """`tokens` has those that could be markers, and whether each is a special token."""
        self._render = render
        self._bos, self._eos = named.get("bos_token", ""), named.get("eos_token", "")
        special = {token for token in tokens if tokens[token]}
        self._any, self._special = any_of(tokens), any_of(special)
        self._longest = max(map(len, [*tokens, self._eos]))
        prompt = render.probe([USER | {"content": MARK}], generation_prompt=True)
        self._user_header, _, self._answer_header = prompt.partition(MARK)

        after = self._after_answer()
        found = self._special.search(after) or self._any.search(after)
        self._turn_end = found[0] if found else ""
        self._stop = any_of(filter(None, [self._eos, self._turn_end]))
        # Where nothing ends a turn, as in GLM's template, the model writes the next one's header.
        self._next_headers = {} if found else self._headers_after_answer()
        self.stops = [found[0]] if found else [*map(str.strip, self._next_headers.values())]
        self._kept_as_text = self._tokens_to_escape(special, {*named.values()})

    def as_text(self, messages: list[Message]) -> list[Message]:
        """Without a start or an end that the template adds again, and other markers escaped."""
        cleaned = []
        for index, message in enumerate(messages):
            role, content, start, end = message["role"], message["content"], "", ""
            if role == "assistant":
                content, end = self._split_end(content)
            elif index < 2:  # the user's first message, which may follow a system prompt
                start, content = self._split_start(content)
            escaped = self.escaped(message | {"content": content}, role)
            cleaned.append(escaped | {"content": start + escaped["content"] + end})
        return cleaned

    def escaped(self, value: Any, role: str = "user") -> Any:
        """Every text in `value`, with the markers that this role may not write kept as text."""
        if isinstance(value, dict):
            return {self.escaped(k, role): self.escaped(v, role) for k, v in value.items()}
        if isinstance(value, list):
            return [self.escaped(part, role) for part in value]
        if not isinstance(value, str):
            return value
        if not value.isascii() and (found := _RESERVED.search(value)):
            raise Refusal(f"can't be given the non-character {found[0]!a}; remove it")
        tokens = self._kept_as_text.get(role, self._kept_as_text["user"])
        return self._any.sub(lambda m: _escape(m[0]) if m[0] in tokens else m[0], value)

    def is_formatted(self, prompt: str) -> bool:
        """Whether a prompt has been through this template already."""
        header = self._answer_header.strip()
        has_markers = self._any.match(prompt.lstrip()) and self._any.search(header)
        return bool(has_markers) and prompt.rstrip().endswith(header)

    def with_stop(self, turn: Marked, tool_next: bool) -> Marked:
        """A chat's last turn, with a token at which sampling stops among those trained on."""
        text, spans = turn
        if any(self._ends_in(self._stop, text, *span) for span in spans):
            return turn
        *earlier, (low, high) = spans
        if found := self._stop.search(text, high) or self._special.search(text, high):
            return text, [*earlier, (low, found.end())]
        # A tool call may have an end of its own, as Llama 3's <|eom_id|>.
        if self._turn_end and self._ends_in(self._special, text, high - 1, high):
            return turn
        headers = self._next_headers
        if header := (tool_next and headers.get("tool")) or headers.get("user"):
            text += header
        elif stop := self._turn_end or self._eos:
            text = text[:low] + text[low:].rstrip() + stop
        else:
            raise Refusal(
                "ends an answer with no special token, so the model would never stop; name an "
                "eos_token in the tokenizer's tokenizer_config.json"
            )
        return text, [*earlier, (low, len(text))]

    def _ends_in(self, tokens: re.Pattern[str], text: str, low: int, high: int) -> bool:
        """A token belongs to the span that it ends in, and may start before it."""
        found = tokens.finditer(text, max(low - self._longest, 0), high)
        return any(token.end() > low for token in found)

    def _after_answer(self, *following: Message) -> str:
        return self._render.probe([*_EXCHANGE, *following]).rpartition(MARK)[2]

    def _headers_after_answer(self) -> dict[str, str]:
        """By role, the text from an answer's end through the token that opens the next turn."""
        headers, after = {}, self._after_answer()
        for role in ("user", "tool"):
            text = self._after_answer(USER | {"role": role})
            token = self._any.search(text, len(after))
            if token and text[: token.start()].rstrip() == after.rstrip():
                headers[role] = text[len(after) : token.end()]
        return headers

    def _tokens_to_escape(self, special: set[str], named: set[str]) -> dict[str, set[str]]:
        """By role. An answer keeps the tokens that a model writes within its turn."""
        chats = ([USER, ANSWER, USER], [USER | {"role": "system"}, USER])
        written = self._any.findall("".join(self._render.probe(one, True) for one in chats))
        around_results = set(self._any.findall(self._after_answer(USER | {"role": "tool"})))
        turn_markers = {token for token in written if not _WITHIN_TURN.search(token)}
        turn_markers |= {*self.stops} | named | (around_results & special)

        within_turn = set(filter(_WITHIN_TURN.search, special))
        for token in special:  # a pair of tags, such as <answer> and </answer>
            if (closing := f"{token[0]}/{token[1:]}") in special:
                within_turn |= {token, closing}
        return {
            "user": turn_markers | special,
            "assistant": turn_markers | (special - within_turn),
            **dict.fromkeys(TOOL_ROLES, turn_markers | special | around_results),
        }

    def _split_start(self, text: str) -> tuple[str, str]:
        """A start token to keep, if the template writes nothing before it, and the rest."""
        # SmolLM's start token opens every turn, so it is a marker like any other.
        if not self._bos or not text.startswith(self._bos) or self._bos in self._answer_header:
            return "", text
        if self._bos == "<s>" and "</s>" in text:  # HTML's strikethrough
            return "", text
        while text.startswith(self._bos):
            text = text.removeprefix(self._bos)
        return "" if self._user_header else self._bos, text

    def _split_end(self, answer: str) -> tuple[str, str]:
        """An answer's text, and an end token to keep, if the template has none of its own."""
        if self._bos == "<s>" and "<s>" in answer[1:]:  # HTML's strikethrough
            return answer, ""
        ends, end = [token for token in (self._eos, self._turn_end) if token], ""
        while token := next((one for one in ends if answer.rstrip().endswith(one)), ""):
            answer, end = answer.rstrip().removesuffix(token), token
        return answer, "" if self._turn_end else end


def _escape(token: str) -> str:
    return token[0] + ESCAPE + token[1:]
