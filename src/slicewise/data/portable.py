"""Our other tokenizers as a tokenizer.json, with the same tokens."""

from base64 import b64decode
from typing import Any

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
_END = "<|endoftext|>"
_SPACE = "\u2581"
# A tiktoken file has neither its way of splitting text nor its special tokens. These are Llama 3's.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    9: "eot_id",
}


def from_bytes() -> tuple[str, dict[str, Any]]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(_byte_letters())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer.to_str(), GENERIC | {"eos_token": _END}


def from_tiktoken(content: bytes) -> str:
    """Each line is a token in base64, and its rank. The pair that makes the lowest is joined."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    letters, words = _byte_letters(), content.split()
    tokens = (b64decode(word).decode("latin-1").translate(letters) for word in words[::2])
    ranks = dict(zip(tokens, map(int, words[1::2]), strict=True))
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(letters):
        raise ValueError("a rank or a byte is missing")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_letters])
    tokenizer.decoder = decoders.ByteLevel()
    reserved = (f"reserved_special_token_{n}" for n in range(256))
    special = [f"<|{_NAMED.get(n) or next(reserved)}|>" for n in range(256)]
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[special[0], "$A"], special_tokens=[(special[0], len(ranks))]
    )
    return str(tokenizer.to_str())


def _byte_letters() -> list[str]:
    """In the byte-level alphabet a printable byte stands for itself, and the others follow 255."""
    from tokenizers import pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in letters if ord(letter) > 255)
    return [chr(n) if chr(n) in letters else next(others) for n in range(256)]


def from_sentencepiece(content: bytes, start: list[int], end: list[int]) -> tuple[str, Any]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors

    proto = ModelProto.FromString(content)
    pieces, rules = proto.pieces, proto.normalizer_spec
    tokenizer = Tokenizer(_model(proto))
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps += [normalizers.Prepend(" ")] * rules.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    undone = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        undone + [decoders.Strip(" ", 1)] * rules.add_dummy_prefix
    )
    kinds = ModelProto.SentencePiece
    tokenizer.add_special_tokens([p.piece for p in pieces if p.type == kinds.CONTROL])
    own = [p.piece for p in pieces if p.type == kinds.USER_DEFINED]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in own])
    ends = {"bos_token": start, "eos_token": end}
    names = {name: pieces[ids[0]].piece for name, ids in ends.items() if ids}
    if start:
        first = names["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[first, "$A"], special_tokens=[(first, start[0])]
        )
    return tokenizer.to_str(), GENERIC | names


def _model(proto: Any) -> Any:
    from tokenizers import models

    trainer, pieces = proto.trainer_spec, proto.pieces
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in pieces]
        return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    ids = {piece.piece: index for index, piece in enumerate(pieces)}
    # SentencePiece joins the neighbours that make the piece with the best score.
    merges = [
        (one.piece[:cut], one.piece[cut:])
        for one in sorted(pieces, key=lambda piece: -piece.score)
        for cut in range(1, len(one.piece))
        if one.type == one.NORMAL and one.piece[:cut] in ids and one.piece[cut:] in ids
    ]
    unknown = pieces[trainer.unk_id].piece
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback
    )
