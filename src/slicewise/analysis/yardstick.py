"""The one measure by which a sweep's trials can be ranked, if there is one."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slicewise.analysis.unknown import Maybe, Unknown
from slicewise.runs.trials import Trial
from slicewise.spec.config import DataConfig, names_in


@dataclass(frozen=True)
class Yardstick:
    per_byte: bool = False  # since the trials cut the same text into different tokens
    equal_weights: bool = False  # since they weigh the same sources differently

    @property
    def is_loss(self) -> bool:
        """Whether it is each trial's own `eval_loss`."""
        return not (self.per_byte or self.equal_weights)

    @property
    def name(self) -> str:
        unit = "bits per byte" if self.per_byte else "evaluation loss"
        return unit + ", with the sources weighted equally" * self.equal_weights

    def of(self, row: Mapping[str, Any]) -> float | None:
        """From a row of metrics.jsonl, if it holds the figures."""
        key = "bits_per_byte" if self.per_byte else "loss"
        try:
            if self.equal_weights:
                value = statistics.fmean(one[key] for one in row["eval_sources"].values())
            else:
                value = float(row[f"eval_{key}"])
        except (KeyError, TypeError, ValueError, AttributeError):
            return None
        return value if math.isfinite(value) else None


def yardstick_for(trials: Sequence[Trial]) -> Maybe[Yardstick]:
    first = trials[0]
    per_byte = equal_weights = False
    for other in trials[1:]:
        if problem := _other_text(first, other):
            return Unknown(f"{first.label} and {other.label} {problem}")
        per_byte |= _encoding(first) != _encoding(other)
        ours, theirs = _shares(first.config.data), _shares(other.config.data)
        equal_weights |= not all(math.isclose(ours[part], theirs[part]) for part in ours)
    synthetic = ("synthetic",) in (parts := _shares(first.config.data))
    if synthetic and len({trial.config.model.vocab_size for trial in trials}) > 1:
        return Unknown(
            "synthetic data differs with the vocabulary, so the trials would be scored on "
            "different text; set data.eval to text, or give model.vocab_size one value"
        )
    if synthetic and per_byte and len(parts) > 1:
        return Unknown(
            "tokenizers are compared in bits per byte, and synthetic data has no bytes; "
            "set data.eval to text"
        )
    found = Yardstick(per_byte and not synthetic, equal_weights)
    if not found.is_loss and any(trial.config.eval.target_loss for trial in trials):
        each = "tokenizer" if found.per_byte else "weighting of the sources"
        remedy = "" if found.per_byte else ", or give data.eval one value for all"
        return Unknown(f"eval.target_loss is another target for each {each}; leave it out{remedy}")
    return found


def _other_text(first: Trial, other: Trial) -> str | None:
    ours, theirs = first.config.data, other.config.data
    if ours.field != theirs.field:
        return "would be scored on different fields; sweep each data.field alone"
    if bool(ours.eval) != bool(theirs.eval) or _shares(ours).keys() != _shares(theirs).keys():
        return "would be scored on different text; set data.eval to the same text for all"
    if ours.version != theirs.version and not ours.eval:
        return "hold out different text, by their data.version; set data.eval, or another run.dir"
    cuts = [(one.overlong, one.seq_len) for one in (ours, theirs)]
    same_cuts = cuts[0] == cuts[1] and _encoding(first) == _encoding(other)
    if "trim" in (ours.overlong, theirs.overlong) and not same_cuts:
        return (
            "would be scored on different answers, since data.overlong=trim drops some; "
            "leave it out, and give a data.seq_len that holds every example"
        )
    return None


def _encoding(trial: Trial) -> object:
    data = trial.config.data
    return trial.tokenizer, data.chat_template, data.prompt_field


def _shares(data: DataConfig) -> dict[tuple[str, ...], float]:
    """The parts that are evaluated, or held out from, each by its files."""
    source = data.eval or data.train
    if isinstance(source, dict):
        total = sum(source.values())
        return {(_path(name),): weight / total for name, weight in source.items()}
    names = [_path(name) for name in names_in(source)]
    # What is held out from a list depends on its order.
    return {tuple(sorted(names) if data.eval else names): 1.0}


def _path(name: str) -> str:
    return os.path.realpath(name) if os.path.exists(name) and name != "synthetic" else name
