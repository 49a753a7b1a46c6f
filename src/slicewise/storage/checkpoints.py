"""Checkpoints, through Orbax: weights, optimizer and data position as separate items."""

from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from slicewise.spec.errors import RunError

VERSION = 1


class Checkpoints:
    """Orbax writes a step under another name and renames it when whole. It removes an old step
    only after that, so a kill at any moment leaves the newest whole one in place."""

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        """With no `keep`, the folder is only read."""
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    @property
    def latest(self) -> int:
        """The newest whole step, or 0."""
        return int(self._manager.latest_step() or 0)

    def save(self, step: int, weights: Any, optimizer: Any, examples: int) -> None:
        """Returns once the arrays are copied to the host. They are written in the background."""
        items = ocp.args.Composite(
            weights=ocp.args.PyTreeSave(weights),
            optimizer=ocp.args.PyTreeSave(optimizer),
            data=ocp.args.JsonSave({"version": VERSION, "examples": examples}),
        )
        self._manager.save(step, args=items, force=True)

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """A step's `data`, and of each named item what its `like` has, with its shardings."""
        items = {
            name: ocp.args.PyTreeRestore(
                tree,
                ocp.checkpoint_utils.construct_restore_args(tree),
                partial_restore=name == "weights",
            )
            for name, tree in like.items()
        }
        try:
            wanted = ocp.args.Composite(data=ocp.args.JsonRestore(), **items)
            return dict(self._manager.restore(step, args=wanted))
        except Exception as error:  # Orbax and TensorStore raise many kinds, and plain Exception
            raise RunError(
                f"the checkpoint {self._folder / str(step)} can't be read "
                f"({str(error).strip()[:200]}); move it away to use the one before"
            ) from error

    def close(self) -> None:
        """Wait until all is written."""
        self._manager.close()
