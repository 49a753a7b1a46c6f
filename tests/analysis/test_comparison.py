import json
from pathlib import Path

import pytest
from mlperf_support import by_name, write_result

from slicewise import InputError, analyze
from slicewise.spec.hardware import recognize


@pytest.fixture
def results():
    write_result("small", [60], chips=8)
    write_result("same-batch", [40], chips=16)
    write_result("more-batch", [25], chips=32, batch=128, samples=6000)
    write_result("less-batch", [20], chips=64, batch=16)
    write_result("rival", [10], chips=64, home="v9.0/Rival")
    write_result("later", [10], chips=64, home="v9.1/Acme")
    write_result("other-task", [10], chips=64, benchmark="llama31_405b")
    write_result("tpu", [90], chips=8, chip="TPU-trillium")
    return ["v9.0", "v9.1"]


def test_scaling_is_weak_or_strong_by_the_batch_and_convergence_splits_in_two(results):
    rows = by_name(analyze(results))
    strong, weak, neither = (rows[f"{name}-batch"] for name in ("same", "more", "less"))
    assert (strong["weak_scaling"], strong["strong_scaling"]) == (None, pytest.approx(0.75))
    assert (weak["weak_scaling"], weak["strong_scaling"]) == (pytest.approx(0.9), None)
    assert neither["weak_scaling"] is neither["strong_scaling"] is None
    assert weak["convergence_scaling"] == pytest.approx(60 / 25 / 4)
    assert weak["throughput_part"] == pytest.approx(0.9)
    assert weak["sample_efficiency_part"] == pytest.approx(4000 / 6000)


def test_nothing_scales_across_series_and_a_base_moves_only_its_own(results):
    write_result("tpu-large", [50], chips=16, chip="TPU-trillium")
    rows = by_name(analyze(results, base="same-batch"))
    for name in ("rival", "later", "other-task", "tpu"):
        assert rows[name]["base"] == name
    assert rows["tpu-large"]["base"] == "tpu"
    assert rows["small"]["convergence_scaling"] == pytest.approx(40 / 60 * 2)


def test_accelerators_are_compared_only_at_equal_peaks(results):
    (one,) = analyze(results)["comparisons"]
    assert (one["cheaper"], one["dearer"]) == ("tpu", "small")
    assert one["cost_ratio"] == pytest.approx(60 * 11.06 / (90 * 2.70))
    (one,) = analyze(results, prices={"h100": 2, "trillium": 4})["comparisons"]
    assert (one["cheaper"], one["saving"]) == ("small", pytest.approx(2 / 3))


def test_an_open_division_result_is_not_compared_with_a_closed_one(results):
    file = Path("v9.0/Acme/systems/tpu.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"division": "Open"}))
    assert not analyze(results)["comparisons"]


def test_a_table_is_compared_with_mlperf_whether_or_not_it_states_the_target():
    write_result("theirs", [60])
    rows = [
        f"{name},Llama31_8B,v6e,8,90,{loss}" for name, loss in (("a", ""), ("b", 3.3), ("c", 2))
    ]
    header = "name,benchmark,accelerator,chips,minutes_to_train,target_loss"
    Path("ours.csv").write_text("\n".join([header, *rows]))
    result = analyze(["v9.0", "ours.csv"])
    assert [one["cheaper"] for one in result["comparisons"]] == ["a", "b"]
    assert by_name(result)["a"]["flops_per_token"] == by_name(result)["theirs"]["flops_per_token"]


def test_findings_claim_no_more_than_is_known():
    write_result("small", [60])
    write_result("large", [40], chips=16, batch=64, samples=5000)
    write_result("one", [60], chip="Acme X9")
    write_result("twin", [50], chip="Acme X9")
    twins, scaled = analyze("v9.0", prices={"x9": 1})["findings"]  # none on peaks, being unknown
    assert scaled.endswith("needs 25% more samples; each chip also does 6% less.")
    assert "throughput is 1.20 times as high" in twins and "scaling" not in twins


def test_a_target_loss_leaves_logs_their_own_and_says_so():
    write_result("a", [60])
    result = analyze("v9.0", target_loss=2)
    assert result["systems"] == analyze("v9.0")["systems"]
    assert "applies to run folders" in result["problems"][0]


def test_an_impossible_mfu_is_pointed_out():
    write_result("a", [1])
    assert "MFU over 100%" in analyze("v9.0", precision="bf16")["systems"][0]["notes"][-1]


def test_mfu_needs_the_precision_and_emfu_does_not(results):
    assert "--precision" in by_name(analyze(results))["small"]["unknown"]["mfu"]
    rows = by_name(analyze(results, precision={"": "BF16", "h100": "fp8"}))
    assert rows["tpu"]["mfu"] == rows["tpu"]["emfu"]
    assert rows["small"]["mfu"] == pytest.approx(rows["small"]["emfu"] * 989 / 1979)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": "smal"}, "the nearest: small"),
        ({"base": ["small", "same-batch"]}, "two systems of one series"),
        ({"prices": {"v6": 1}}, "'v6' is not a known accelerator"),
        ({"prices": {"v6e": "2,70"}}, "as in v6e=2.70"),
        ({"prices": {"v6e": -1}}, "positive number"),
        ({"peaks": {"v6e": 1e300}}, "positive number"),
        ({"target_loss": -2}, "positive number"),
        ({"precision": "int7"}, "should be one of"),
        ({"html": "absent/page.html"}, "in a folder that exists"),
        ({"html": "out", "csv": "out"}, "would overwrite"),
    ],
)
def test_bad_options_are_refused(results, options, message):
    with pytest.raises(InputError, match=message):
        analyze(results, **options)


@pytest.mark.parametrize(
    ("description", "name"),
    {
        "TPU-trillium": "v6e",
        "TPU v5": "v5p",
        "TPUv4": "v4",
        "v5e-256": "v5e",
        "NVIDIA Blackwell GPU (B200-SXM-180GB)": "b200",
        "NVIDIA A100-SXM-80GB": "a100",
        "NVIDIA A100-SXM4-40GB": None,
        "NVIDIA H100-PCIe-80GB": None,
        "NVIDIA H200-NVL-141GB": None,
        "H100_NVL_94GB": None,
        "A100_40GB": None,
        "H100_SXM_NVLink": "h100",
        "NVIDIA GH200": None,
        "Xeon E5-2698 v4": None,
    }.items(),
)
def test_a_card_is_not_taken_for_its_namesake(description, name):
    assert getattr(recognize(description), "short_name", None) == name
