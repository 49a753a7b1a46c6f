"""The training loop."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from slicewise.data.batch import Batch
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
from slicewise.training.executables import Executables, start_compiling
from slicewise.training.log import StepLog
from slicewise.training.profiler import Profiler
from slicewise.training.program import Program, step_bytes
from slicewise.training.signals import StopRequest
from slicewise.training.step import Controls


@dataclass(frozen=True)
class Trainer:
    program: Program
    compiling: Future[Executables] | None  # none, if the run seemed to be complete
    base: Source | None  # of `model.load`, unless a checkpoint has taken its place
    train_set: TrainSet
    eval_set: EvalSet
    folder: RunFolder
    checkpoints: Checkpoints
    terminal: Terminal

    def run(self, stop: StopRequest) -> Weights:
        """Train from the newest checkpoint to the last step, the target loss or a signal."""
        config, done = self.program.config, self.checkpoints.latest
        memory, steps = self.program.memory, range(done + 1, config.steps + 1)
        with self._timed("restore" if done else "initialize", step=done):
            frozen = memory.read_frozen(self.base)
            state, examples = self._restore() if done else (memory.initial_state(self.base), 0)
            jax.block_until_ready(state)
        compiled, batches = self._compiled(done), self._batches(steps, examples)
        profiler = Profiler(
            config.profile, str(self.folder.tensorboard) if self.folder.leads else None
        )
        metrics = MetricsWriter(self.folder, done) if self.folder.leads else NoMetrics()
        with (
            stop,
            closing(self.checkpoints),
            closing(metrics),
            closing(batches),
            closing(profiler),
            self.terminal.progress("Training", config.steps, done) as advance,
        ):
            log = StepLog(self.program, metrics, advance)
            for step, batch in zip(steps, batches, strict=True):
                lr = learning_rate(config.optim, step, config.steps)
                profiler.before(step, state)
                take_step = compiled.steps[len(batch.tokens)]
                state, figures = take_step(state, frozen, batch, Controls(lr).as_arguments())
                if compiled.outer and _due(step, config.diloco.sync_every):
                    state = compiled.outer(state)
                examples += len(batch.tokens)
                log.add(step, lr, figures)
                self.checkpoints.check()

                last, stopping = step == config.steps, stop.due(step)
                evaluating = last or _due(step, config.eval.every)
                saving = last or stopping or _due(step, config.checkpoint.every)
                saving = saving or _due(step, config.checkpoint.keep_every)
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

    def _compiled(self, step: int) -> Executables:
        """The event's `seconds` are those in which the run had nothing else to do."""
        with self._timed("compile", step=step) as event, self.terminal.waiting("Compiling"):
            compiled = (self.compiling or start_compiling(self.program)).result()
            event["compiler_seconds"] = compiled.seconds
        remedy = "set compute.remat=full, raise optim.accumulate or use more devices"
        self.program.check_fits(
            max(map(step_bytes, compiled.steps.values())), "a step needs", remedy
        )
        return compiled

    def _batches(self, steps: range, examples: int) -> Generator[Batch[jax.Array], None, None]:
        data, read = self.program.config.data, self.train_set.batch
        readers = {size: batch_reader(read, self.program.at(size).batch) for _, size in data.ramp}
        first = examples - data.examples_by(steps.start - 1)
        return prefetch(
            lambda step: readers[data.batch_size_at(step)](first + data.examples_by(step - 1)),
            steps,
        )

    def _restore(self) -> tuple[Any, int]:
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
    def _timed(self, event: str, **details: Any) -> Iterator[dict[str, Any]]:
        started = time.perf_counter()
        yield details
        self.folder.record(event, seconds=time.perf_counter() - started, **details)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
