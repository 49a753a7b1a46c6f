"""A chat as examples: its text, and the spans of it that the assistant wrote.

A turn's spans are what the template adds to the turn's prompt. Rendering every turn's whole prompt
takes quadratic time. So a later turn of a long chat is rendered with its neighbours only, and that
text is looked for at an anchor: a place in the message before it, known from one more rendering.
"""

import os
import re
from bisect import bisect_left
from dataclasses import dataclass, field

from slicewise.data.dialect import END_THINK, THINK, Dialect, split_reasoning
from slicewise.data.markers import Markers
from slicewise.data.rendering import (
    ANCHOR,
    MARK,
    TOOL_ROLES,
    Marked,
    Message,
    Refusal,
    Render,
    Spans,
)
from slicewise.spec import limits

_SHORT = 64  # messages, up to which each turn is rendered with all that comes before it


@dataclass
class Example:
    text: str
    last: int  # the message that it ends with
    spans: Spans = field(default_factory=list)


@dataclass(frozen=True)
class Turns:
    render: Render
    dialect: Dialect
    markers: Markers

    def examples(self, messages: list[Message], trained: list[int]) -> list[Example]:
        """Some templates rewrite a turn once another follows, as Qwen3's drops its reasoning. Such
        a turn becomes an example of its own, so that each is learnt as it will be sampled."""
        examples: list[Example] = []
        pending = list(trained)  # taken from the last one back
        anchors: dict[int, int] | None = None
        assumed: list[tuple[int, Spans]] = []  # found at anchors since the last full rendering
        repeated = 0  # characters, in all examples but the longest
        while pending:
            turn = pending.pop()
            if anchors and turn in anchors:
                place = anchors.pop(turn)  # so a turn that comes up again is rendered in full
                if spans := self._nearby(messages, turn, examples[-1].text, place):
                    assumed.append((turn, spans))
                    continue
            text, spans = self.up_to(messages, turn)
            rewritten = not examples or not examples[-1].text.startswith(text)
            if rewritten and assumed:  # then the next turn's prompt may be, too
                pending += turn, assumed.pop()[0]
                continue
            if rewritten:
                repeated += len(text) if examples else 0
                examples.append(Example(text, turn))
                anchors = None
            elif anchors is None and turn > _SHORT:
                anchors = self._anchors(messages, pending, examples[-1])
            examples[-1].spans += spans + [span for _, found in assumed for span in found]
            assumed.clear()
            if repeated > limits.FREE_EXPANSION:
                raise Refusal(
                    "needs an example for each turn, and their repeated text passes the limit of "
                    f"{limits.FREE_EXPANSION // limits.MIB} MiB for one conversation; "
                    "split it into shorter ones"
                )
        return examples[::-1]

    def up_to(self, messages: list[Message], turn: int) -> Marked:
        """The turn's prompt as it is in sampling, and then the turn, with its stop."""
        chat, following = messages[: turn + 1], messages[turn + 1 : turn + 2]
        tool_next = following[0]["role"] in TOOL_ROLES if following else "tool_calls" in chat[-1]
        return self.markers.with_stop(self._reasoned(chat) or self._last_turn(chat), tool_next)

    def _last_turn(self, messages: list[Message]) -> Marked:
        text, marked = self.render(messages)
        prompt, start = self._split(messages, text)
        # What follows the token that ends a turn, such as a new line, is not the assistant's.
        whole = start, max(start, len(text.rstrip()))
        spans = [span for span in marked if span[1] > start] or [whole]
        shift = len(prompt) - start
        return prompt + text[start:], [(low + shift, high + shift) for low, high in spans]

    def _split(self, messages: list[Message], text: str) -> tuple[str, int]:
        """The last message's prompt, and where that message starts in the whole chat's `text`."""
        *earlier, last = messages
        if not earlier:
            start = _shared(text, self.render([last | {"content": MARK}])[0])
            return text[:start], start
        prompt = self.render.prompt(earlier)
        if text.startswith(prompt):
            return prompt, len(prompt)
        # Earlier text can differ too: Mistral's template writes the system message only while a
        # user's turn is the last. So the two are lined up at the end of the message before.
        earlier[-1] = earlier[-1] | {"content": (earlier[-1]["content"] or "") + MARK}
        asked = self.render.prompt(earlier).rpartition(MARK)[2]
        whole = self.render([*earlier, last])[0].rpartition(MARK)[2]
        if not (prompt.endswith(asked) and text.endswith(whole)):
            asked, whole = prompt, text
        elif after := self._after_header(messages[:-1], prompt, asked, whole):
            return prompt, len(text) - len(whole) + after
        header = _shared(asked, whole)
        return prompt[: len(prompt) - len(asked) + header], len(text) - len(whole) + header

    def _after_header(self, earlier: list[Message], prompt: str, asked: str, whole: str) -> int:
        """Where the answer starts in `whole`, if that differs from `asked` even before the answer's
        header. Hermes's template ends a tool's result otherwise once a turn follows it."""
        unasked = self.render.probe(earlier)
        header = prompt[len(unasked) :] if unasked and prompt.startswith(unasked) else ""
        if header.strip() and header in whole and _shared(asked, whole) < len(asked) - len(header):
            return whole.index(header) + len(header)
        return 0

    def _reasoned(self, messages: list[Message]) -> Marked | None:
        """A last turn whose reasoning the template would strip, as the model wrote it."""
        *earlier, last = messages
        content = last["content"] or ""
        if not (earlier and split_reasoning(content)[0] and self.dialect.strips_reasoning):
            return None
        prompt = self.render.prompt(earlier)
        _, found, ending = self.render([*earlier, last | {"content": MARK}])[0].partition(MARK)
        if not found or prompt.rstrip().endswith(END_THINK):  # the prompt turns thinking off
            return None
        if prompt.rstrip().endswith(THINK):
            content = content.lstrip().removeprefix(THINK).lstrip("\n")
        elif THINK not in content:
            content = f"{THINK}\n{content}"
        text = prompt + content + ending
        return text, [(len(prompt), len(text.rstrip()))]

    def _anchors(
        self, messages: list[Message], turns: list[int], example: Example
    ) -> dict[int, int]:
        """For the turns that the example holds unchanged, a place in the message before each."""

        def unchanged(turn: int) -> bool:
            return example.text.startswith(self.up_to(messages, turn)[0])

        if turns and not unchanged(turns[0]):
            turns = turns[bisect_left(turns, True, key=unchanged) :]
        anchored = list(messages)
        for turn in turns[1:]:  # the first is rendered in full, which confirms those after it
            if turn > _SHORT:
                anchored[turn - 1] = _anchored(messages[turn - 1], f"{ANCHOR}{turn}{ANCHOR}")
        pieces = self.up_to(anchored, example.last)[0].split(ANCHOR)
        if "".join(pieces[::2]) != example.text:
            return {}
        places, length = {}, 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            places[int(number)] = length
        return places

    def _nearby(self, messages: list[Message], turn: int, text: str, anchor: int) -> Spans:
        """A turn's spans in a long chat's `text`, from rendering only the messages around it.

        There are none if the text differs there.
        """
        start = turn - 1
        while start and messages[start]["role"] not in ("user", "assistant"):
            start -= 1
        # Templates check the order of roles, so the chat keeps its system and user's opening.
        opening = next((n for n in range(min(start, _SHORT)) if messages[n]["role"] == "user"), 0)
        if messages[start]["role"] != "user":
            opening += 1
        chat = messages[:opening] + messages[start:turn]
        chat[-1] = _anchored(chat[-1], ANCHOR)
        if not self.render.probe([*chat, messages[turn]]):
            return []
        near, spans = self.up_to(chat + messages[turn : turn + 2], len(chat))
        before, found, after = near.partition(ANCHOR)
        if not (found and spans[0][0] > len(before) and text.startswith(after, anchor)):
            return []
        shift = anchor - len(before) - 1
        return [(low + shift, high + shift) for low, high in spans]


def _anchored(message: Message, anchor: str) -> Message:
    """After the first word that isn't reasoning, where trimming and tags are not disturbed."""
    content = message["content"] or ""
    start = len(content) - len(split_reasoning(content)[1])
    word = re.compile(r"\S+").search(content, start)
    place = word.end() if word else start
    return message | {"content": content[:place] + anchor + content[place:]}


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
