"""The training loop."""

import sys
from collections import Counter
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
from slicewise.parallel.backend import return_free_memory
from slicewise.parallel.hosts import gather, lost_touch
from slicewise.parallel.mesh import batch_reader
from slicewise.report.terminal import Terminal
from slicewise.runs.folder import RunFolder
from slicewise.runs.metrics import MetricsWriter, NoMetrics, Row, recent_rows
from slicewise.spec.errors import Diverged
from slicewise.spec.schedule import learning_rate
from slicewise.storage.checkpoints import Checkpoints
from slicewise.training.corruption import compare_replicas, replayed
from slicewise.training.executables import Executables, start_compiling
from slicewise.training.guard import Guard, Spike, history
from slicewise.training.log import StepLog
from slicewise.training.profiler import Profiler
from slicewise.training.program import Program, step_bytes
from slicewise.training.signals import StopRequest
from slicewise.training.step import Controls
from slicewise.training.stragglers import Stragglers
from slicewise.training.timeline import Timeline
from slicewise.training.votes import Votes

_CHECKSUM_EVERY = 1000


@dataclass(frozen=True)
class Trainer:
    program: Program
    compiling: Future[Executables] | None  # none, if the run seemed to be complete
    base: Source | None  # of `model.load`, unless a checkpoint has taken its place
    train_set: TrainSet
    eval_set: EvalSet
    folder: RunFolder
    checkpoints: Checkpoints
    timeline: Timeline
    terminal: Terminal

    def run(self, stop: StopRequest) -> Weights:
        """Train from the newest checkpoint to the last step, the target loss or a signal."""
        config, past_spike, rollbacks = self.program.config, 0, Counter[int]()
        with self.timeline.watchdog, self._finishing_saves():
            while True:
                done, state, frozen, examples = self._load()
                examples = max(examples, past_spike)
                try:
                    state = self._take_steps(done, state, frozen, examples, stop)
                    return self.program.memory.model_weights(state, frozen)
                except Spike as spike:
                    used = config.data.examples_by(spike.step) - config.data.examples_by(done)
                    past_spike = examples + used
                    self._roll_back(spike.step, rollbacks)

    def _take_steps(
        self, done: int, state: Any, frozen: Weights, examples: int, stop: StopRequest
    ) -> Any:
        program, config, timeline = self.program, self.program.config, self.timeline
        steps, compiled = range(done + 1, config.steps + 1), self._compiled()
        batches, guard = self._batches(steps, examples), self._guard(done)
        profiler = Profiler(
            config.profile, str(self.folder.tensorboard) if self.folder.leads else None
        )
        metrics = MetricsWriter(self.folder, done) if self.folder.leads else NoMetrics()
        votes = Votes(program.mesh, stop, config.checkpoint.seconds, timeline)
        stragglers = Stragglers(program.mesh.local_devices, timeline, self.terminal)
        with (
            stop,
            closing(metrics),
            closing(batches),
            closing(profiler),
            self.terminal.progress("Training", config.steps, done) as advance,
        ):
            log, saving, stopping = StepLog(program, metrics, advance, guard), False, False
            timeline.begin_steps()
            for step, batch in zip(steps, batches, strict=True):
                lr = learning_rate(config.optim, step, config.steps)
                inputs = (frozen, batch, Controls(lr, *guard.limits(step)).as_arguments())
                profiler.before(step, state)
                take_step = compiled.steps[len(batch.tokens)]
                if _due(step, config.faults.replay_every):
                    state, figures = replayed(take_step, state, inputs, step, timeline)
                else:
                    state, figures = take_step(state, *inputs)
                if compiled.outer and _due(step, config.diloco.sync_every):
                    state = compiled.outer(state)
                examples += len(batch.tokens)
                log.add(step, lr, figures)
                timeline.stepped(step, figures)
                self.checkpoints.check()

                wishes, last = votes.decide(step), step == config.steps
                stopping |= bool(wishes.stop)
                saving |= stopping or bool(wishes.save) or _due(step, config.checkpoint.every)
                saving |= _due(step, config.checkpoint.keep_every)
                evaluating = last or _due(step, config.eval.every)
                verifying = _due(step, self._checksum_every)
                if not (evaluating or saving or verifying or wishes.roll_call):
                    continue
                row = log.wait()
                if evaluating:
                    row["eval_loss"] = self._evaluate(program.memory.model_weights(state, frozen))
                log.write(row)
                ending = last or self.reached_target(row)
                if wishes.roll_call:
                    stragglers.roll_call()
                if self._checksum_every and (verifying or saving or ending):
                    compare_replicas(state, step, timeline)
                # After a step that was not finite, the state may be the cause. The next will tell.
                if ending or (saving and not guard.bad_steps):
                    with timeline.timed("save"):
                        metrics.sync()
                        self.checkpoints.save(step, *program.memory.to_stored(state), examples)
                    saving = False
                    if not wishes.save:
                        votes.restart_clock()
                    if ending or stopping:
                        break
        return state

    def reached_target(self, row: Row) -> bool:
        target, loss = self.program.config.eval.target_loss, row.get("eval_loss")
        return target is not None and loss is not None and loss <= target

    @contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        try:
            yield
        finally:
            if not lost_touch(sys.exception()):  # a save would wait for the host that has gone
                self.checkpoints.wait()

    @property
    def _checksum_every(self) -> int:
        every = self.program.config.faults.checksum_every
        return _CHECKSUM_EVERY * (jax.process_count() > 1) if every is None else every

    def _compiled(self) -> Executables:
        """The event's `seconds` are those in which the run had nothing else to do."""
        with self.timeline.timed("compile") as event, self.terminal.waiting("Compiling"):
            compiled = (self.compiling or start_compiling(self.program)).result()
            event["compiler_seconds"] = compiled.seconds
        return_free_memory()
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
            waiting=self.timeline.waiting_for_data,
        )

    def _load(self) -> tuple[int, Any, Weights, int]:
        """The newest checkpoint's step, state, frozen weights and count of examples."""
        memory, done = self.program.memory, self.checkpoints.latest
        self.timeline.step = done
        with self.timeline.timed("restore" if done else "initialize"):
            frozen = memory.read_frozen(self.base)
            state, examples = self._restore() if done else (memory.initial_state(self.base), 0)
            return done, jax.block_until_ready(state), frozen, examples

    def _restore(self) -> tuple[Any, int]:
        saved = self.checkpoints.restore(self.checkpoints.latest, **self.program.memory.stored)
        return self.program.memory.from_stored(saved), saved["data"]["examples"]

    def _guard(self, done: int) -> Guard:
        faults = self.program.config.faults
        wanted = self.folder.leads and faults.spikes != "ignore"
        before = history(recent_rows(self.folder.metrics, done)) if wanted else []
        return Guard(faults, gather(before)[0], self.terminal)

    def _roll_back(self, step: int, rollbacks: Counter[int]) -> None:
        with self.timeline.timed("rollback", spike=step):
            self.checkpoints.wait()
        back = self.checkpoints.latest
        rollbacks[back] += 1
        if rollbacks[back] > self.program.config.faults.bad_steps:
            raise Diverged(f"step {step} spiked, after {rollbacks[back] - 1} rollbacks")
        self.terminal.say(f"Step {step:,} spiked; back to step {back:,}, with the data after it")

    def _evaluate(self, weights: Weights) -> float:
        program, config, timeline = self.program, self.program.config, self.timeline
        rows = config.data.batch_size // config.optim.accumulate
        with timeline.timed("evaluation"):
            loss: float = evaluate(
                weights,
                self.eval_set,
                rows,
                config.model,
                program.compute,
                program.mesh,
                advance=lambda *_: timeline.watchdog.feed("a batch of an evaluation"),
            )["loss"]
        self.terminal.say(f"Step {timeline.step:,}: evaluation loss {loss:.4f}")
        return loss


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
