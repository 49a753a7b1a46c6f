"""What happens around the loop's steps: evaluating, saving and profiling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import jax

from slicewise.inference.evaluation import evaluate, weighted
from slicewise.model.layer import Weights
from slicewise.parallel.hosts import gather
from slicewise.runs.checkpoints import CheckpointInfo
from slicewise.runs.metrics import Row, finite
from slicewise.spec.errors import InputError
from slicewise.spec.objective import ObjectiveFailed
from slicewise.spec.objectives import class_of
from slicewise.training.context import Run
from slicewise.training.feed import BatchFeed
from slicewise.training.guard import Guard
from slicewise.training.held_out import objective_scores
from slicewise.training.objective import Frozen
from slicewise.training.state import model_weights, to_checkpoint
from slicewise.training.tasks import in_words
from slicewise.training.votes import Votes


def every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


@dataclass
class Pause:
    """A step that has finished on all hosts, with no other queued."""

    step: int
    state: Any
    frozen: Frozen
    row: Row  # of metrics.jsonl
    stop: bool = False


class Callback:
    """Every host makes every call, and must give the same answers."""

    def before_step(self, step: int, state: Any, *inputs: Any) -> None:
        """With the arguments of `train_step`."""

    def is_due(self, step: int) -> bool:
        """Whether to pause after this step, which has just been queued."""
        return False

    def at_pause(self, pause: Pause) -> None:
        """At every pause, whichever callback asked for it."""

    def before_failing(self, pause: Pause) -> None:
        """With the last step, when the objective can't go on. Its row is empty."""


@dataclass
class Evaluation(Callback):
    """The loss on the evaluation data is the plain cross-entropy, unless that is whole rows."""

    run: Run
    batches: BatchFeed

    def is_due(self, step: int) -> bool:
        return step == self.run.phase[-1] or every(self.run.config.eval.every, step)

    def at_pause(self, pause: Pause) -> None:
        if self.is_due(pause.step):
            with self.run.timeline.timed("evaluation"):
                pause.row |= self._scores(pause.state, pause.frozen)
            self._say(pause.step, pause.row)

    def before_training(self, state: Any, frozen: Frozen) -> None:
        """Of a loaded model. metrics.jsonl has no step 0, so the event has the scores."""
        with self.run.timeline.timed("evaluation") as event:
            try:
                scores = finite(self._scores(state, frozen))
            except ObjectiveFailed as error:
                raise InputError(str(error)) from None
            event |= {"loss": scores["eval_loss"], **scores}
        if scores["eval_loss"] is not None:
            self._say(0, scores)

    def _scores(self, state: Any, frozen: Frozen) -> Row:
        run, program = self.run, self.run.program
        weights = model_weights(program, state, frozen)
        row: Row = {"eval_loss": None, "eval_bits_per_byte": None}
        if not class_of(program.config, "records"):
            row |= self._cross_entropy(weights)
        own: dict[str, float] = {}
        if of_batches := getattr(self.batches.source, "evaluate", None):
            own |= of_batches(run.model(weights))
        if program.objective.evaluate:
            own |= program.objective.evaluate(run.model(weights), program.config)
        if row["eval_loss"] is None and "loss" not in own:
            own |= objective_scores(run, self.batches.source, state, frozen)
        if own:
            row |= gather({f"eval_{name}": float(x) for name, x in own.items()})[0]
        if run.tasks:
            row |= gather(run.tasks.scores(run, run.model(weights)))[0]
        return row

    def _cross_entropy(self, weights: Weights) -> Row:
        run, program, config = self.run, self.run.program, self.run.program.config
        scores = evaluate(
            weights,
            run.eval_set,
            config.data.batch_size // config.optim.accumulate,
            config.model,
            program.compute,
            program.mesh,
            advance=lambda *_: run.timeline.watchdog.feed("a batch of an evaluation"),
        )
        bits = weighted(scores["sources"], "bits_per_byte", run.eval_set.shares)
        row = {"eval_loss": scores["loss"], "eval_bits_per_byte": bits}
        if len(scores["sources"]) > 1:
            row["eval_sources"] = scores["sources"]
        return row

    def _say(self, step: int, row: Row) -> None:
        text = f"Step {step:,}: evaluation loss {row['eval_loss']:.4f}"
        if (reward := row.get("eval_reward")) is not None:
            text = f"Step {step:,}: held-out reward {reward:.4f}"
        accuracy = row.get("eval_reward_accuracy")
        if accuracy or (step and accuracy is not None):  # at first, all pairs may tie
            text += f", reward accuracy {accuracy:.1%}"
        sources = row.get("eval_sources", {}).items()
        each = [f"{PurePath(name).name} {one['loss'] or math.nan:.4f}" for name, one in sources]
        self.run.terminal.say(f"{text} ({', '.join(each)})" if 0 < len(each) <= 6 else text)
        if scores := in_words(row):
            self.run.terminal.say(f"Step {step:,}: {scores}")


class Saving(Callback):
    """On a schedule, at each new lowest evaluation loss, at the end of a phase, and at the run's
    end, which it also decides."""

    def __init__(
        self,
        run: Run,
        votes: Votes,
        guard: Guard,
        batches: BatchFeed,
        before: Sequence[Callable[[Pause], None]],
    ) -> None:
        self._run, self._votes, self._guard, self._batches = run, votes, guard, batches
        self._before, self._lowest = before, _loss_to_beat(run)
        self._pending = self._stopping = False  # each stays so until a save is done
        self.ended = False

    def is_due(self, step: int) -> bool:
        config, decided = self._run.config.checkpoint, self._votes.after(step)
        self._run.checkpoints.check()
        self._stopping |= bool(decided.stop)
        self._pending |= self._stopping or bool(decided.save)
        self._pending |= every(config.every, step) or every(config.keep_every, step)
        return self._pending

    def at_pause(self, pause: Pause) -> None:
        run, guard, step = self._run, self._guard, pause.step
        eval_loss = pause.row.get("eval_loss")
        ending = step == run.config.steps or run.config.eval.reached(eval_loss)
        blown_up = guard.trend.verdict(step, pause.row["eval_loss"]) if ending else None
        # After a step that was not finite, the state may be the cause. The next will tell.
        closes = ending or step == run.phase[-1]
        scheduled = closes or (self._pending and not guard.bad_steps)
        best = eval_loss is not None and eval_loss < self._lowest and not guard.bad_steps
        if best:
            self._lowest = pause.row["eval_loss"]
        if scheduled or best:
            info = guard.trend.checkpoint_info()._replace(
                end=closes and not blown_up,
                only_best=not scheduled,
                eval_loss=eval_loss,
                phase=run.phase.start - 1,
            )
            self._save(pause, info, last=scheduled and (ending or self._stopping))
        if blown_up:
            raise blown_up  # its weights are saved, and then set aside
        if scheduled:
            self._pending, pause.stop = False, ending or self._stopping
            self.ended = pause.stop
            self._votes.saved()

    def before_failing(self, pause: Pause) -> None:
        run, guard = self._run, self._guard
        run.checkpoints.wait()
        if run.checkpoints.latest < pause.step:
            self._save(
                pause, guard.trend.checkpoint_info()._replace(phase=run.phase.start - 1), True
            )

    def _save(self, pause: Pause, info: CheckpointInfo, last: bool) -> None:
        run, step = self._run, pause.step
        for action in self._before:
            action(pause)
        with run.timeline.timed("save"):
            items = to_checkpoint(run.program, pause.state)
            run.checkpoints.save(step, *items, self._batches.position(step), info, last)


def _loss_to_beat(run: Run) -> float:
    """An evaluation below this is saved. A model that sees its data once does not overfit."""
    config, best = run.config, run.checkpoints.best()
    if not (config.checkpoint.best and (config.model.load or max(run.data.epochs().values()) > 1)):
        return -math.inf
    return best[1] if best and best[0] in run.phase else math.inf


@dataclass
class Profiler(Callback):
    """A JAX profile of the steps that the `profile` section chooses."""

    run: Run
    _tracing: bool = False

    def before_step(self, step: int, state: Any, *inputs: Any) -> None:
        """The devices finish at both ends, so that the profile has these steps and no others."""
        first, count = self.run.config.profile.start, self.run.config.profile.steps
        wanted = bool(self.run.folder.leads and first and first <= step < first + count)
        if wanted != self._tracing:
            jax.block_until_ready(state)
            self.close()
            if wanted:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # which would slow the steps that it times
                jax.profiler.start_trace(
                    self.run.folder.tensorboard,
                    create_perfetto_trace=True,
                    profiler_options=options,
                )
                self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
