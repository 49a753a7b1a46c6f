import math

import pytest
from support import charts_of
from sweep_support import BATCHES_AND_RATES, made_up_sweep, with_critical_batch_of_24

from slicewise import InputError
from slicewise.analysis.sweep import critical_tokens


def by_rate(losses):
    """For each rate, the loss of each seed."""
    return lambda config, step: losses[config.optim.lr][config.run.seed]


def test_settings_rank_by_their_mean_and_a_lead_within_the_spread_is_called_so():
    losses = {1: [2.30, 2.32], 2: [2.02, 1.98], 3: [1.97, 2.09], 4: [1.5, math.nan]}
    result, said = made_up_sweep(by_rate(losses), "optim.lr=1,2,3,4", "run.seed=0,1", "run.steps=2")
    (best,) = (run for run in result["runs"] if run["dir"] == result["best"])
    assert best["overrides"] == ["optim.lr=2", "run.seed=1"]
    assert result["findings"] == [
        "The best is optim.lr=2, with an evaluation loss of 2.0000.",
        "Its lead is within the spread of the seeds over optim.lr=3.",
    ]
    table = "2 2.0000 0.0283 best 3 2.0300 0.0849 within the spread 1 2.3100 0.0141 4 - - 1 of 2"
    assert table in said
    assert result["critical_batch_size"] is None


@pytest.mark.parametrize(("values", "warned"), [("0.1,0.3,0.2", True), ("0.4,0.3,0.2", False)])
def test_a_best_value_on_the_edge_is_pointed_out(values, warned):
    def loss(config, step):
        return 2 + abs(config.optim.lr - 0.3) + config.optim.weight_decay

    result, _ = made_up_sweep(loss, f"optim.lr={values}", "optim.weight_decay=0,1", "run.steps=2")
    assert ["optim.lr is on the edge" in line for line in result["findings"][1:]] == [True] * warned


def test_the_critical_batch_comes_from_the_best_rate_of_each_batch():
    result, said = made_up_sweep(with_critical_batch_of_24, *BATCHES_AND_RATES)
    assert result["critical_batch_size"] == pytest.approx(24, rel=2e-3)
    assert critical_tokens("sweep") == pytest.approx(24 * 128, rel=2e-3)
    assert [one["lr"] for one in result["batches"]] == [0.01, 0.01, 0.02, 0.02]
    smallest = result["batches"][0]
    assert result["best"] == smallest["dir"]
    assert smallest["steps_to_target"] == pytest.approx(200)
    assert smallest["convergence_scaling"] == pytest.approx(
        {"2": 32 / 40, "4": 32 / 56, "8": 32 / 88}, rel=2e-3
    )
    assert "optim.lr at batch 32, 64 is on the edge" in said and "missed the target" in said


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("eval.target_loss=null", "no eval.target_loss"),
        ("eval.target_loss=0.1", "reach the target, not 0"),
        ("eval.every=100", "leaves out batch 32, 64"),
        ("model.layers=1,2", "differ in their model"),
        ("data.batch_size=8,16", "not 2"),
    ],
)
def test_a_sweep_that_cannot_support_a_critical_batch_says_why(change, reason):
    result, said = made_up_sweep(with_critical_batch_of_24, *BATCHES_AND_RATES, change)
    assert result["critical_batch_size"] is None and reason in said
    with pytest.raises(InputError, match="gives no critical batch size"):
        critical_tokens("sweep")


def test_a_sweep_fails_if_no_trial_finishes():
    result, said = made_up_sweep(lambda *_: math.nan, "optim.lr=1,2", code=1)
    assert result["best"] is None and "Error: no trial finished" in said


def test_a_metric_is_charted_with_a_line_for_each_trial_that_logged_it():
    def metrics(config, step):
        logged = {"entropy": config.optim.lr * step + config.run.seed, "grad_norm": 1.0}
        if step == 3 and config.optim.lr == 2 and config.run.seed == 1:
            logged["eval_entropy"] = -0.5
        return logged

    losses = {1: [2.0, 2.1], 2: [2.2, 2.3]}
    keys = ["optim.lr=1,2", "run.seed=0,1", "run.steps=3"]
    made_up_sweep(by_rate(losses), *keys, metrics_of=metrics)
    charts = charts_of("sweep/report.html")
    assert list(charts)[-2:] == ["entropy", "eval_entropy"] and "grad_norm" not in charts
    assert {line["hovertext"][0]: line["y"] for line in charts["entropy"]} == {
        f"optim.lr={lr} run.seed={seed}": [lr * step + seed for step in (1, 2, 3)]
        for lr in (1, 2)
        for seed in (0, 1)
    }
    assert sorted(line["name"] for line in charts["entropy"] if line["showlegend"]) == ["1", "2"]
    (point,) = charts["eval_entropy"]
    assert (point["x"], point["y"]) == (charts["entropy"][0]["x"][-1:], [-0.5])
    assert point["mode"] == "markers" and point["showlegend"]


def test_metrics_are_charted_up_to_where_the_trials_diverged():
    def loss(config, step):
        return 2 if step < 3 else math.nan

    keys = ["optim.lr=1,2", "run.steps=4"]
    made_up_sweep(loss, *keys, code=1, metrics_of=lambda _, step: {"largest logit": 10**step})
    lines = charts_of("sweep/report.html")["largest logit"]
    assert [line["y"] for line in lines] == [[10, 100]] * 2
