"""Frozen models that read the trained model's tokens, and so must have its vocabulary."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.families.source import Source, open_source
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError
from slicewise.spec.objectives import OBJECTIVES

_MOST_PADDING = 1024  # rows


def teacher_keys(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each one's name, as it is from any folder and on any day. A new model takes the tokenizer."""
    keys = {}
    for name in OBJECTIVES[config.objective.name].teachers:
        with suppress(InputError):  # which whoever needs its weights will meet
            source = open_source(config.objective.given[name])
            keys[f"objective.{name}"] = source.address
            if source.tokenizer and not given.keys() & {"model.load", "data.tokenizer"}:
                keys["data.tokenizer"] = source.tokenizer
    return keys


def check_teachers(config: Config, tokenizer: Tokenizer) -> None:
    for name in OBJECTIVES[config.objective.name].teachers:
        try:
            _check(open_source(config.objective.given[name]), config, tokenizer)
        except InputError as error:
            raise InputError(f"objective.{name}={error}") from None


def _check(teacher: Source, config: Config, tokenizer: Tokenizer) -> None:
    theirs, ours = teacher.model.vocab_size, config.model.vocab_size
    needed = ours if config.data.is_synthetic else min(ours, tokenizer.size)
    if teacher.tokenizer and not config.data.is_synthetic:
        difference = _difference(load_tokenizer(teacher.tokenizer), tokenizer)
    else:  # only the sizes can tell
        difference = "" if abs(theirs - ours) <= _MOST_PADDING else "they differ beyond padding"
    if difference or theirs < needed:
        raise InputError(
            f"{teacher.name} has another vocabulary than the student: {theirs:,} tokens against "
            f"{ours:,}, and {difference or f'the data may have {needed:,}'}. Their predictions "
            "can't be compared; choose a teacher with the same tokenizer, or train on its text"
        )
    longest = max(config.at(after + 1).data.seq_len for after in config.phase_starts)
    if teacher.model.positions == "learned" and longest > teacher.model.max_positions:
        raise InputError(
            f"{teacher.name} has {teacher.model.max_positions:,} learned positions, too few for "
            f"data.seq_len={longest}; lower that"
        )


def _difference(theirs: Tokenizer, ours: Tokenizer) -> str:
    if theirs.fingerprint == ours.fingerprint:
        return ""
    models = theirs.portable.model, ours.portable.model
    for number in range(max(theirs.size, ours.size)):
        one, other = (model.id_to_token(number) for model in models)
        if one != other:
            one, other = (repr(x) if x is not None else "nothing" for x in (one, other))
            return f"token {number} is {one} to it and {other} to the student"
    return ""
