"""The training loop."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from slicewise.health.agenda import Agenda, every
from slicewise.health.corruption import compare_replicas, replayed
from slicewise.health.guard import Guard, Spike
from slicewise.health.signals import StopRequest
from slicewise.health.stragglers import Stragglers
from slicewise.model.layer import Weights
from slicewise.spec.schedule import learning_rate
from slicewise.training.log import step_log
from slicewise.training.profiler import Profiler
from slicewise.training.step import Controls
from slicewise.training.trainer import Start, Trainer


def train_to_end(trainer: Trainer, stop: StopRequest) -> Weights:
    """From the newest checkpoint to the last step, the target loss or a signal."""
    past_spike = 0  # the first example that is still to be used
    with trainer.watched():
        while True:
            start = trainer.load(past_spike)
            try:
                return _take_steps(trainer, start, stop)
            except Spike as spike:
                past_spike = start.passed_over + trainer.config.data.examples_by(spike.step)
                trainer.roll_back(spike.step)


def _take_steps(trainer: Trainer, start: Start, stop: StopRequest) -> Weights:
    config, memory, timeline = trainer.config, trainer.program.memory, trainer.timeline
    done, state, frozen, passed_over = start
    steps, compiled = range(done + 1, config.steps + 1), trainer.compiled()
    guard = Guard(config, trainer.folder, trainer.checkpoints, trainer.terminal)
    lowest = trainer.loss_to_beat()
    agenda = Agenda(config, trainer.program.mesh, stop, timeline)
    stragglers = Stragglers(trainer.program.mesh.local_devices, timeline, trainer.terminal)
    with (
        stop,
        step_log(trainer, done, guard.see) as log,
        closing(trainer.batches(steps, passed_over)) as batches,
        closing(Profiler(config.profile, trainer.folder)) as profiler,
    ):
        timeline.begin_steps()
        for step, batch in zip(steps, batches, strict=True):
            # Queue the step. Nothing here waits for the devices.
            lr = learning_rate(config.optim, step, config.steps)
            controls = Controls(lr, *guard.limits(step)).as_arguments()
            take_step: Callable[..., Any] = compiled.steps[len(batch.tokens)]
            if every(config.faults.replay_every, step):
                take_step = partial(replayed, take_step, step, timeline)
            profiler.before(step, state)
            state, figures = take_step(state, frozen, batch, controls)
            if compiled.outer and every(config.diloco.sync_every, step):
                state = compiled.outer(state)
            log.add(step, lr, figures)
            timeline.stepped(step, figures)
            trainer.checkpoints.check()

            # Now and then, all hosts pause after the same step.
            if not any(due := agenda.after(step)):
                continue
            row = log.wait()
            if due.evaluation:
                row |= trainer.evaluate(memory.model_weights(state, frozen))
            log.write(row)
            eval_loss = row.get("eval_loss")
            ending = step == config.steps or config.eval.reached(eval_loss)
            blown_up = guard.trend.verdict(step, row["eval_loss"]) if ending else None
            # After a step that was not finite, the state may be the cause. The next will tell.
            scheduled = ending or (due.save and not guard.bad_steps)
            if best := eval_loss is not None and eval_loss < lowest and not guard.bad_steps:
                lowest = row["eval_loss"]
            saving = scheduled or best
            if due.roll_call:
                stragglers.roll_call()
            if agenda.checksum_every and (due.checksum or saving):
                compare_replicas(state, step, timeline)
            if saving:
                examples = passed_over + config.data.examples_by(step)
                marks = guard.trend.marks()._replace(
                    end=ending and not blown_up, only_best=not scheduled, eval_loss=eval_loss
                )
                with timeline.timed("save"):
                    log.sync()
                    trainer.checkpoints.save(
                        step, *memory.to_stored(state), {"examples": examples}, marks
                    )
            if blown_up:
                raise blown_up  # its weights are saved, and then set aside
            if scheduled:
                agenda.saved()
                if ending or due.stop:
                    break
    return memory.model_weights(state, frozen)
