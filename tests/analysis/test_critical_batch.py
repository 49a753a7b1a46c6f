from pathlib import Path

import numpy as np
import pytest
from support import shared_file

from slicewise import analyze
from slicewise.analysis.critical_batch import convergence_scaling, crossing, fit_critical_batch

BATCHES = [16, 32, 64, 128, 256, 512, 1024]


def made_up(critical, noise, seed=0, batches=BATCHES):
    scatter = np.random.default_rng(seed).normal
    return {b: 500 * (1 + critical / b) * np.exp(scatter(0, noise)) for b in batches}


def test_exact_points_give_their_curve():
    fit = fit_critical_batch(made_up(150, 0))
    assert list(fit) == pytest.approx([150, 150, 150, 500], rel=2e-3)


def test_noisy_points_give_the_critical_batch_and_an_interval_that_is_right_as_often_as_it_says():
    fits = [fit_critical_batch(made_up(150, 0.05, seed)) for seed in range(300)]
    errors = np.array([fit.critical / 150 - 1 for fit in fits])
    assert abs(errors.mean()) < 0.02 and np.abs(errors).max() < 0.35
    assert 0.85 < np.mean([fit.low < 150 < fit.high for fit in fits]) < 0.95


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (made_up(150, 0, batches=[64, 256]), "three batch sizes"),
        (made_up(1e6, 0.03), "above 1,024; add larger"),
        (made_up(0.01, 0.03), "below 16; add smaller"),
        ({16: 100, 32: 900, 64: 60}, "scatter"),
    ],
)
def test_points_that_do_not_pin_it_down_give_none(steps, reason):
    assert reason in fit_critical_batch(steps).reason


def test_convergence_scaling_is_the_speed_up_over_the_growth():
    steps = made_up(150, 0)
    assert convergence_scaling(64, 4, 150) == pytest.approx(steps[64] / steps[256] / 4)


def test_a_target_is_crossed_between_two_evaluations():
    curve = [(tokens, 9 - np.log10(tokens)) for tokens in (10, 100, 1000)]
    assert crossing(curve, 6.5) == pytest.approx(10**2.5)
    assert "first evaluation" in crossing(curve, 8).reason


def test_analyze_fits_the_best_system_of_each_batch_size():
    rows = [f"b{b},m,v6e,{b},{b},1,{steps * b * 2048}" for b, steps in made_up(150, 0).items()]
    header = "name,benchmark,accelerator,chips,global_batch,minutes_to_train,tokens_to_train"
    Path("ours.csv").write_text("\n".join([header, *rows, "untuned,m,v6e,64,64,1,9e9"]))
    result = analyze("ours.csv")
    assert result["systems"][0]["critical_batch_size"] == pytest.approx(150, rel=2e-3)
    assert "The critical batch size is 150 sequences" in result["findings"][1]


def test_trilliums_fit_predicts_the_samples_that_its_largest_batch_took():
    rows = {row["name"]: row for row in analyze(shared_file("mlperf/v4.1/Google"))["systems"]}
    largest = rows["cloud-tpu-trillium-3072-maxtext"]
    predicted = convergence_scaling(1536, 4, largest["critical_batch_size"])
    assert predicted == pytest.approx(largest["sample_efficiency_part"], rel=0.03)
    assert rows["cloud-tpu-v5p-4096-maxtext"]["critical_batch_size"] is None  # of two batch sizes
