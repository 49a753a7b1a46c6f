"""Each step's figures, from the devices to the run folder and the terminal."""

import statistics
import time
from collections import deque
from typing import Any

import jax

from slicewise.report.terminal import Advance
from slicewise.report.training import step_remark
from slicewise.runs.metrics import MetricsWriter, NoMetrics, Row
from slicewise.spec.config import Config
from slicewise.spec.parameters import parameter_count
from slicewise.training.guard import Guard
from slicewise.training.noise import NoiseScale
from slicewise.training.program import Program


class StepLog:
    """Reads a step's figures only once the next is queued, so the devices never wait for it."""

    def __init__(
        self, program: Program, writer: MetricsWriter | NoMetrics, advance: Advance, guard: Guard
    ) -> None:
        self._program, self._writer, self._advance = program, writer, advance
        self._guard = guard
        self._running: deque[Row] = deque()
        self._speeds: deque[float] = deque(maxlen=21)
        self._noise, self._clock = NoiseScale(), time.perf_counter()

    def add(self, step: int, lr: float, metrics: dict[str, jax.Array]) -> None:
        for array in metrics.values():
            array.copy_to_host_async()
        self._running.append({"step": step, "loss": metrics["loss"], **metrics, "lr": lr})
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
        return row | self._program.utilization(_speed(row, config))

    def write(self, row: Row) -> None:
        self._writer.write(row)
        config = self._program.config
        self._speeds.append(_speed(row, config))
        self._advance(row["step"], step_remark(row, statistics.median(self._speeds), config))
        self._guard.see(row)


def _speed(row: Row, config: Config) -> float:
    return float(config.data.batch_size_at(row["step"]) * config.data.seq_len / row["step_seconds"])


def summarize(program: Program, step: int, rows: list[Row]) -> dict[str, Any]:
    """What `train` returns. Speed is the median step's, which no evaluation or save falls in."""
    config, last = program.config, rows[-1] if rows else {}
    speed = 1 / statistics.median(1 / _speed(row, config) for row in rows) if rows else None
    return {
        "steps": step,
        "parameters": parameter_count(config.model),
        "tokens": config.tokens_by(step),
        "loss": last.get("loss"),
        "eval_loss": last.get("eval_loss"),
        "tokens_per_second": speed,
        **program.utilization(speed),
    }
