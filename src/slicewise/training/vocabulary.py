"""Tokens that a fine-tune's data has and its base has not learnt: new rows, and rows to train."""

from collections.abc import Sequence

import numpy as np

from slicewise.data.corpus import Corpus
from slicewise.data.records import Records
from slicewise.data.run_data import RunData
from slicewise.data.store import TokenStore
from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.families.source import Source
from slicewise.inference.loading import weight_reader
from slicewise.inference.parts import part_of
from slicewise.intake.request import Request
from slicewise.parallel.sharding import described
from slicewise.spec.errors import InputError
from slicewise.spec.parameters import TABLES, parameter_table
from slicewise.storage.shards import as_padded
from slicewise.training.program import Program

_SEARCHED = 2**24  # tokens at the start of each source
_BLOCKS, _BLOCK = 32, 16  # of ordinary rows, spread over a table
_MOST_SPECIAL = 2048
# Distances, over an ordinary row's from their mean. In SmolLM2-135M the end of a turn is 0.02 from
# its twin, and 0.2 once it has been tuned for chat. The mean of the blocks is off by about 0.05.
_TWIN, _BLANK = 0.08, 0.15


def with_unlearnt_tokens(
    request: Request, tokenizer: Tokenizer, data: RunData, program: Program
) -> Request:
    """Under LoRA, the rows train that could otherwise not be told apart: a base model whose end of
    turn is among them would never learn to stop."""
    base, config, size = request.base, request.config, request.config.model.vocab_size
    if not base or request.resumes:
        return request
    for name, frozen in program.frozen_sources.items():
        if frozen and frozen.model.vocab_size < size and size > base.model.vocab_size:
            raise InputError(
                f"the vocabulary grows to {size:,}, and the objective's frozen model {name} has "
                f"{frozen.model.vocab_size:,}; teach the new tokens in a run of their own first"
            )
    if not config.lora.rank or config.lora.tokens is not None or config.data.is_synthetic:
        return request
    known = base.model.vocab_size
    if base.tokenizer not in (None, config.data.tokenizer):
        known = min(known, load_tokenizer(str(base.tokenizer)).size)
    special = [n for n in tokenizer.portable.model.get_added_tokens_decoder() if n < known]
    tokens = {*range(known, min(size, tokenizer.size))}
    if used := _used(
        special, [x for groups in data.mixtures.sources.opened.values() for x in groups]
    ):
        padding = range(tokenizer.size, base.model.vocab_size)[:_BLOCK]
        tokens |= _unlearnt(base, used, [*sorted(special)[-_MOST_SPECIAL:], *padding], program)
    return request.with_keys({"lora.tokens": sorted(tokens)}) if tokens else request


def _used(tokens: list[int], corpora: Sequence[Corpus]) -> list[int]:
    found: set[int] = set()
    for span in (span for corpus in corpora for span in corpus.spans):
        if isinstance(store := span.store, TokenStore):
            own, opens = store.read(0, min(store.tokens, _SEARCHED))
            if isinstance(span, Records):  # whose columns are not tokens
                own = own[(opens.cumsum() - 1) % span.kind.documents < span.kind.format.sequences]
            found.update(np.unique(own[np.isin(own, tokens)]).tolist())
    return sorted(found)


def _unlearnt(base: Source, used: list[int], special: list[int], program: Program) -> set[int]:
    """A row that training never reached is all but zero, or was set to the mean of the others, or
    has moved as other unused rows have, and is their twin."""
    size, table = base.model.vocab_size, parameter_table(base.model)
    starts = np.linspace(0, size, _BLOCKS, endpoint=False, dtype=int)
    ordinary = np.setdiff1d((starts[:, None] + np.arange(_BLOCK)).clip(max=size - 1), special)
    ids = np.unique([*used, *special, *ordinary])
    whole = as_padded(described(program.mesh, (None, None), table["embedding"].shape, np.float32))
    like = {path: part_of(whole, ids) for path in TABLES if path in table}
    found = set()
    for rows in map(np.asarray, weight_reader(base, program.mesh)(like).values()):
        usual, others = (rows[np.searchsorted(ids, some)] for some in (ordinary, special))
        spread = np.median(np.linalg.norm(usual - usual.mean(0), axis=1))
        for token, row in zip(used, rows[np.searchsorted(ids, used)], strict=True):
            blank = min(np.linalg.norm(row), np.linalg.norm(row - usual.mean(0)))
            twins = np.linalg.norm(others[np.not_equal(special, token)] - row, axis=1)
            if blank < _BLANK * spread or (twins < _TWIN * spread).any():
                found.add(token)
    return found
