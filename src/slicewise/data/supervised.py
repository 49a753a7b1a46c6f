"""Rows of chats, or of prompts and completions, to tokens and a mask of those trained on."""

from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from slicewise.data.chat import Rendered, Template, as_messages, as_tools
from slicewise.data.readers import Row, read_rows
from slicewise.data.store import Tokens
from slicewise.data.tokenizer import Tokenizer
from slicewise.files.places import Place
from slicewise.spec.config import DataConfig
from slicewise.spec.errors import InputError

# A template may print the date. The same rows must give the same tokens on any day.
_TODAY = datetime(2025, 1, 1)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Supervised:
    def __init__(self, data: DataConfig, tokenizer: Tokenizer) -> None:
        self._data, self._tokenizer = data, tokenizer.portable

    def read(self, path: Place) -> Iterator[tuple[Rendered, int]]:
        """Each example, with the number of the file's bytes read so far."""
        fields = [name for name in (self._data.prompt_field, self._data.field) if name]
        for row, done in read_rows(path, fields):
            try:
                for example in self._examples(row):
                    example.text.encode()
                    yield example, done
            except UnicodeError:
                raise InputError(f"{row.where}: not UTF-8 text; save the file as UTF-8") from None
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None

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
        prompt_field, answer = self._data.prompt_field, row.values[self._data.field]
        prompt: Any = row.values[prompt_field] if prompt_field else []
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
        examples = self._template.examples(messages, as_tools(row.values.get("tools")), len(before))
        if not examples:
            raise InputError("the assistant has no turn, so there is nothing to train on")
        return examples

    def _joined(self, prompt: str, answer: str) -> Rendered:
        """As text, the first token would change how some tokenizers read the word after it."""
        name: Any = self._tokenizer.model.id_to_token
        text = prompt + answer + "".join(map(name, self._tokenizer.end))
        return Rendered(text, [(len(prompt), len(text))], self._tokenizer.start)
