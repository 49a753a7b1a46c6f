"""A plan that chooses the model too, against plain plans and a law that is known."""

from pathlib import Path

import pytest
from law_support import made_up_ladder, true_loss, write_table
from support import charts_of
from sweep_support import invoke

import slicewise
from slicewise.intake.resolve import resolve_config
from slicewise.spec.parameters import parameter_count


def best(**options):
    return slicewise.plan(on="v6e-1", law=write_table(), **options)["best"]


def test_a_budget_buys_the_lowest_loss_and_its_config_costs_as_much():
    words = "--law", write_table(), "--on", "v6e-1", "--budget", 300
    row = invoke("plan", *words, "--yaml", "best.yaml", "--html", "best.html")[0]["best"]
    assert 299 < row["cost_usd"] <= 300
    assert row["loss"] == pytest.approx(true_loss(row["parameters"], row["tokens"]), rel=1e-3)
    assert row["loss_range"][0] < row["loss"] < row["loss_range"][1]
    assert row["parameters"] in charts_of("best.html")["Loss against size"][0]["x"]

    config = resolve_config("best.yaml")
    assert parameter_count(config.model) == row["parameters"]
    assert config.tokens_by(config.steps) == row["tokens"]
    assert slicewise.plan("best.yaml", on="v6e-1")["best"]["cost_usd"] == row["cost_usd"]


@pytest.mark.slow
def test_no_other_size_does_better_and_a_target_costs_what_it_was_bought_for():
    row = best(budget=300)
    for width in (512, 768, 1024, 1280, 1536):
        other = best(overrides=[f"model.width={width}"], budget=300)
        assert other["width"] == width
        assert other["loss"] >= row["loss"] - 1e-5
    cheapest = best(target_loss=row["loss"])
    assert cheapest["cost_usd"] == pytest.approx(300, rel=0.01)
    assert cheapest["loss"] <= row["loss"]

    served = best(target_loss=row["loss"], serve_tokens="3T")
    assert served["parameters"] < cheapest["parameters"]
    assert served["tokens"] > cheapest["tokens"]
    serving = cheapest["parameters"] / served["parameters"] * served["serving_usd"]
    assert served["cost_usd"] + served["serving_usd"] < cheapest["cost_usd"] + serving

    repeated = best(budget=300, unique_tokens=row["tokens"] / 8)
    assert 1 < repeated["epochs"] <= 4
    assert repeated["loss"] > true_loss(repeated["parameters"], repeated["tokens"]) > row["loss"]
    assert best(target_loss=row["loss"], deadline=1) is None


@pytest.mark.slow
def test_a_budget_alone_gets_a_published_law_and_a_cluster_that_spends_it_in_time():
    result, said = invoke("plan", "--budget", 2000, "--deadline", 48)
    row = result["best"]
    assert "Besiroglu" in result["law"]["source"]
    assert "The law is a published one" in said
    assert "With less, give --unique-tokens" in said
    assert len({one["accelerator"] for one in result["layouts"]}) == 4
    assert 1990 < row["cost_usd"] <= 2000
    assert row["hours"] <= 48
    assert 5 < row["tokens"] / row["parameters"] < 80
    assert "law" not in slicewise.plan(None, ["model.layers=2"], on="v6e-1", budget=2000)


@pytest.mark.slow
def test_a_ladders_law_plans_its_own_architecture_and_the_config_trains():
    made_up_ladder(
        "--ladder", "1e13", "model.activation=relu2", "optim.lr=0.002", "data.seq_len=32"
    )
    invoke("fit", "ladder", "--save", "law.json")
    words = "plan", "--law", "law.json", "--on", "cpu-1", "--deadline", 2e-4
    row = invoke(*words, "--yaml", "best.yaml")[0]["best"]
    config = resolve_config("best.yaml")
    assert (config.model.activation, config.optim.lr) == ("relu2", 0.002)
    assert (config.model.mup_base_width, config.optim.schedule) == (128, "wsd")
    result = slicewise.train("best.yaml", ["run.dir=run"], devices=1, quiet=True)
    assert result["parameters"] == row["parameters"]
    assert result["steps"] * row["global_batch"] * 32 == row["tokens"]

    assert "another data.seq_len" in invoke(*words, "data.seq_len=64")[1]
    Path("other.yaml").write_text("model: {activation: gelu}")
    assert "another model.activation" in invoke(*words, "other.yaml", code=2)[1]
    assert "would overwrite an input" in invoke(*words, "--yaml", "law.json", code=2)[1]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--law chinchilla --on v6e-1", "takes a limit"),
        ("--law chinchilla --deadline 5", "needs a cluster"),
        ("--law none.json --budget 5", "--save LAW writes one"),
        ("--target-loss 1.5", "never reaches"),
        ("--budget 5 --serve-tokens many", "as in 2e12 or 2T"),
        ("--budget 5 --on cpu-1", "needs a price"),
        ("--budget 5 --law chinchilla model.load=base", "leave model.load out"),
        ("--budget 1e-9 --on v6e-1", "give more time, money or data"),
    ],
)
def test_a_question_with_no_answer_is_refused(words, problem):
    assert problem in invoke("plan", *words.split(), code=2)[1]
