"""A template's text to tokens. The special tokens that it has escaped are encoded as text."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from slicewise.data.markers import any_of
from slicewise.data.rendering import ESCAPE
from slicewise.data.tokenizer import HuggingFace

Encoded = tuple[np.ndarray, np.ndarray]  # token ids, and each one's start and end in the text
_PRIVATE_USE = 0x100000


def marker_tokens(tokenizer: HuggingFace) -> dict[str, bool]:
    """The added tokens that could mark a turn, and whether each is a special token.

    Some markers are not, such as DeepSeek's. Other added tokens are words, or runs of spaces.
    """
    added = tokenizer.model.get_added_tokens_decoder().values()
    named = tokenizer.special_tokens.values()
    special = {token.content: token.special or token.content in named for token in added}
    return {
        text: special[text]
        for text in special
        if len(text.strip()) > 1 and (special[text] or re.fullmatch(r"[<[].+[]>]", text))
    }


class ChatEncoder:
    def __init__(self, tokenizer: HuggingFace) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.model.get_added_tokens_decoder()
        self._take_spaces = [number for number, token in self._added.items() if token.rstrip]

    def encode(self, texts: list[str]) -> list[Encoded]:
        plain = [text for text in texts if ESCAPE not in text]
        encoded = iter(self._tokenizer.model.encode_batch(plain, add_special_tokens=False))
        return [self._escaped(text) if ESCAPE in text else _arrays(next(encoded)) for text in texts]

    def loss_mask(self, text: str, encoded: Encoded, spans: Sequence[Sequence[int]]) -> np.ndarray:
        """A token that joins the prompt's last space to the answer's first word is the answer's."""
        ids, offsets = encoded
        ends_inside = np.zeros(len(text) + 1, bool)
        for low, high in spans:
            ends_inside[low + 1 : high + 1] = True
        mask = ends_inside[offsets[:, 1]]
        # A stop such as Phi-3's takes in the new line after it, which is outside the answer.
        if self._take_spaces:
            for n in np.flatnonzero(np.isin(ids, self._take_spaces)):
                start, end = offsets[n]
                mask[n] |= ends_inside[start + len(text[start:end].rstrip())]
        return mask

    def _escaped(self, text: str) -> Encoded:
        """The real markers get other names, so that the tokenizer takes their own for text."""
        model, pattern, names, own_ids = self._renamed
        plain = pattern.sub(lambda found: names[found[0]], text).replace(ESCAPE, "")
        encoded = model.encode(plain, add_special_tokens=False)
        ids, offsets = [], []
        for number, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            own = [own_ids.get(number, number)]
            if (piece := plain[start:end]) in names:  # a unigram model has it as a piece too
                own = [token.id for letter in piece for token in model.model.tokenize(letter)]
            ids += own
            offsets += [(start, end)] * len(own)
        escapes = np.array([found.start() for found in re.finditer(ESCAPE, text)])
        shifts = np.searchsorted(escapes - np.arange(len(escapes)), offsets)
        return np.array(ids, np.uint32), shifts + offsets

    @cached_property
    def _renamed(self) -> tuple[Any, re.Pattern[str], dict[str, str], dict[Any, int]]:
        """A copy of the tokenizer, a pattern of the markers, their names in it, and ids back."""
        original, markers = self._tokenizer.model, marker_tokens(self._tokenizer)
        names = {marker: chr(_PRIVATE_USE + n) + marker[1:] for n, marker in enumerate(markers)}
        model = tokenizers.Tokenizer(original.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if (own := getattr(original, step)) is not None:
                setattr(model, step, own)
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        tokens = {
            number: tokenizers.AddedToken(
                names.get(token.content, token.content), **{f: getattr(token, f) for f in flags}
            )
            for number, token in self._added.items()
        }
        model.add_tokens(list(tokens.values()))
        own_ids = {model.token_to_id(token.content): number for number, token in tokens.items()}
        return model, any_of(markers), names, own_ids


def _arrays(encoded: Any) -> Encoded:
    return np.array(encoded.ids, np.uint32), np.array(encoded.offsets, np.int64).reshape(-1, 2)
