import json
import math
import tracemalloc
from pathlib import Path

import pytest

from slicewise.runs.folder import RunFolder
from slicewise.runs.history import read_history


def row(step, **metrics):
    return {"step": step, "tokens": 10 * step, "step_seconds": 0.5, "loss": 1 / step} | metrics


def folder_with(rows):
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    return RunFolder("run")


def curves(history):
    return {name: list(zip(*curve, strict=True)) for name, curve in history.metrics.items()}


def test_a_metric_has_the_steps_that_logged_it_and_its_evaluation_follows_it():
    rows = [row(1, kl=0.5, lr=1), row(2, accuracy=1, kl=-1), row(3, kl=0, eval_accuracy=0.25)]
    assert list(curves(read_history(folder_with(rows))).items()) == [
        ("accuracy", [(20, 1)]),
        ("eval_accuracy", [(30, 0.25)]),
        ("kl", [(10, 0.5), (20, -1), (30, 0)]),
    ]


@pytest.mark.parametrize("value", [None, "1", True, [1], {"a": 1}, math.nan, -math.inf, 10**400])
def test_a_value_that_is_not_a_finite_number_is_left_out_and_its_row_is_not(value):
    history = read_history(folder_with([row(1, kl=value, never=value), row(2, kl=3)]))
    assert curves(history) == {"kl": [(20, 3)]}
    assert history.steps.tolist() == [1, 2] and not history.skipped_lines


def test_a_steps_later_row_replaces_its_earlier_one_and_a_damaged_row_is_counted():
    rows = [row(1, kl=1), row(3, kl=9), row(2, kl=9), {"step": 4, "kl": 9}, [], row(2, kl=2)]
    history = read_history(folder_with([*rows, row(3, loss=7)]))
    assert curves(history) == {"kl": [(10, 1), (20, 2)]}
    assert history.losses.tolist() == [1, 0.5, 7] and history.skipped_lines == 2


def test_a_long_history_is_read_in_a_few_bytes_for_each_number():
    steps, metrics = 10_000, {f"metric {n}": n / 7 for n in range(10)}
    folder = folder_with(row(step, **metrics) for step in range(1, steps + 1))
    tracemalloc.start()
    try:
        history = read_history(folder)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    numbers = steps * (5 + len(history.metrics))
    assert len(history.metrics) == 10
    assert kept < 10 * numbers and peak < 24 * numbers  # a Python float in a list takes 32
