import math

import numpy as np
import pytest

from slicewise.runs.checkpoints import CheckpointInfo, kept_steps
from slicewise.spec.config import CheckpointConfig
from slicewise.spec.errors import Diverged
from slicewise.training.guard import Trend


def kept(good=9, keys=None, **special):
    infos = {
        step: CheckpointInfo(step - 1, **special.get(f"at{step}", {})) for step in range(1, 10)
    }
    return sorted(kept_steps(infos, CheckpointConfig(**{"keep": 2} | (keys or {})), good))


def test_the_newest_stay_with_each_end_and_milestone():
    assert kept(at2={"end": True}, at4={"milestone": True}) == [2, 4, 8, 9]


def test_the_best_stays_and_does_not_count_as_one_of_the_newest():
    losses = {"at3": {"eval_loss": 2.0}, "at8": {"eval_loss": 1.0, "only_best": True}}
    assert kept(**losses) == [7, 8, 9]
    assert kept(keys={"best": False}, **losses) == [7, 9]


def test_a_step_is_not_removed_for_one_that_may_be_bad():
    assert kept(good=8, keys={"keep": 1}) == [8, 9]
    assert kept(good=4) == [3, 4, 8, 9]


def test_the_lowest_training_loss_stays_while_the_newest_is_clearly_worse():
    assert kept(at3={"level": 2.0}, at9={"level": 2.5}) == [3, 8, 9]
    assert kept(at3={"level": 2.0}, at9={"level": 2.1}) == [8, 9]


def trend_of(losses, margin=1.0):
    trend = Trend(margin, math.log(257), CheckpointInfo(good=0), [])
    for step, loss in enumerate(losses, 1):
        trend.see(step, loss)
    return trend


def test_noise_a_long_spike_and_overfitting_are_no_blow_up():
    noisy = [0.2, *np.random.default_rng(0).lognormal(0.5, 0.5, 5000)]
    spiked = [2.0] * 100 + [9.0] * 200 + [2.0] * 100
    for losses in (noisy, spiked, np.linspace(5, 0.01, 400)):
        trend = trend_of(losses)
        assert not trend.verdict(len(losses), eval_loss=6.0)
        assert trend.good == len(losses)


def test_a_loss_that_stays_high_is_a_blow_up_unless_that_is_turned_off():
    losses = [2.0] * 100 + [3.5] * 300
    with pytest.raises(Diverged, match="left its level at step 101"):
        trend_of(losses)
    assert trend_of(losses, margin=0).good == 399


@pytest.mark.parametrize(("steps", "eval_loss"), [(8, 3.5), (1, math.log(257) + 2), (0, 100)])
def test_a_run_that_ends_blown_up_has_not_finished(steps, eval_loss):
    trend = trend_of([2.0] * 50 + [eval_loss] * steps)
    assert "ends with an evaluation loss" in str(trend.verdict(50 + steps, eval_loss))
    assert trend.good == 49


def test_a_model_that_collapsed_to_a_uniform_guess_has_not_recovered():
    start, chance = [5.8, 5.7, 21.4, 1e6], math.log(257)
    trend = trend_of(start + [chance] * 50)
    assert trend.verdict(54, chance) and trend.good == 1
    assert not trend_of(start + [chance] * 20 + [3.0] * 30).verdict(54, 3.0)
