"""One prompt's new tokens as text: where it stops, and how much of it is final."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from slicewise.data.tokenizer import Tokenizer

_LEAD = 8  # tokens of the prompt to decode with, since some tokenizers drop a text's first space


@dataclass
class Continuation:
    tokenizer: Tokenizer
    prompt: list[int]
    end_tokens: Collection[int]
    stop_texts: Sequence[str]
    max_tokens: int
    ids: list[int] = field(default_factory=list)
    stopped: str | None = None
    _shown: int = 0

    def add(self, token: int) -> None:
        if self.stopped:  # and other rows of its batch have not
            return
        if token in self.end_tokens:
            self.stopped = "end"
            return
        self.ids.append(token)
        if self.stop_texts and any(stop in self._decoded() for stop in self.stop_texts):
            self.stopped = "stop"
        elif len(self.ids) == self.max_tokens:
            self.stopped = "length"

    @property
    def text(self) -> str:
        text = self._decoded()
        return text[: min((text.index(s) for s in self.stop_texts if s in text), default=None)]

    def fresh_text(self) -> str:
        """What has not been shown yet, less half a character or the start of a stop text."""
        text = self.text
        if not self.stopped:
            text = text.rstrip("\ufffd")
            starts = (stop[:n] for stop in self.stop_texts for n in range(1, len(stop)))
            text = text[: len(text) - max((len(s) for s in starts if text.endswith(s)), default=0)]
        fresh, self._shown = text[self._shown :], max(self._shown, len(text))
        return fresh

    def _decoded(self) -> str:
        lead = self.prompt[-_LEAD:]
        return self.tokenizer.decode(lead + self.ids)[len(self.tokenizer.decode(lead)) :]
