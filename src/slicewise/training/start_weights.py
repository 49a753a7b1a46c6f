"""The weights that a run began with, kept in its folder for an objective that has them frozen."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np

from slicewise.families.source import Source, identity, open_source
from slicewise.files.paths import remove_folder, writing
from slicewise.inference.loading import read_weights
from slicewise.inference.parts import Like, Reader
from slicewise.intake.resolve import is_bfloat16
from slicewise.model.layer import Weights
from slicewise.parallel.hosts import gather, together
from slicewise.parallel.sharding import described
from slicewise.runs.folder import RunFolder
from slicewise.spec.config import CheckpointConfig
from slicewise.spec.errors import InputError
from slicewise.spec.parameters import parameter_table
from slicewise.spec.stored import LARGE_ROLES
from slicewise.storage.checkpoints import Checkpoints
from slicewise.storage.restore import restore
from slicewise.storage.shards import with_dtype
from slicewise.training.context import Run
from slicewise.training.state import initial_state, stored_frozen, trained_weights

_STEP = 1  # of the one checkpoint that holds them


def kept_folder(run: Run) -> RunFolder:
    """Beside a LoRA run's base, which a branch copies too."""
    kept = RunFolder(run.folder.base.path / "start")
    kept.leads = run.folder.leads
    return kept


def keep_start(run: Run) -> None:
    """Every host calls this before the weights are first read. `model.load` may then change or
    go, and under LoRA needs no copy. A start with no steps behind it keeps nothing older."""
    program, kept = run.program, kept_folder(run)
    with together():
        if kept.leads and not run.checkpoints.latest:
            with writing(kept.path):
                remove_folder(kept.path)
    stored = stored_frozen(program) | stored_frozen(program, ahead=True)
    names = [name for name, one in program.frozen_sources.items() if not one and name in stored]
    if not names or gather(kept.leads and kept.latest_step)[0]:
        return
    source, table = _first_source(run), parameter_table(program.config.model)
    narrow = [path for path in table if table[path].role in LARGE_ROLES and is_bfloat16(source)]
    like = {
        path: with_dtype(leaf, jnp.bfloat16 if path in narrow else jnp.float32)
        for path, leaf in stored[names[0]].items()
    }
    if source:
        weights = read_weights(source, program.mesh, like=like)
    else:
        drawn = trained_weights(initial_state(program))
        weights = {path: drawn[path] for path in like}
    checkpoints = Checkpoints(kept, CheckpointConfig())
    no_optimizer = jnp.zeros(
        (), np.int32, device=described(program.mesh, (), (), np.int32).sharding
    )
    padded = {path: replace(like[path], array=x) for path, x in weights.items()}
    checkpoints.save(_STEP, padded, {"count": no_optimizer}, {}, last=True)
    checkpoints.wait()


def start_reader(run: Run) -> Reader:
    return partial(_read, kept_folder(run))


def _read(kept: RunFolder, like: Like) -> Weights:
    return dict(restore(kept.saved[_STEP], weights=like)["weights"])


def _first_source(run: Run) -> Source | None:
    """A run of an earlier release has no copy, and a user may have removed it."""
    if not (run.checkpoints.latest and run.config.model.load):
        return run.base
    name, recorded = str(run.config.model.load), run.folder.info()["base"].get("identity")
    try:
        with together():
            source = open_source(name)
            if recorded not in (None, identity(source)):
                raise InputError(f"{name} has other weights than it had")
    except InputError as error:
        raise InputError(
            f"the objective needs the weights that {run.folder.name} began with: {error}, and the "
            f"run's copy in {kept_folder(run).path} is gone; put either back"
        ) from None
    return source
