"""Refuses a valid config that its user can't have meant."""

from collections.abc import Collection

from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.families.source import Source, Trained
from slicewise.intake.teachers import check_teachers
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError

_SUBWORD_VOCABULARY = 8192  # no padding of 257 bytes is as large


def check_intent(
    config: Config, given: Collection[str], base: Source | None, tokenizer: Tokenizer
) -> None:
    """`given` names the keys that the user set."""
    if base and "data.train" not in given:
        raise InputError(
            f"model.load={base.name} has nothing to be trained on; set data.train to your data, "
            "or to stdlib for Python's own sources"
        )
    check_teachers(config, tokenizer)
    if config.data.is_synthetic:
        return
    size = config.model.vocab_size
    is_default = "data.tokenizer" not in given and config.data.tokenizer == "bytes"
    if not base and is_default and size >= _SUBWORD_VOCABULARY:
        raise InputError(
            f"the model has a vocabulary of {size:,}, and the default tokenizer, bytes, would "
            f"train {tokenizer.size} of its rows; set data.tokenizer to the model's own, or to "
            "bytes if you mean that"
        )
    if base and base.tokenizer and base.tokenizer not in ("bytes", config.data.tokenizer):
        untaught = isinstance(base, Trained) and base.config.data.is_synthetic
        if not untaught and (change := _moved_token(load_tokenizer(base.tokenizer), tokenizer)):
            raise InputError(
                f"data.tokenizer={config.data.tokenizer} is not the one that {base.name} has "
                f"learnt: {change}. Leave data.tokenizer out; or, to teach the model another, "
                "export it and replace the tokenizer in that folder"
            )


def _moved_token(old: Tokenizer, new: Tokenizer) -> str | None:
    """Special tokens may be added or renamed, as they are for a chat model."""
    if old.fingerprint == new.fingerprint:
        return None
    before, after = old.portable.model, new.portable.model
    special = {*before.get_added_tokens_decoder(), *after.get_added_tokens_decoder()}
    for token, number in sorted(before.get_vocab().items(), key=lambda pair: pair[1]):
        if number not in special and (now := after.id_to_token(number)) != token:
            return f"token {number} was {token!r}, and would be {now!r}"
    return None
