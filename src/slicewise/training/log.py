"""Each step's figures, from the devices to the run folder and the terminal."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

import jax

from slicewise.report.terminal import Advance
from slicewise.runs.metrics import MetricsWriter, Row
from slicewise.training.noise import NoiseScale
from slicewise.training.program import Program
from slicewise.training.report import step_remark
from slicewise.training.trainer import Trainer


@contextmanager
def step_log(trainer: Trainer, done: int, see: Callable[[Row], None]) -> Iterator["StepLog"]:
    """For the steps after `done`. `see` is shown each row once it is written, on every host."""
    folder = trainer.folder
    with (
        closing(MetricsWriter(folder, done)) if folder.leads else nullcontext() as writer,
        trainer.terminal.progress("Training", trainer.config.steps, done) as advance,
    ):
        yield StepLog(trainer.program, writer, advance, see)


class StepLog:
    """Reads a step's figures only once the next is queued, so the devices never wait for it."""

    def __init__(
        self,
        program: Program,
        writer: MetricsWriter | None,
        advance: Advance,
        see: Callable[[Row], None],
    ) -> None:
        self._program, self._writer, self._advance, self._see = program, writer, advance, see
        self._running: deque[Row] = deque()
        self._speeds: deque[float] = deque(maxlen=21)
        self._noise, self._clock = NoiseScale(), time.perf_counter()

    def add(self, step: int, lr: float, figures: dict[str, jax.Array]) -> None:
        for array in figures.values():
            array.copy_to_host_async()
        self._running.append({"step": step, "loss": figures["loss"], **figures, "lr": lr})
        if len(self._running) > 1:
            self.write(self.wait())

    def wait(self) -> Row:
        """The row of the oldest running step, once it is done."""
        row = self._running.popleft()
        row |= {key: float(value) for key, value in row.items() if isinstance(value, jax.Array)}
        now, config = time.perf_counter(), self._program.config
        seconds, self._clock = now - self._clock, now
        row |= {"tokens": config.tokens_by(row["step"]), "step_seconds": seconds}
        if config.optim.noise_scale:
            row["noise_scale"] = self._noise.add(row["grad_variance"], row["grad_signal"])
        self._speeds.append(config.tokens_at(row["step"]) / seconds)
        return row | self._program.utilization(self._speeds[-1])

    def write(self, row: Row) -> None:
        if self._writer:
            self._writer.write(row)
        speed = statistics.median(self._speeds)
        self._advance(row["step"], step_remark(row, speed, self._program.config))
        self._see(row)

    def sync(self) -> None:
        if self._writer:
            self._writer.sync()
