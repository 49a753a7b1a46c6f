"""Any MODEL as a folder that transformers loads, or a LoRA run as one that PEFT does."""

import json
import os
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from slicewise.data.chat import turn_end
from slicewise.data.progress import Progress
from slicewise.data.tokenizer import MODELS, HuggingFace, Tokenizer, load_tokenizer
from slicewise.data.tokenizer_export import exported_files
from slicewise.families import peft_reader
from slicewise.families.catalogue import differences, write_model
from slicewise.families.family import Family, Json
from slicewise.families.mtp import mtp_tensors
from slicewise.families.peft import peft_adapter
from slicewise.families.pretrained import Adapted, Pretrained
from slicewise.families.source import Source, Trained, open_source, stop_tokens
from slicewise.families.tensor_files import Planned, write_tensors
from slicewise.families.tower import Tower, open_tower
from slicewise.files.paths import files_in, in_bucket, locate
from slicewise.inference.export_draft import export_draft
from slicewise.inference.export_weights import converted, published_dtype, write_weights
from slicewise.inference.loading import check_base, read_adapters, weight_reader
from slicewise.model.weights import describe_weights
from slicewise.parallel.devices import start_devices
from slicewise.parallel.mesh import inference_mesh
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import precision_name
from slicewise.spec.low_bit import BITS
from slicewise.spec.parameters import parameter_count, parameter_table

_DTYPES = ("float32", "bfloat16", "float16")


def export(
    name: str, target: str, dtype: str | None, adapter: bool, shard_bytes: float, progress: Progress
) -> dict[str, Any]:
    if dtype and precision_name(dtype) not in _DTYPES:
        raise InputError(f"--dtype {dtype} should be one of {', '.join(_DTYPES)}")
    source = open_source(name)
    if adapter and not source.lora.rank:
        raise InputError(f"{name} has no adapters; --adapter is for a run with lora.rank")
    model = source.model
    if model.positions == "rope":
        model = model.model_copy(update={"max_positions": source.context})
    family, config = write_model(model, source.origin.get("config", {}))
    tokenizer = load_tokenizer(source.tokenizer).portable if source.tokenizer else None
    tokenizer_files = exported_files(tokenizer) if tokenizer else {}
    notes = _tokenizer_notes(family, tokenizer, tokenizer_files)
    with export_draft(target, is_folder=True) as folder:
        if adapter and isinstance(source, Trained):
            dtype = precision_name(dtype or source.dtype)
            files, notes = _write_adapter(source, family, dtype, folder)
        else:
            tower, on_tower = _tower_of(source, family)
            asked, dtype = bool(dtype), precision_name(dtype or published_dtype(source))
            files = write_weights(
                source, family, tower, dtype, asked, folder, shard_bytes, progress
            )
            files |= _settings(source, config | {"dtype": dtype, "torch_dtype": dtype}, tokenizer)
            notes += on_tower + _mtp_notes(source, family)
            if tower:
                files["config.json"] = tower.config(files["config.json"])
                tokenizer_files |= tower.processor_files()
        for file, content in files.items():
            (folder / file).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        for file, text in tokenizer_files.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(text)
        written = sorted(files_in(folder))
    about = {"family": family.model_type, "dtype": dtype, "parameters": parameter_count(model)}
    return {"dir": str(locate(target)), **about, "notes": notes, "files": written}


def _tokenizer_notes(
    family: Family, tokenizer: HuggingFace | None, files: dict[str, bytes]
) -> list[str]:
    if not tokenizer:
        return ["The model has no tokenizer, so none was written"]
    notes = []
    loads_as = str(tokenizer.settings.get("tokenizer_class"))
    if family.tokenizer_class and not loads_as.startswith(family.tokenizer_class):
        notes.append(
            f"AutoTokenizer takes {family.tokenizer_class} for any {family.model_type} model, "
            "which may split text otherwise; load this one with PreTrainedTokenizerFast"
        )
    if getattr(tokenizer.model.model, "byte_fallback", False) and MODELS[1] not in files:
        notes.append(
            f"llama.cpp splits text otherwise without this tokenizer's {MODELS[1]}, which the "
            "model did not come with; copy it into the folder before you convert that"
        )
    return notes


def _tower_of(source: Source, family: Family) -> tuple[Tower | None, list[str]]:
    """And a note on what becomes of it, if the model had one."""
    try:
        tower = open_tower(source)
        if tower and tower.model.family.model_type != family.model_type:
            raise InputError(f"the text model is no longer a {tower.model.family.model_type}")
    except InputError as error:
        if source.lora.rank:  # which can't do without its base
            raise
        return None, [f"The vision tower is left out, and this is the text model alone: {error}"]
    return tower, ["The vision tower is carried through unchanged"] if tower else []


def _mtp_notes(source: Source, family: Family) -> list[str]:
    if isinstance(source, Pretrained):
        left_out = source.has_mtp
    else:
        config = source.origin.get("config", {})
        had = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers")
        left_out = bool(source.model.mtp_layers or had) and not mtp_tensors(family, source.model)
    return ["The layers of multi-token prediction are left out"] * left_out


def _settings(source: Source, config: Json, tokenizer: Tokenizer | None) -> dict[str, Json]:
    """Token ids are always written, or transformers would take its family's usual ones."""
    starts, ends = [], stop_tokens(source)
    if tokenizer:
        turn = turn_end(tokenizer) if isinstance(source, Trained) else []
        starts, ends = tokenizer.start, list(dict.fromkeys(ends + tokenizer.end + turn))
    own: Json = {
        "bos_token_id": next(iter(starts), None),
        "eos_token_id": ends if ends[1:] else next(iter(ends), None),
        "pad_token_id": None,
    }
    config = own | config
    generation = {key: config[key] for key in own} | source.origin.get("generation_config", {})
    generation["eos_token_id"] = own["eos_token_id"]
    generation.pop("_from_model_config", None)
    return {"config.json": config, "generation_config.json": generation}


def _write_adapter(
    run: Trained, family: Family, dtype: str, folder: Path
) -> tuple[dict[str, Json], list[str]]:
    """And notes. Unless rows of a table have trained, this needs none of the base's weights."""
    mesh = inference_mesh(run.model, start_devices(1))
    named, notes = _checked_base(run)
    reader = cache(lambda: weight_reader(run, mesh))

    def merged_table(path: str) -> np.ndarray:
        like = describe_weights({path: parameter_table(run.model)[path]}, mesh)
        return np.asarray(reader()(like)[path])

    resized = bool(named and named.model.vocab_size < run.model.vocab_size)
    if resized:
        notes.append(f"Before PEFT loads it, call resize_token_embeddings({run.model.vocab_size})")
    if (kind := run.lora.base_dtype) in BITS:
        notes.append(f"It was trained on a base in {kind}; only a merged export gives its logits")
    if run.model.mtp_layers:
        notes.append("The adapters of multi-token prediction are left out")
    adapters, nested = jax.device_get(read_adapters(run, mesh)), "tower" in run.adapted
    config, arrays = peft_adapter(
        family, run.model, run.lora, adapters, merged_table, resized, nested
    )
    arrays = {name: converted(name, array, np.dtype(dtype)) for name, array in arrays.items()}
    planned = {name: Planned(x.shape, x.dtype, [x]) for name, x in arrays.items()}
    write_tensors(folder / peft_reader.WEIGHTS, planned)
    base, revision = str(run.model.load), ""
    if not os.path.isabs(base) and not in_bucket(base):
        base, _, revision = base.partition("@")
    config |= {"base_model_name_or_path": base, "revision": revision or None}
    return {peft_reader.CONFIG: config}, notes


def _checked_base(run: Trained) -> tuple[Source | None, list[str]]:
    """PEFT puts the adapter on its base as transformers loads that, and checks nothing."""
    try:
        base = run.named_base()
    except InputError:
        return None, []
    if locate(base.address).exists():
        check_base(run)
    if changed := differences(run.model, base.model, but=("max_positions", "vocab_size")):
        raise InputError(
            f"an adapter can't hold {', '.join(changed)}, which {run.name} has and its base has "
            "not; leave --adapter out, to export the merged model"
        )
    if isinstance(base, Pretrained) and not isinstance(base, Adapted):
        classes = base.outer.get("architectures") or ()
        return base, [f"Load the base as {name}, with its tower" for name in classes]
    name = shlex.quote(base.address if isinstance(base, Trained) else base.name)
    return base, [f"PEFT needs the base as this writes it: slicewise export {name} DIR"]
