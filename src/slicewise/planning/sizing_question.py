"""What a plan that also chooses the model starts from: a law, an architecture and the limits."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from slicewise.analysis.law import PUBLISHED, Law, read_law
from slicewise.analysis.law_report import fitted_law
from slicewise.analysis.values import count, positive
from slicewise.data.tokenizer import load_tokenizer
from slicewise.intake.resolve import resolve_config
from slicewise.planning.plan import PlanOptions
from slicewise.spec.config_file import (
    LENGTHS,
    ConfigSource,
    Overrides,
    config_path,
    flatten,
    given_keys,
    make_config,
    typed_keys,
    without_nulls,
)
from slicewise.spec.errors import InputError
from slicewise.spec.shapes import OF_THE_LARGE_RUN, Keys, Shapes, width_in
from slicewise.spec.yaml_file import read_yaml

# For a law that names no model, and a user who doesn't: Llama 3 8B's layers, and Chinchilla's text.
_USUAL = {"model.width": 4096, "model.layers": 32, "model.heads": 32, "model.kv_heads": 8}
_USUAL |= {"model.mlp_width": 14_336}
_USUAL_LENGTH, _USUAL_VOCABULARY = 2048, 32_000
_DECIDES_LOSS = re.compile(
    r"(model|objective|diloco)\..*|optim\.(?!accumulate|noise_scale).*|compute\.quantize"
    r"|data\.(?!batch_size|cache).*"
)


@dataclass
class LawOptions:
    """Each field is the option of that name."""

    law: Any = None
    target_loss: float | None = None
    serve_tokens: Any = None
    unique_tokens: Any = None

    def __post_init__(self) -> None:
        if self.target_loss is not None and not positive(self.target_loss):
            raise InputError(f"--target-loss {self.target_loss} should be a positive number")
        for name in ("serve_tokens", "unique_tokens"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, count(given))
                if not getattr(self, name):
                    option = f"--{name.replace('_', '-')} {given}"
                    raise InputError(f"{option} should be a number of tokens, as in 2e12 or 2T")

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())


def asks_for_a_model(source: ConfigSource, overrides: Overrides, options: PlanOptions) -> bool:
    """With a limit, and neither a model nor a length, the default toy can't be what is meant."""
    on_accelerators = not all(name.lower().startswith("cpu") for name in options.on)
    if not (options.budget or (options.deadline and on_accelerators)):
        return False
    keys = given_keys(source, overrides)
    named = [key for key in keys if key.startswith("model.") and key != "model.vocab_size"]
    return not named and keys.keys().isdisjoint((*LENGTHS, "phases", "run.fork"))


@dataclass
class Question:
    law: Law
    shapes: Shapes
    typed: Keys  # on the command line. They hold at every size
    target_loss: float | None
    serve_tokens: int
    unique_tokens: int | None
    notes: list[str] = field(default_factory=list)


def read_question(
    source: ConfigSource, overrides: Overrides, options: PlanOptions, asked: LawOptions
) -> Question:
    """A config file is taken for its architecture, data and rates, as a ladder takes it."""
    if not (options.budget or options.deadline or asked.target_loss):
        raise InputError("choosing a model takes a limit: --budget, --deadline or --target-loss")
    if not options.on and not (options.budget or asked.target_loss):
        raise InputError("a deadline alone needs a cluster, as in --on v6e-256, or a --budget")
    if not options.on and (options.slices or options.calibrate):
        raise InputError("--slices and --calibrate need a cluster; name one, as in --on v6e-256")
    if asked.serve_tokens and not (options.budget or asked.target_loss):
        raise InputError("--serve-tokens adds to the cost; give --budget or --target-loss too")
    law, typed = _law(asked.law), given_keys(None, overrides)
    if asked.target_loss and asked.target_loss <= law.curve.E:
        raise InputError(
            f"--target-loss {asked.target_loss:g} is not above {law.curve.E:.3f}, which this law "
            "approaches at any size and never reaches; give a higher one"
        )
    written = without_nulls(typed_keys(source, ()))
    nulls = typed_keys(None, overrides).keys() - typed.keys()
    file = {
        k: v for k, v in written.items() if not OF_THE_LARGE_RUN.fullmatch(k) and k not in nulls
    }
    for key in ("model.load", "run.fork", "run.epochs", "phases"):
        if key in file | typed:
            too = ", or the config.json that stands for it" if key == "model.load" else ""
            raise InputError(
                "a scaling law is for a new model, trained on a number of tokens; "
                f"leave {key} out{too}"
            )
    if preset := typed.pop("model.preset", None):
        file = {k: v for k, v in file.items() if not k.startswith("model.")}
        file["model.preset"] = preset

    notes = []
    if law.shapes:
        _check_same_model(law.shapes, file, typed)
        own = ("model.", "optim.schedule")  # which a ladder has replaced
        typed = {k: v for k, v in file.items() if not k.startswith(own)} | typed
        changed = _changed(law.shapes, typed)
        # The law's spelling of a path holds in any folder.
        typed = {k: v for k, v in typed.items() if k in changed or not _is_source(k)}
        if "data.tokenizer" in changed:
            typed.setdefault("model.vocab_size", load_tokenizer(typed["data.tokenizer"]).size)
        shapes, unique = law.shapes, None if "data.train" in changed else law.unique_tokens
        if changed := [key for key in changed if key != "model.width"]:
            notes.append(f"The law's runs had another {', '.join(changed)}, which it can't count.")
    else:
        shapes, unique = _own_shapes(source, file, typed, notes), None
    if source and (ignored := [k for k in written if k not in file and k not in nulls]):
        notes.append(f"What suits only the file's own size is left out: {', '.join(ignored)}.")
    unique = asked.unique_tokens or unique
    return Question(law, shapes, typed, asked.target_loss, asked.serve_tokens or 0, unique, notes)


def _law(name: Any) -> Law:
    if name is None:
        return PUBLISHED
    is_runs = os.path.isdir(os.path.expanduser(name)) or str(name).lower().endswith(".csv")
    return fitted_law(name) if is_runs else read_law(name)


def _is_source(key: str) -> bool:
    return key in ("data.train", "data.eval", "data.tokenizer")


def _changed(shapes: Shapes, typed: Keys) -> list[str]:
    """The keys that would have given the law's runs other losses."""
    before = flatten(make_config(shapes.keys).model_dump(mode="json"))
    keys = shapes.keys | shapes.at(width_in(shapes.keys | typed)) | typed
    after = flatten(resolve_config(keys).model_dump(mode="json"))
    for key in filter(_is_source, typed):
        if isinstance(after[key], str) and os.path.exists(after[key]):
            after[key] = os.path.abspath(after[key])
    return [k for k in typed if _DECIDES_LOSS.fullmatch(k) and before.get(k) != after.get(k)]


def _check_same_model(shapes: Shapes, file: Keys, typed: Keys) -> None:
    if any(key.startswith("model.") for key in file):
        ours = Shapes.of(resolve_config(file)).keys
        free = ("model.vocab_size", "model.mup_base_width", *typed)
        for key in (key for key in ours | shapes.keys if key.startswith("model.")):
            if key not in free and ours.get(key) != shapes.keys.get(key):
                raise InputError(
                    f"the law brings the architecture of its runs, and the config has another "
                    f"{key}; leave its model keys out, or give this config a ladder"
                )


def _own_shapes(source: ConfigSource, file: Keys, typed: Keys, notes: list[str]) -> Shapes:
    """For a law from a table or a paper."""
    has_model = bool(file.keys() & {"model.preset", "model.width"})
    keys = {"data.seq_len": _USUAL_LENGTH} | ({} if has_model else _USUAL) | file
    rules = _rules(source)
    if "data.seq_len" in rules:  # which is then that of the file's own size
        keys["data.seq_len"] = _USUAL_LENGTH
    keys |= {key: value for key, value in typed.items() if key.startswith("data.")}
    model = resolve_config(keys).model
    has_text = bool(keys.keys() & {"data.train", "data.tokenizer"})
    if "vocab_size" not in model.model_fields_set:
        own = has_text and load_tokenizer(str(keys.get("data.tokenizer", "bytes"))).size
        keys["model.vocab_size"] = typed.get("model.vocab_size") or own or _USUAL_VOCABULARY
    if not has_text:
        keys["data.train"] = "synthetic"
        notes.append(
            "No data is set, so the config has synthetic; give data.train and its tokenizer."
        )
    elif "data.tokenizer" not in keys and keys["data.train"] != "synthetic":
        notes.append(
            "No data.tokenizer is set, so the model reads bytes, which few laws are for; give one."
        )
    shapes = Shapes.of(resolve_config(keys), rules)
    # Without a rate that was tuned at some width, each size has the default one.
    tuned = "model.mup_base_width" in keys or (has_model and "optim.lr" in keys)
    implied = ["data.batch_size", "optim.warmup_steps", "data.tokenizer"]
    implied += [] if tuned else ["model.mup_base_width", "optim.lr"]
    kept = {k: v for k, v in shapes.keys.items() if k not in implied or k in keys}
    return Shapes(
        kept | {k: v for k, v in file.items() if k.startswith(("run.", "eval."))}, shapes.powers
    )


def _rules(source: ConfigSource) -> Any:
    tree = read_yaml(config_path(source)) if isinstance(source, str | os.PathLike) else source
    return (tree or {}).get("derive") or {}
