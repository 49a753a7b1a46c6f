"""A MODEL, opened without its weights: a run, a Hugging Face model or a MaxText checkpoint."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from slicewise.data import tokenizer as tokenizers
from slicewise.data.hub import download, is_hub_id
from slicewise.families import tensor_files
from slicewise.families.catalogue import read_model
from slicewise.families.family import Family, Json, Tensor
from slicewise.files.places import fetched, in_bucket, is_file, locate
from slicewise.maxtext.checkpoint import Checkpoint, open_checkpoint
from slicewise.runs.folder import RunFolder
from slicewise.spec import limits
from slicewise.spec.config import LoraConfig, ModelConfig
from slicewise.spec.errors import InputError

_SMALL_FILES = ("config.json", "generation_config.json", "adapter_config.json", tensor_files.INDEX)
_KINDS = "give a run folder, a Hugging Face folder, a hub id or a MaxText checkpoint"
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_BYTE_SIZED = range(257, 513)


@dataclass(frozen=True)
class Pretrained:
    name: str  # as the user wrote it
    address: str  # means the same from any folder, and on any day
    folder: Path
    family: Family
    model: ModelConfig
    origin: Json  # its `config` and `generation_config`
    text_only: bool  # of a model that also reads images
    lora = LoraConfig()

    @property
    def context(self) -> int:
        return self.model.max_positions

    @property
    def tokenizer(self) -> str | None:
        """For `data.tokenizer`."""
        if any((self.folder / name).exists() for name in tokenizers.MODELS):
            return self.address
        return "bytes" if self.model.vocab_size in _BYTE_SIZED else None

    @cached_property
    def tensors(self) -> dict[Tensor, tensor_files.Stored]:
        """Downloads them if need be, and checks them all."""
        try:
            if in_bucket(self.address):
                fetched(locate(self.address), tensor_files.shard_names(self.folder))
            elif not os.path.isdir(self.address):
                download(self.address, tensor_files.shard_names(self.folder), progress=True)
            stored = tensor_files.read_headers(self.folder)
            if self.text_only:
                stored = {
                    name.replace("language_model.", "", 1): one
                    for name, one in stored.items()
                    if not _VISION.match(name)
                }
            return tensor_files.match(self.family.tensors(self.model), stored)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    @property
    def dtype(self) -> str:
        matrices = (one.dtype.name for one in self.tensors.values() if one.shape[1:])
        return Counter(matrices).most_common(1)[0][0]

    @property
    def fingerprint(self) -> str:
        return tensor_files.fingerprint(self.tensors)

    @property
    def remarks(self) -> list[str]:
        """What a run that starts from it leaves out."""
        config = self.origin["config"]
        rates = [
            f"{k}={v}" for k, v in config.items() if v and re.search("pdrop|_dropout$|jitter", k)
        ]
        rates = [rate for rate in rates if not rate.startswith("summary")]
        dropout = [f"training adds no dropout or noise ({', '.join(rates)})"] * bool(rates)
        return dropout + ["the vision tower is left out"] * self.text_only


class Trained:
    """A run, as of its newest checkpoint or of the one at `step`."""

    dtype = "float32"
    remarks: tuple[str, ...] = ()

    def __init__(self, folder: RunFolder, step: int = 0) -> None:
        self.name, self.folder, self.config = folder.name, folder, folder.config()
        self.tokenizer = str(folder.path)
        self.address = str(folder.saved[step] if step else folder.path)
        self.model, self.lora, self.context = (
            self.config.model,
            self.config.lora,
            self.config.context,
        )
        self._info = folder.info()
        self.origin: Json = self._info["base"]["origin"]
        self.step = step or folder.latest_step
        if step and step not in folder.saved.steps():
            steps = ", ".join(map(str, folder.saved.steps())) or "none"
            raise InputError(f"{folder.name} has no checkpoint of step {step}; it has {steps}")
        if not self.step:
            raise InputError(f"{folder.name} has no checkpoint yet; train it until it saves one")

    @property
    def fingerprint(self) -> str:
        return f"{self._info['id']}-{self.step}"

    @cached_property
    def base(self) -> "Source":
        """What a LoRA run's adapters are for."""
        try:
            base = open_source(str(self.model.load))
            if base.fingerprint != self._info["base"]["fingerprint"]:
                raise InputError(f"{base.name} has other weights than it had")
            return base
        except InputError as error:
            raise InputError(
                f"{self.name} holds only adapters, and needs its base: {error}. "
                "If the base has moved, correct model.load in the run's config.yaml"
            ) from None


Source = Pretrained | Trained | Checkpoint


def open_source(name: str | os.PathLike[str]) -> Source:
    name = os.fspath(name)
    place = locate(name)
    if is_file(place / "run.json"):
        return Trained(RunFolder(name))
    numbered = place.name.isdecimal() and place.parent.name == "checkpoints"
    if numbered and is_file(place.parent.parent / "run.json"):
        return Trained(RunFolder(place.parent.parent), int(place.name))
    if not is_file(place / "config.json") and (checkpoint := open_checkpoint(name)):
        return checkpoint
    if is_file(place):
        raise InputError(f"{name} is a file; {_KINDS}")
    if in_bucket(name) and not place.exists():
        raise InputError(f"{name} does not exist; {_KINDS}")
    address, folder = str(place), fetched(place, _SMALL_FILES + tokenizers.FILES)
    if not os.path.isdir(folder):
        # A path under a folder that exists is more likely a slip than an id.
        if not is_hub_id(name) or ("/" in name and os.path.isdir(folder.parent)):
            raise InputError(f"{name} does not exist; {_KINDS}")
        folder = download(name, _SMALL_FILES + tokenizers.FILES)
        address = f"{name.partition('@')[0]}@{folder.name}"
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(f"{name} is a PEFT adapter; give its run, or a merged model")
        raise InputError(f"{name} has no run.json and no config.json; {_KINDS}")
    config, generation = (_json(folder / file, name) for file in _SMALL_FILES[:2])
    if text_only := config.get("model_type") == "gemma3":
        shared = ("eos_token_id", "quantization_config", "tie_word_embeddings")
        outer = {key: config[key] for key in shared if key in config}
        config = outer | (config.get("text_config") or {}) | {"model_type": "gemma3_text"}
    try:
        family, model = read_model(config)
    except InputError as error:
        raise InputError(f"{name} can't be used. In its config.json, {error}") from None
    origin = {"config": config, "generation_config": generation}
    return Pretrained(name, address, folder, family, model, origin, text_only)


def stop_tokens(source: Source) -> list[int]:
    """Those that end a sample, besides the tokenizer's own."""
    named = [part.get("eos_token_id") for part in source.origin.values()]
    ids = [token for one in named for token in (one if isinstance(one, list) else [one])]
    return [token for token in dict.fromkeys(ids) if isinstance(token, int)]


def _json(file: Path, name: str) -> dict[str, Any]:
    if file.is_file() and file.stat().st_size > limits.CONFIG:
        most = limits.CONFIG // limits.MIB
        raise InputError(f"{name}: {file.name} is past the limit of {most} MiB; fetch it again")
    try:
        return {**json.loads(file.read_bytes())} if file.exists() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{name}: {file.name} is not a JSON object ({error})") from None
