"""A run from its config to its result."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax

from slicewise.data.packing import Span
from slicewise.data.tokenizer import Bytes
from slicewise.intake.request import Request
from slicewise.model.layer import Weights
from slicewise.parallel.hosts import gather, lost_touch
from slicewise.parallel.joining import HostOptions
from slicewise.processes import Parent, StopRequest
from slicewise.report.terminal import Terminal, plural
from slicewise.runs.goodput import measure_goodput
from slicewise.runs.history import read_history
from slicewise.runs.mllog import write_mllog
from slicewise.spec.errors import Diverged, HostLost, Interrupted, RunError
from slicewise.spec.low_bit import BITS
from slicewise.spec.parameters import parameter_count
from slicewise.training import report
from slicewise.training.context import Run
from slicewise.training.loop import train_to_end
from slicewise.training.setup import set_up

_LARGEST_SAMPLED = 10**9  # parameters; a larger run has chips waiting to be given back


def train(
    request: Request,
    devices: int | None,
    terminal: Terminal,
    began: float,
    trial: StopRequest | None = None,
    *,
    make_page: Callable[[str], str] | None = None,
    host: HostOptions | None = None,
    parent: Parent | None = None,
) -> dict[str, Any]:
    """`began` is the time before JAX was imported. `make_page` gives a run folder's report.html.

    A sweep's `trial` has its own reasons to stop, and gets neither a page nor a sample, which can
    take longer than its steps.
    """
    parent = parent or Parent()
    stop, sample = trial or StopRequest(parent), None
    with _explained(), set_up(request, devices, terminal, began, host, parent) as run:
        folder, result = run.folder, run.result()
        if result["status"] == "interrupted":
            try:
                with run.tracker.sending(folder, lambda: stop.signal):
                    run, weights = _recording_failure(run, stop)
                    result = run.result()
                    ended = {"step": result["steps"], "time": time.time()}
                    try:
                        run.timeline.watchdog.stop()
                        if not (trial or stop.signal) and (sample := _sample(weights, run)):
                            folder.record("sample", **ended, **sample)
                    finally:
                        folder.record("stop", **ended, status=result["status"])
            finally:
                run.timeline.watchdog.stop()
                _write_reports(run, make_page)
        else:
            on = "raise run.steps" if result["status"] == "finished" else "lower the target"
            terminal.say(f"{folder.name} is complete, at step {result['steps']:,}; to go on, {on}")
        result |= _from_events(run)
    if stop.signal:
        raise Interrupted(stop.signal, result)
    report.show_result(result, run.config, terminal)
    if sample:
        terminal.say("\nSample", style="bold")
        terminal.say(sample["prompt"] + sample["text"])
    return result


def _recording_failure(run: Run, stop: StopRequest) -> tuple[Run, Weights]:
    try:
        with _explained(), jax.set_mesh(run.program.mesh):
            try:
                return train_to_end(run, stop)
            finally:
                if not lost_touch(sys.exception()):  # a save would wait for the host that has gone
                    run.checkpoints.wait()
    except Diverged as error:
        raise _after_divergence(run, error) from None
    except Exception as error:
        run.timeline.failed(error)
        raise


def _after_divergence(run: Run, error: Diverged) -> Diverged:
    """The next start must go on from weights that were good."""
    checkpoints, folder = run.checkpoints, run.folder
    # A step that was good stays so, even if this start failed at once, as on a broken chip.
    events = read_history(folder).events if folder.leads else []
    earlier = [event["good"] for event in events if "good" in event][-1:]
    aside = checkpoints.set_aside_after(max([checkpoints.good, *gather(earlier)[0]]))
    run.timeline.failed(error, good=(good := checkpoints.latest))
    kept = f"the last good checkpoint is step {good}" if good else "there is no good checkpoint"
    if aside:
        kept += f" ({plural(len(aside), 'later one')} set aside as checkpoints/STEP.diverged)"
    remedy = "lower optim.lr or raise optim.warmup_steps"
    if good:
        remedy += f", with run.dir={folder.name}"
    return Diverged(f"the run diverged: {error}, and {kept}; {remedy}", error.symptom)


@contextmanager
def _explained() -> Iterator[None]:
    """Errors whose cause is in the message and not in the stack, as a lack of memory or disk."""
    try:
        yield
    except HostLost:
        raise
    except Exception as error:
        if jax.distributed.is_initialized() and lost_touch(error):
            raise HostLost(f"lost touch with another host: {error}") from error
        if isinstance(error, jax.errors.JaxRuntimeError | OSError):
            raise RunError(f"the run failed: {error}") from error
        raise


def _from_events(run: Run) -> dict[str, Any]:
    """Where the time went, over all of the run's starts, and a loaded model's first evaluation."""
    events = read_history(run.folder).events if run.folder.leads else []
    found = measure_goodput(events)
    unknown = dict.fromkeys(("goodput", "wall_seconds", "failures", "suggested_checkpoint_seconds"))
    before = (one for one in reversed(events) if one["event"] == "evaluation" and not one["step"])
    first = next(before, {})
    initial = {"initial_eval_loss": first.get("loss")}
    if "eval_reward" in first:
        initial["initial_eval_reward"] = first["eval_reward"]
    return gather(initial | (found.summary if found else unknown))[0]


def _write_reports(run: Run, make_page: Callable[[str], str] | None) -> None:
    """However the run ended. Both can be made again, so a failure here fails no run."""
    folder = run.folder
    if folder.leads:
        try:
            if make_page:
                folder.replace("report.html", make_page(str(folder.path)).encode())
            if run.config.run.mllog:
                write_mllog(folder)
        except Exception as error:
            run.terminal.say(f"The report was not written: {error}")


def _sample(weights: Weights, run: Run) -> dict[str, Any] | None:
    """Continue the first few tokens of the evaluation data."""
    tokenizer, program, config = run.tokenizer, run.program, run.program.config
    small = parameter_count(config.model) <= _LARGEST_SAMPLED
    small &= config.lora.base_dtype not in BITS  # each token would widen all of its weights
    if config.data.is_synthetic or not (small and program.can_decode) or jax.process_count() > 1:
        return None
    if not isinstance(span := run.eval_set.spans[0], Span):
        return None  # the start of a chat is its template's
    start = span.window(span.pieces(0, 12)[0])[0][:-1].tolist()
    prompt = tokenizer.decode([token for token in start if token < tokenizer.size])
    length = 240 if isinstance(tokenizer, Bytes) else 64
    # So short a prompt is read a token at a time, which saves compiling a program for it.
    model = replace(run.model(weights), _prefill_tokens=1)
    sample = model.generate(start[-config.context :], max_tokens=length)
    return {"prompt": prompt, "text": sample["text"]}
