"""From the `data` section to a training set and an evaluation set."""

from dataclasses import dataclass

from slicewise.data.chat import with_template
from slicewise.data.datasets import EvalSet, TrainSet
from slicewise.data.examples import Examples
from slicewise.data.order import Mixture
from slicewise.data.packing import Span
from slicewise.data.prepare import Preparation, Progress
from slicewise.data.sources import Part, find_parts
from slicewise.data.store import Manifest, TokenStore
from slicewise.data.synthetic import Synthetic
from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.spec.config import Config, DataConfig
from slicewise.spec.errors import InputError


@dataclass(frozen=True)
class Corpus:
    """One source, tokenized: a span for each of its parts."""

    parts: list[Part]
    spans: list[Span | Examples]

    @property
    def manifests(self) -> list[Manifest]:
        return [span.store.manifest for span in self.spans if isinstance(span.store, TokenStore)]

    @property
    def mixture(self) -> Mixture:
        return Mixture([part.weight for part in self.parts])

    @property
    def fingerprint(self) -> str:
        shares = self.mixture.shares
        if len(shares) == 1:
            return self.spans[0].store.fingerprint
        pairs = zip(self.spans, shares, strict=True)
        return " + ".join(f"{share:.12g} x {span.store.fingerprint}" for span, share in pairs)

    def eval_set(self, seq_len: int) -> EvalSet:
        """All of it; or of `synthetic`, which has no end, the part that is never trained on."""
        spans = [s.hold_out()[1] if isinstance(s.store, Synthetic) else s for s in self.spans]
        all_text = sum(not manifest.supervised for manifest in self.manifests) == len(spans)
        text_bytes = sum(manifest.text_bytes for manifest in self.manifests) if all_text else None
        return EvalSet(spans, seq_len, self.mixture.shares, text_bytes)


def tokenizer_for(data: DataConfig) -> Tokenizer:
    return with_template(load_tokenizer(data.tokenizer), data.chat_template)


def with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    """The vocabulary is the tokenizer's, unless a preset or the user made it larger."""
    model, data = config.model, config.data
    if "vocab_size" not in model.model_fields_set:
        return config.replace("model", vocab_size=tokenizer.size)
    # Some open models' tokenizers have a few tokens more than they do. The data is checked instead.
    unused = model.load or data.train == "synthetic" == (data.eval or data.train)
    if model.vocab_size < tokenizer.size and not unused:
        raise InputError(
            f"model.vocab_size={model.vocab_size} is smaller than the {tokenizer.size} tokens of "
            f"data.tokenizer={data.tokenizer}; use {tokenizer.size} or more"
        )
    return config


def open_corpora(
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    progress: Progress,
) -> list[Corpus]:
    """`data.train`, and `data.eval` if it is set, tokenizing what isn't in a store yet.

    All files are checked before the first is tokenized. Evaluation data that lies in the training
    data's folder is not trained on.
    """
    evaluated = find_parts(data.eval) if data.eval else []
    trained = find_parts(data.train, [file for part in evaluated for file in part.files])
    stored = {one: Preparation(one, data, tokenizer) for one in trained + evaluated if one.files}

    def span(part: Part) -> Span | Examples:
        if not part.files:
            return Span(Synthetic(vocab_size), 0, Synthetic.tokens)
        store = stored[part].store(progress)
        if store.tokens <= store.manifest.documents:
            raise InputError(f"{part.name} has no token to predict; give data with more text")
        if store.manifest.largest_token >= vocab_size:
            raise InputError(
                f"{part.name} has token {store.manifest.largest_token} of data.tokenizer, and the "
                f"model's vocabulary is {vocab_size}; use the model's own tokenizer"
            )
        if store.manifest.supervised:
            return Examples(store, store.edges(), data.seq_len)
        return Span(store, 0, store.tokens)

    return [Corpus(parts, list(map(span, parts))) for parts in (trained, evaluated) if parts]


def make_datasets(corpora: list[Corpus], seq_len: int, seed: int) -> tuple[TrainSet, EvalSet]:
    """From the training corpus, and the evaluation corpus if there is one."""
    train, *evaluation = corpora
    mixture = train.mixture
    if evaluation:
        return TrainSet(train.spans, mixture, seq_len, seed), evaluation[0].eval_set(seq_len)
    for part, span in zip(train.parts, train.spans, strict=True):
        if isinstance(span, Examples) and len(span.edges) < 3:
            raise InputError(
                f"{part.name} has one example, too few to hold some out; set data.eval"
            )
        if span.tokens < 8:
            raise InputError(
                f"{part.name} has {span.tokens} tokens, too few to hold some out; "
                "give more text, or set data.eval"
            )
    kept, held = zip(*(span.hold_out() for span in train.spans), strict=True)
    return TrainSet(kept, mixture, seq_len, seed), EvalSet(held, seq_len, mixture.shares)
