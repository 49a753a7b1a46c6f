"""What a start writes about its run before the first step: run.json, and the files beside it."""

import json
import platform
import uuid
from typing import Any

import jax

from slicewise.data.run_data import RunData
from slicewise.data.tokenizer import files_to_keep
from slicewise.intake.request import Request
from slicewise.runs import fork, plugins
from slicewise.spec.hardware import usable_cores
from slicewise.spec.parameters import parameter_count
from slicewise.training.base import keep_base
from slicewise.training.program import Program


def run_info(program: Program, data: RunData) -> dict[str, Any]:
    evaluation = data.mixtures.evaluation
    return {
        "parameters": parameter_count(program.config.model),
        "flops_per_token": program.flops_per_token,
        "flops_convention": program.config.run.flops_convention,
        "data_fingerprint": {
            "tokenizer": data.mixtures.sources.tokenizer.fingerprint,
            "train": data.mixtures.fingerprints()[0],
            "eval": evaluation.fingerprint if evaluation else None,
        },
        "phases": [_phase(program, data, mix.after) for mix in data.mixtures.all],
        "hardware": {
            "platform": program.device.platform,
            "device_kind": program.device.device_kind,
            "accelerator": program.accelerator.name if program.accelerator else None,
            "devices": program.mesh.size,
            "chips": program.chips,
            "hosts": jax.process_count(),
            "cores": len(usable_cores()),
            "slices": program.slices,
            "mesh": dict(program.mesh.shape),
        },
        "compute": program.compute.model_dump(exclude={"executable"}),
        "python": platform.python_version(),
    }


def describe(request: Request, info: dict[str, Any], data: RunData) -> None:
    """On host 0, with the folder locked. A branch also gets its parent's checkpoint."""
    previous, parent = request.previous, request.parent
    assert previous, "a request to train comes from resolve_run"
    folder, origin = previous.folder, request.origin or previous
    kept = previous.info if previous.has_steps else {}
    step = parent.step if parent else folder.latest_step
    own = {
        "id": kept.get("id") or uuid.uuid4().hex[:12],
        "fork": fork.describe_fork(parent) if parent else kept.get("fork"),
        "plugins": plugins.record(folder, request.config),
        "given": origin.given(request.typed),
        "given_at": request.marks,
        "replaced": origin.replaced(request.config, step) if request.resumes else [],
        "pins": request.pins(),
        "resumed": origin.resumed(step) if request.resumes else None,
    }
    files = files_to_keep(data.mixtures.sources.tokenizer, folder.path / "tokenizer")
    folder.describe(request.saved_config(), info | own, files)
    folder.replace("sources.json", json.dumps(data.mixtures.record()).encode())
    if request.config.lora.rank and not request.base_is_own:
        keep_base(request.base, folder)
    if parent:
        fork.copy_parent(parent, folder)


def _phase(program: Program, data: RunData, after: int) -> dict[str, Any]:
    config, shares = data.config.at(after + 1), data.mixtures.at(after + 1).shares
    scaling = config.model.rope_scaling
    mixtures, evaluation = data.mixtures, data.mixtures.evaluation
    held = mixtures.fingerprints()[mixtures.all.index(data.yardstick(after + 1))]
    return {
        "after": after,
        "sources": dict(zip(data.names(shares), shares.values(), strict=True)),
        "batch_size": config.data.batch_size,
        "seq_len": config.data.seq_len,
        "rope_scaling": None if scaling.type == "none" else f"{scaling.type} x {scaling.factor:g}",
        "eval_fingerprint": evaluation.fingerprint if evaluation else f"held out of {held}",
        "flops_per_token": program.flops_for(config),
    }
