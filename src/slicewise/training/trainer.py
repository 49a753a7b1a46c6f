"""What the loop works with, and its pauses: loading, compiling, evaluating and rolling back."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from slicewise.data.batch import Batch
from slicewise.data.datasets import EvalSet, TrainSet
from slicewise.data.prefetch import prefetch
from slicewise.data.tokenizer import Tokenizer
from slicewise.families.source import Source
from slicewise.health.timeline import Timeline
from slicewise.inference.evaluation import evaluate, weighted
from slicewise.model.layer import Weights
from slicewise.parallel.backend import return_free_memory
from slicewise.parallel.hosts import gather, lost_touch
from slicewise.parallel.mesh import batch_reader
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.metrics import Row, recent_rows
from slicewise.spec.config import Config
from slicewise.spec.errors import Diverged
from slicewise.spec.parameters import parameter_count
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training.executables import Executables, start_compiling
from slicewise.training.program import Program, step_bytes


class Start(NamedTuple):
    done: int  # steps
    state: Any
    frozen: Weights
    passed_over: int  # examples that rollbacks have left out


@dataclass(frozen=True)
class Trainer:
    program: Program
    compiling: Future[Executables] | None  # none, if the run seemed to be complete
    base: Source | None  # of `model.load`, unless a checkpoint has taken its place
    tokenizer: Tokenizer
    train_set: TrainSet
    eval_set: EvalSet
    folder: RunFolder
    checkpoints: Checkpoints
    timeline: Timeline
    terminal: Terminal
    _rollbacks: Counter[int] = field(default_factory=Counter)  # to each checkpoint

    @property
    def config(self) -> Config:
        return self.program.config

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Under the watchdog and on the mesh, until the last save is whole."""
        with self.timeline.watchdog, jax.set_mesh(self.program.mesh):
            try:
                yield
            finally:
                if not lost_touch(sys.exception()):  # a save would wait for the host that has gone
                    self.checkpoints.wait()

    def load(self, first_example: int) -> Start:
        """The newest checkpoint, or a new state, with the data at `first_example` or later."""
        memory, done = self.program.memory, self.checkpoints.latest
        self.timeline.step = done
        with self.timeline.timed("restore" if done else "initialize"):
            frozen = memory.read_frozen(self.base)
            if done:
                saved = self.checkpoints.restore(done, **memory.stored)
                state, examples = memory.from_stored(saved), saved["data"]["examples"]
            else:
                state, examples = memory.initial_state(self.base), 0
            passed_over = max(examples, first_example) - self.config.data.examples_by(done)
            return Start(done, jax.block_until_ready(state), frozen, passed_over)

    def compiled(self) -> Executables:
        """The event's `seconds` are those in which the run had nothing else to do."""
        with self.timeline.timed("compile") as event, self.terminal.waiting("Compiling"):
            compiled = (self.compiling or start_compiling(self.program)).result()
            event["compiler_seconds"] = compiled.seconds
        return_free_memory()
        needed = max(map(step_bytes, compiled.steps.values()))
        remedy = "set compute.remat=full, raise optim.accumulate or use more devices"
        self.program.check_fits(needed, "a step needs", remedy)
        return compiled

    def batches(self, steps: range, passed_over: int) -> Generator[Batch[jax.Array], None, None]:
        data, read = self.config.data, self.train_set.batch
        readers = {size: batch_reader(read, self.program.at(size).batch) for _, size in data.ramp}

        def batch_at(step: int) -> Batch[jax.Array]:
            return readers[data.batch_size_at(step)](passed_over + data.examples_by(step - 1))

        return prefetch(batch_at, steps, waiting=self.timeline.waiting_for_data)

    def evaluate(self, weights: Weights) -> Row:
        """What an evaluation adds to its step's row."""
        program, config, timeline = self.program, self.config, self.timeline
        with timeline.timed("evaluation"):
            scores = evaluate(
                weights,
                self.eval_set,
                config.data.batch_size // config.optim.accumulate,
                config.model,
                program.compute,
                program.mesh,
                advance=lambda *_: timeline.watchdog.feed("a batch of an evaluation"),
            )
        loss, sources = scores["loss"], scores["sources"]
        self.terminal.say(f"Step {timeline.step:,}: evaluation loss {loss:.4f}")
        bits = weighted(sources, "bits_per_byte", self.eval_set.shares)
        row = {"eval_loss": loss, "eval_bits_per_byte": bits}
        return row | {"eval_sources": sources} if len(sources) > 1 else row

    def loss_to_beat(self) -> float:
        """An evaluation below this is saved. A model that sees its data once does not overfit."""
        config, best = self.config, self.checkpoints.best()
        epochs = self.train_set.epochs(config.data.examples_by(config.steps))
        if not (config.checkpoint.best and (config.model.load or max(epochs) > 1)):
            return -math.inf
        return best[1] if best else math.inf

    def roll_back(self, spike: int) -> None:
        """After this, `load` gives the checkpoint to go on from."""
        with self.timeline.timed("rollback", spike=spike):
            self.checkpoints.wait()
        back = self.checkpoints.latest
        if self._rollbacks[back] == self.config.faults.bad_steps:
            raise Diverged(f"step {spike} spiked, after {self._rollbacks[back]} rollbacks")
        self._rollbacks[back] += 1
        self.terminal.say(f"Step {spike:,} spiked; back to step {back:,}, with the data after it")

    def result(self) -> dict[str, Any]:
        """The run as of its newest checkpoint. Host 0 has the log, and tells the others."""
        config, step = self.config, self.checkpoints.latest
        rows = recent_rows(self.folder.metrics, step) if self.folder.leads else []
        last = rows[-1] if rows else {}
        # The median step has no evaluation or save in it.
        paces = [row["step_seconds"] / config.tokens_at(row["step"]) for row in rows]
        speed = 1 / statistics.median(paces) if rows else None
        status = "finished" if step >= config.steps else "interrupted"
        best, best_loss = self.checkpoints.best() or (None, None)
        own = {
            "steps": step,
            "parameters": parameter_count(config.model),
            "tokens": config.tokens_by(step),
            "loss": last.get("loss"),
            "eval_loss": last.get("eval_loss"),
            "best_step": best,
            "best_eval_loss": best_loss,
            "tokens_per_second": speed,
            **self.program.utilization(speed),
            "status": "reached_target" if config.eval.reached(last.get("eval_loss")) else status,
            "dir": str(self.folder.path),
        }
        return gather(own)[0]
