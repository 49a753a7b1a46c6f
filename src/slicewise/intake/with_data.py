"""A request with its data open, and with the defaults that depend on the data."""

import math
from contextlib import suppress
from dataclasses import replace

from slicewise.data.corpus import length_for, with_vocabulary
from slicewise.data.known_sources import Changed
from slicewise.data.mixtures import Mixtures, record_of_one_phase
from slicewise.data.named_store import tokenizer_keys
from slicewise.data.progress import Progress
from slicewise.data.records import RecordKind
from slicewise.data.run_data import RunData
from slicewise.data.sources import absolute, renamed
from slicewise.data.store import TokenStore
from slicewise.data.tokenizer import Tokenizer
from slicewise.intake.request import Request
from slicewise.runs.resume import Previous
from slicewise.spec.config import Config
from slicewise.spec.config_file import LENGTHS
from slicewise.spec.errors import InputError
from slicewise.spec.objectives import work_of

_TUNING_EPOCHS = 3


def with_tokenizer(request: Request) -> tuple[Request, Tokenizer]:
    """A new model on a token store takes that store's."""
    if not (request.resumes or request.base or "data.tokenizer" in request.keys):
        request = request.with_keys(tokenizer_keys(request.config.data))
    tokenizer = request.tokenizer()
    size = with_vocabulary(request.config, tokenizer).model.vocab_size
    return request.with_keys({"model.vocab_size": size}), tokenizer


def with_data(
    request: Request, tokenizer: Tokenizer, progress: Progress, until: int = 0
) -> tuple[Request, RunData]:
    """For all steps that are left, and at least `until` that one. It writes only token stores."""
    request, origin = request.pinned(), request.origin
    record = recorded_sources(origin) if origin else None
    if origin:  # before anything is tokenized with it
        origin.check_data(request.config, {"tokenizer": tokenizer.fingerprint})
    room = _room(request, tokenizer)
    # A step that the run has planned has the rows that it planned, whatever files have come since.
    planned = bool(origin and 0 < until <= origin.config.steps and not request.parent)
    planned &= "data.train" not in request.overridden
    records = RecordKind.of(request.config)
    mixtures = Mixtures(
        record, request.done, tokenizer, room, progress, planned, records, request.config
    )
    request = request.in_phases(mixtures.were_those_of)
    if evaluates_anew(request):
        mixtures.eval_after = request.done
    config = request.config
    open_ended = config.run.epochs or request.keys.keys().isdisjoint(LENGTHS)
    try:
        mixtures.plan(config, math.inf if open_ended else max(config.steps, until))
    except Changed as error:
        before = origin.config.data.chat_template if origin else None
        if (template := config.data.chat_template) == before:
            raise
        raise InputError(f"with data.chat_template={template} (was {before}), {error}") from None
    stores = (span.store for corpus in mixtures.corpora() for span in corpus.spans)
    size = config.model.vocab_size
    if any(not isinstance(one, TokenStore) or one.manifest.largest_token >= size for one in stores):
        request = request.with_keys({"model.vocab_size": room})
    if "data.seq_len" not in request.keys and config.data.version > 1:
        corpora = RunData(config, mixtures).corpora(1)
        length = length_for(corpora, config.data.seq_len, config.model, config.context)
        request = request.with_keys({"data.seq_len": length})
    data = RunData(request.config, mixtures)
    data.check()
    request = _with_length(request, data)
    data = replace(data, config=request.config)
    if origin and request.done:
        with suppress(OSError, ValueError, KeyError):  # the restore will find it damaged
            data = data.resumed(request.done, origin.folder.saved.position(request.done))
    if not until:
        check_length(request)
        data.epochs()  # so that no step waits for the hub
    return request, data


def check_length(request: Request) -> None:
    """Of a branch, once it is known."""
    config = request.config
    known = config.run.epoch_steps or not config.run.epochs
    if request.parent and known and config.steps <= request.done:
        raise InputError(
            f"run.fork starts after step {request.done:,}, and the run ends at step "
            f"{config.steps:,}. Its length counts from its parent's start; raise run.steps"
        )


def recorded_sources(run: Previous) -> dict[str, object]:
    fingerprint = run.info["data_fingerprint"]["train"]
    return run.folder.sources() or record_of_one_phase(run.config.data, fingerprint)


def evaluates_anew(request: Request) -> bool:
    """Whether it is a branch with a `data.eval` of its own."""
    if not request.parent:
        return False
    ours, theirs = request.config.data.eval, request.parent.config.data.eval
    return (ours and renamed(ours, absolute)) != theirs


def watching(request: Request, data: RunData) -> Request:
    """A fine-tune can overfit within tens of steps. Unless `eval.every` is set, it evaluates
    20 times; or as few as 4, where that would take over a third as long as its steps do."""
    config = request.config
    if "eval.every" in request.keys or not config.model.load or config.eval.target_loss:
        return request
    affordable = min(data.eval_set(1).rows // config.data.batch_size, config.steps // 4)
    every = min(max(config.steps // 20, affordable, 1), config.eval.every)
    return request.with_keys({"eval.every": every})


def _room(request: Request, tokenizer: Tokenizer) -> int:
    """The vocabulary that the data may need. Some models' tokenizers have a few tokens more than
    they do, which get rows only if the data has one."""
    config = request.config
    may_grow = request.base and not request.resumes and "model.vocab_size" not in request.typed
    if may_grow and not config.data.is_synthetic:
        return max(config.model.vocab_size, tokenizer.size)
    return config.model.vocab_size


def _with_length(request: Request, data: RunData) -> Request:
    """A loaded model sees its data three times, but plain text, which may be a whole corpus, for
    no longer than any other run."""
    config = request.config
    if config.run.epochs:
        return _lasting(request, config.run.epochs, data)
    if not config.model.load or request.keys.keys() & {*LENGTHS} or config.data.version == 1:
        return request
    with suppress(InputError):  # synthetic data has no epochs
        tuned = _lasting(request, _TUNING_EPOCHS, data)
        if tuned.config.steps <= Config().steps or data.train_set(request.done + 1).supervised:
            return tuned
    return request


def _lasting(request: Request, epochs: float, data: RunData) -> Request:
    keys, repeats = request.with_keys({"run.epochs": epochs}).keys, work_of(request.config).repeats
    return replace(request, keys={**keys, "run.epoch_steps": data.steps_for(epochs) * repeats})
