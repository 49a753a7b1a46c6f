"""A study's job scripts. What only the user knows, such as GPUs and time, they give to sbatch."""

import os
import shlex
from collections.abc import Sequence

from slicewise.planning.slurm import change_folder, directives
from slicewise.report.outputs import JOB_SCRIPT, study_output
from slicewise.runs.folder import RunFolder

_FIND_FOLDER = r"""
# A copy of the folder works on itself. Slurm runs this from its spool, but knows where it lay.
script=$(scontrol show job "$SLURM_JOB_ID" 2>/dev/null | sed -n 's/^ *Command=//p' | head -n 1)
folder=$(cd "$(dirname "${script:-$0}")" && pwd)"""


class JobScript:
    """Its lines find the study's folder, which has the file `marker`, in `$folder`."""

    def __init__(self, folder: RunFolder, name: str, marker: str) -> None:
        self._folder, self._name, self._marker = folder, name, marker
        self._file = study_output(folder, f"{name}.sbatch", JOB_SCRIPT)

    def write(self, options: Sequence[str], *lines: str) -> str:
        """Returns the command that submits it."""
        script = [
            "#!/bin/bash",
            *directives(self._name, options),
            _FIND_FOLDER,
            f'[ -f "$folder/{self._marker}" ] || folder={shlex.quote(str(self._folder.path))}',
            change_folder(),
            *lines,
        ]
        self._file.write("\n".join(script) + "\n")
        path = os.path.join(os.path.expanduser(self._folder.name), f"{self._name}.sbatch")
        return shlex.join(["sbatch", path])
