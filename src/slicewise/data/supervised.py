"""Rows of chats, or of prompts and completions, to tokens and a mask of those trained on."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slicewise.data.chat import as_messages, as_tools
from slicewise.data.readers import DataFile, Row, open_data
from slicewise.data.sandbox import Template
from slicewise.data.store import Tokens
from slicewise.data.tokenizer import Tokenizer
from slicewise.files.places import Place
from slicewise.spec.config import DataConfig
from slicewise.spec.errors import InputError

# A template may print the date. The same rows must give the same tokens on any day.
_TODAY = date(2025, 1, 1)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Rendered(NamedTuple):
    text: str
    answers: Sequence[Sequence[int]]  # the stretches of it that are trained on
    start: Sequence[int] = ()  # tokens that go before it


def holds_chats(path: Place, field: str) -> bool:
    """Whether the field's first value is a list of objects, as a chat's messages are."""
    with open_data(path) as file:
        rows = () if file.format == "text" else file.rows([field])
        value = next((row[field] for row in rows if row[field]), None)
    return isinstance(value, list) and isinstance(value[0], dict)


class Supervised:
    def __init__(self, data: DataConfig, tokenizer: Tokenizer) -> None:
        self._data, self._tokenizer = data, tokenizer.portable
        self._writes_calls = "tool_calls" in (tokenizer.chat_template or "")

    def read(self, file: DataFile) -> Iterator[Rendered]:
        fields = [name for name in (self._data.prompt_field, self._data.field) if name]
        for row in file.rows(fields):
            for example in self._examples(row):
                example.text.encode()  # fails here, where its row is known
                yield example

    def encode(self, examples: list[Rendered]) -> Tokens:
        texts = [example.text for example in examples]
        encoded = self._tokenizer.model.encode_batch(texts, add_special_tokens=False)
        masks = []
        for example, one in zip(examples, encoded, strict=True):
            # A token that joins the prompt's last space to the answer's first word is the answer's.
            ends = np.array(one.offsets).reshape(-1, 2)[:, 1]
            ends = np.concatenate([np.zeros(len(example.start), int), ends])
            masks.append(
                np.any([(ends > low) & (ends <= high) for low, high in example.answers], 0)
            )
        starts = np.cumsum([0] + [len(mask) for mask in masks[:-1]])
        pairs = zip(examples, encoded, strict=True)
        ids = np.concatenate([np.array([*one.start, *own.ids], np.uint32) for one, own in pairs])
        return Tokens(ids, starts, sum(len(text.encode()) for text in texts), np.concatenate(masks))

    @cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer, _TODAY)

    def _examples(self, row: Row) -> list[Rendered]:
        prompt_field, answer = self._data.prompt_field, row[self._data.field]
        prompt: Any = row[prompt_field] if prompt_field else []
        # A tf.Example's strings are bytes.
        prompt, answer = (v.decode() if isinstance(v, bytes) else v for v in (prompt, answer))
        if answer in (None, "", []):
            return []
        for name, value in ((prompt_field, prompt), (self._data.field, answer)):
            if prompt_field and not isinstance(value, str | list):
                raise InputError(f"{name!r} is {value!r:.40}; make it text or a list of messages")
        if isinstance(prompt, str):
            if isinstance(answer, str) and not self._tokenizer.chat_template:
                return [self._joined(prompt, answer)]
            prompt = [{"role": "user", "content": prompt}]
        if prompt_field and isinstance(answer, str):
            answer = [{"role": "assistant", "content": answer}]
        before = as_messages(prompt)
        messages = before + as_messages(answer)
        if odd := [one["role"] for one in messages if one["role"] not in _ROLES]:
            raise InputError(f"the role {odd[0]!r} should be one of {', '.join(_ROLES)}")
        template = self._template
        if not self._writes_calls and any("tool_calls" in one for one in messages):
            raise InputError(
                "the chat template would drop tool_calls; set data.chat_template to a Jinja file "
                "that writes them"
            )
        examples = template.ask("examples", messages, as_tools(row.get("tools")), len(before))
        if not examples:
            raise InputError("the assistant has no turn, so there is nothing to train on")
        return [Rendered(text, answers) for text, answers in examples]

    def _joined(self, prompt: str, answer: str) -> Rendered:
        """As text, the first token would change how some tokenizers read the word after it."""
        name: Any = self._tokenizer.model.id_to_token
        text = prompt + answer + "".join(map(name, self._tokenizer.end))
        return Rendered(text, [(len(prompt), len(text))], self._tokenizer.start)
