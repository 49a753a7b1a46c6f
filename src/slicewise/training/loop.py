"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from slicewise.data.datasets import EvalSet, TrainSet
from slicewise.data.prefetch import prefetch
from slicewise.families.source import Source
from slicewise.inference.evaluation import evaluate
from slicewise.model.layer import Weights
from slicewise.parallel.mesh import batch_reader
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.metrics import MetricsWriter, NoMetrics, Row
from slicewise.spec.schedule import learning_rate
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training.log import StepLog
from slicewise.training.program import Program, step_bytes
from slicewise.training.signals import StopRequest


@dataclass(frozen=True)
class Trainer:
    program: Program
    base: Source | None  # of `model.load`, unless a checkpoint has taken its place
    train_set: TrainSet
    eval_set: EvalSet
    folder: RunFolder
    checkpoints: Checkpoints
    terminal: Terminal

    def run(self, stop: StopRequest) -> Weights:
        """Train from the newest checkpoint to the last step, the target loss or a signal."""
        config, done = self.program.config, self.checkpoints.latest
        take_step, outer_step = self._compile()
        memory = self.program.memory
        frozen = memory.read_frozen(self.base)
        state, examples = self._restore() if done else (memory.initial_state(self.base), 0)
        size, steps = config.data.batch_size, range(done + 1, config.steps + 1)
        firsts = range(examples, examples + size * len(steps), size)
        batches = prefetch(batch_reader(self.train_set.batch, self.program.batch), firsts)
        metrics = MetricsWriter(self.folder, done) if self.folder.leads else NoMetrics()
        with (
            stop,
            closing(self.checkpoints),
            closing(metrics),
            closing(batches),
            self.terminal.progress("Training", config.steps, done) as advance,
        ):
            jax.block_until_ready(state)
            log = StepLog(self.program, metrics, advance)
            for step, batch in zip(steps, batches, strict=True):
                lr = learning_rate(config.optim, step, config.steps)
                state, figures = take_step(state, frozen, batch, np.float32(lr))
                if outer_step and _due(step, config.diloco.sync_every):
                    state = outer_step(state)
                examples += size
                log.add(step, lr, figures)

                last, stopping = step == config.steps, stop.due(step)
                evaluating = last or _due(step, config.eval.every)
                saving = last or stopping or _due(step, config.checkpoint.every)
                if not (evaluating or saving):
                    continue
                row = log.wait()
                if evaluating:
                    row["eval_loss"] = self._evaluate(memory.model_weights(state, frozen), step)
                log.write(row)
                if saving or self.reached_target(row):
                    metrics.sync()
                    with self._timed("save", step=step):
                        self.checkpoints.save(step, *memory.to_stored(state), examples)
                if stopping or self.reached_target(row):
                    break
        return memory.model_weights(state, frozen)

    def reached_target(self, row: Row) -> bool:
        target, loss = self.program.config.eval.target_loss, row.get("eval_loss")
        return target is not None and loss is not None and loss <= target

    def _compile(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled | None]:
        with self._timed("compile"), self.terminal.waiting("Compiling"):
            compiled, outer = self.program.compile(), self.program.compile_outer()
        remedy = "set compute.remat=full, raise optim.accumulate or use more devices"
        self.program.check_fits(step_bytes(compiled), "a step needs", remedy)
        return compiled, outer

    def _restore(self) -> tuple[Any, int]:
        with self._timed("restore", step=self.checkpoints.latest):
            saved = self.checkpoints.restore(self.checkpoints.latest, **self.program.memory.stored)
        return self.program.memory.from_stored(saved), saved["data"]["examples"]

    def _evaluate(self, weights: Weights, step: int) -> float:
        program, config = self.program, self.program.config
        rows = config.data.batch_size // config.optim.accumulate
        with self._timed("evaluation", step=step):
            loss: float = evaluate(
                weights, self.eval_set, rows, config.model, program.compute, program.mesh
            )["loss"]
        self.terminal.say(f"Step {step:,}: evaluation loss {loss:.4f}")
        return loss

    @contextmanager
    def _timed(self, event: str, **details: Any) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.folder.record(event, seconds=time.perf_counter() - started, **details)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
