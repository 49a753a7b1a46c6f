"""Our other tokenizers as a tokenizer.json, with the same tokens."""

from typing import Any

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
_END = "<|endoftext|>"
_SPACE = "\u2581"


def from_bytes() -> tuple[str, dict[str, Any]]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # In the byte-level alphabet a printable byte stands for itself, and the others follow 255.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(n) if chr(n) in letters else next(others): n for n in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer.to_str(), GENERIC | {"eos_token": _END}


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
