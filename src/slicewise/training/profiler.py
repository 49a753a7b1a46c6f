"""A JAX profile of the steps that the `profile` section chooses."""

from dataclasses import dataclass
from typing import Any

import jax

from slicewise.runs.folder import RunFolder
from slicewise.spec.config import ProfileConfig


@dataclass
class Profiler:
    config: ProfileConfig
    folder: RunFolder
    _tracing: bool = False

    def before(self, step: int, state: Any) -> None:
        """The devices finish at both ends, so that the profile has these steps and no others."""
        first = self.config.start
        wanted = bool(self.folder.leads and first and first <= step < first + self.config.steps)
        if wanted != self._tracing:
            jax.block_until_ready(state)
            self.close()
            if wanted:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # which would slow the steps that it times
                jax.profiler.start_trace(
                    self.folder.tensorboard,
                    create_perfetto_trace=True,
                    profiler_options=options,
                )
                self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
