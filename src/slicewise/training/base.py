"""The model that a run starts from: whether it is the same one, and a LoRA run's copy of it."""

import re
from contextlib import suppress
from typing import Any

import jax

from slicewise.families.pretrained import Pretrained
from slicewise.families.source import Source, Trained, identity, open_source, supplies_mtp
from slicewise.families.tower import describe_tower
from slicewise.files.paths import copy_file, files_in, locate, remove_folder, write_whole, writing
from slicewise.intake.request import Request
from slicewise.parallel.hosts import gather, require_agreement, together
from slicewise.runs.folder import RunFolder
from slicewise.runs.resume import Previous
from slicewise.spec.config import Config
from slicewise.spec.errors import InputError
from slicewise.training.program import Program

_NOISE = re.compile(r"(?!summary).*(pdrop|_dropout$|jitter)")


def describe_base(request: Request, previous: Previous) -> dict[str, Any]:
    """What run.json keeps of `model.load`. Every host calls this."""
    base, fingerprint = request.base, None
    with together():
        if request.config.lora.rank and not base:
            raise InputError("lora.rank adapts a trained model; set model.load")
        if base and not request.base_is_own:
            fingerprint = base.fingerprint  # which checks every tensor's shape
            base.remarks = [
                *base.remarks,
                *_on_mtp(base, request.config),
                *_on_noise(base, request.config),
            ]
    require_agreement({"the fingerprint of model.load": fingerprint})
    if request.base_is_own:
        return previous.info["base"]
    if not base:
        return {"fingerprint": None, "origin": {}}
    whole = identity(base, jax.process_index(), gather)
    about = {"fingerprint": fingerprint, "identity": whole, "origin": base.origin}
    return about | ({"tower": tower} if (tower := describe_tower(base)) else {})


def _on_mtp(base: Source, config: Config) -> list[str]:
    """A remark. Layers that are asked for and can't be had are refused."""
    if not (layers := config.model.mtp_layers):
        has_it = isinstance(base, Pretrained) and supplies_mtp(base, 1)
        return ["its multi-token prediction is left out, and model.mtp_layers=1 trains it"] * has_it
    if supplies_mtp(base, layers):
        if isinstance(base, Pretrained):
            _ = base.with_mtp(layers).tensors
        return []
    if config.lora.rank:
        raise InputError(
            f"model.mtp_layers={layers} needs layers that {base.name} lacks, and LoRA trains no "
            "new ones; leave one of the two out"
        )
    return ["it has no multi-token prediction, so that starts afresh"]


def _on_noise(base: Source, config: Config) -> list[str]:
    fields = base.origin["config"] if isinstance(base, Pretrained) else {}
    rates = [f"{key}={rate}" for key, rate in fields.items() if rate and _NOISE.match(key)]
    if not rates or config.model.dropout:
        return []
    return [f"training adds no dropout or noise ({', '.join(rates)}) unless model.dropout is set"]


def describe_frozen_models(program: Program) -> dict[str, str]:
    """What run.json keeps of each of the objective's. Every host calls this."""
    sources = {name: source for name, source in program.frozen_sources.items() if source}
    with together():
        fingerprints = {name: source.fingerprint for name, source in sources.items()}
    require_agreement({"the fingerprints of the frozen models": fingerprints})
    return {name: identity(one, jax.process_index(), gather) for name, one in sources.items()}


def check_named_base(request: Request, previous: Previous) -> None:
    """A run that has ended is no result of weights that its base has had only since."""
    name, folder = request.typed.get("model.load"), previous.folder
    if not (request.base_is_own and name and locate(str(name)).exists()):
        return
    before, same = previous.info["base"], True
    with suppress(InputError):
        now = open_source(str(name))
        same = now.fingerprint == before["fingerprint"]
        same = same and (not before.get("identity") or identity(now) == before["identity"])
    if not same:
        raise InputError(
            f"{folder.name} is complete, and model.load={name} has other weights than it started "
            "from; choose another run.dir for these, or raise run.steps to go on with that run"
        )


def keep_base(base: Source | None, run: RunFolder) -> None:
    """A run trains on and prunes its checkpoints, so the adapters get its weights for their own:
    as a run folder with one checkpoint, whose run.json is written last."""
    kept = run.base
    if kept.exists and isinstance(base, Trained) and Trained(kept).identity == base.identity:
        return
    if not (kept.exists or isinstance(base, Trained)):
        return
    with writing(kept.path):
        (kept.path / "run.json").unlink(missing_ok=True)
        remove_folder(kept.path)
        if not isinstance(base, Trained):
            return
        if base.lora.rank:
            keep_base(base.base, kept)
        for name, file in files_in(base.folder.saved[base.step]).items():
            if not name.startswith("optimizer/"):
                copy_file(file, kept.saved[base.step] / name)
        folders = ("tokenizer", "plugins")
        small = [f"{one}/{name}" for one in folders for name in files_in(base.folder.path / one)]
        for name in (*small, "config.yaml", "run.json"):
            write_whole(kept.path / name, (base.folder.path / name).read_bytes())
