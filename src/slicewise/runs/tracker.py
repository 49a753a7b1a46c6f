"""A run's metrics, sent to Weights & Biases as well."""

import os
from typing import Any

from slicewise.runs.folder import RunFolder
from slicewise.spec.errors import RunError, import_extra


def import_wandb() -> Any:
    return import_extra("wandb", "wandb", "run.wandb")


def open_tracker(folder: RunFolder) -> Any:
    """A run keeps its id, and so its page, over resumes. W&B's own variables set all else."""
    if not (config := folder.config()).run.wandb:
        return None
    wandb, (entity, _, project) = import_wandb(), config.run.wandb.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            id=folder.info()["id"],
            resume="allow",
            name=os.getenv("WANDB_NAME") or folder.path.name,
            dir=os.getenv("WANDB_DIR") or folder.metrics.parent,
            config=config.model_dump(mode="json"),
            settings={"console": "off", "quiet": True},
        )
    except wandb.Error as error:
        raise RunError(
            f"run.wandb={config.run.wandb}: {error}; run wandb login, or set WANDB_MODE=offline"
        ) from None
    # W&B's own count can't go back, as ours does after a failure.
    run.define_metric("*", step_metric="step")
    return run
