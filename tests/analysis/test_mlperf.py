import csv
import gzip
import json
import random
import tracemalloc
from pathlib import Path

import pytest
from mlperf_support import by_name, event, log_lines, write_result
from support import shared_file

from slicewise import InputError, analyze
from slicewise.analysis import mlperf


def only(*paths, **options):
    (row,) = analyze(paths, **options)["systems"]
    return row


def test_published_results_give_the_expected_values():
    root = shared_file("mlperf")
    rows = {(r["round"], r["name"], r["benchmark"]): r for r in analyze(root)["systems"]}
    expected = list(csv.DictReader((root / "expected.csv").read_text().splitlines()))
    assert len(rows) == len(expected)
    for wanted in expected:
        row = rows[wanted.pop("round"), wanted.pop("system"), wanted.pop("benchmark")]
        assert row["submitter"] == wanted.pop("submitter")
        for key, text in wanted.items():
            assert row[key] == (pytest.approx(float(text), rel=1e-4) if text else None), key


def test_googles_claims_for_trillium_are_reproduced():
    folder, name = shared_file("mlperf/v4.1/Google"), "cloud-tpu-{}-maxtext".format
    result = analyze(folder, base=name("trillium-1024"), precision="int8")
    largest, v5p = (by_name(result)[name(n)] for n in ("trillium-3072", "v5p-12288"))
    assert [round(x["weak_scaling"], 3) for x in (largest, v5p)] == [0.995, 0.939]
    assert [round(x["convergence_scaling"], 3) for x in (largest, v5p)] == [0.813, 0.839]
    assert (largest["slices"], v5p["slices"]) == (12, 1)
    assert largest["mfu"] == pytest.approx(1_166_624 * 1061.9e9 / (3072 * 1836e12), rel=1e-3)
    assert [round(one["cost_ratio"], 2) for one in result["comparisons"]] == [1.82, 1.85, 1.76]
    assert result["comparisons"][0]["cheaper"] == name("trillium-1024")
    assert round(result["comparisons"][0]["saving"], 2) == 0.45
    assert round(by_name(analyze(folder))[name("trillium-3072")]["weak_scaling"], 3) == 0.980


@pytest.mark.slow
def test_scores_and_rules_agree_with_mlperf_logging():
    summarizer = pytest.importorskip("mlperf_logging.result_summarizer.result_summarizer")
    from mlperf_logging.benchmark_meta import get_result_file_counts

    assert get_result_file_counts("training") == mlperf.RUNS
    for row in analyze(shared_file("mlperf"))["systems"]:
        if not row["skipped_lines"]:  # for one corrupt line, it drops the whole run
            arguments = (row["benchmark"], row["name"], False, row["path"], "training")
            score = summarizer._compute_strong_score_standalone(*arguments, row["round"][1:] + ".0")
            assert row["minutes_to_train"] == pytest.approx(score[0], rel=1e-7), row["name"]
    choose = random.Random(0)
    for failed in range(5):
        times = [choose.randrange(100, 200) for _ in range(40 - failed)]
        runs = times + [log_lines(1, "aborted", "unet3d")] * failed
        row = only(write_result(f"failed-{failed}", runs, benchmark="unet3d"))
        expected = summarizer._compute_olympic_average(times, failed, 4)
        assert row["minutes_to_train"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("runs", "minutes"),
    [
        ([10, 50, 20, 30], 25),
        ([10, 20, 30, log_lines(1, "aborted")], 25),
        ([10, 20, 30, log_lines(1, None)], 25),
        ([10, 20, 30, []], 25),
        ([10, 20, 30, log_lines(1, None), log_lines(1, "aborted")], None),
        ([10], 10),
        ([log_lines(1, "aborted")], None),
    ],
)
def test_the_score_drops_the_fastest_and_the_slowest_and_a_failed_run_is_the_slowest(runs, minutes):
    row = only(write_result("a", runs))
    assert row["minutes_to_train"] == (minutes and pytest.approx(minutes))
    if minutes:
        assert "not an official score, which takes 10 runs" in row["notes"]
    else:
        assert "voids the result" in row["unknown"]["cost_usd"]


def test_the_scaling_factor_lengthens_the_time_and_not_the_throughput():
    folder = write_result("a", [10, 20, 40])
    (folder / "scaling.json").write_text('{"scaling_factor": 1.5}')
    row = only(folder)
    assert (row["minutes_to_train"], row["minutes_range"]) == (30, [15, 60])
    assert row["tokens_per_second"] == pytest.approx(4000 * 8192 / 1200)
    assert row["steady_tokens_per_second"] == pytest.approx(1000 * 8192 / 240)
    (folder / "scaling.json").write_text("{")
    assert "scaling.json should hold" in only(folder)["unknown"]["minutes_to_train"]


def test_noise_ranks_and_disorder_change_nothing_and_corrupt_lines_are_counted():
    clean = only(write_result("clean", [20]))
    lines = log_lines(20)
    noisy = [f"\r 5%|#  |\r{rank}: {line[:-1]} trailing\r\n" for line in lines for rank in (0, 1)]
    noisy[6:-2] = [noisy[6], *reversed(noisy[8:-2])]
    noisy[3:3] = [lines[3][:40] + lines[0], ":::MLLOG [1]\n", ':::MLLOG {"key": "run_stop"}\n']
    folder = write_result("noisy", [noisy])
    with (folder / "result_0.txt").open("ab") as file:
        file.write(b"\xff\xfe\x00 binary")
    row = only(folder)
    assert row["skipped_lines"] == 3
    for key in ("minutes_to_train", "tokens_per_second", "steady_tokens_per_second", "emfu"):
        assert row[key] == clean[key] is not None


def test_an_attempt_that_was_given_up_is_not_timed():
    before = [event(-500, "run_start"), event(-400, "eval_accuracy", 9, samples_count=1000)]
    row = only(write_result("a", [before + log_lines(20)]))
    assert row["minutes_to_train"] == 20
    assert row["steady_tokens_per_second"] == pytest.approx(1000 * 8192 / 240)


def test_tokens_logged_as_samples_are_not_multiplied_again():
    row = only(write_result("a", [20], samples=4 * 384 * 32 * 8192))
    assert row["tokens_to_train"] == 4 * 384 * 32 * 8192


def test_any_level_of_the_layout_gives_the_same_system_once():
    folder = write_result("a", [10, 20, 40])
    (folder / "compliance_checker.log").write_text("".join(log_lines(1)))
    Path("v9.0/Acme/benchmarks/x").mkdir(parents=True)
    Path("v9.0/Acme/benchmarks/x/result_0.txt").write_text("".join(log_lines(1)))
    expected = only(folder)
    assert (expected["name"], expected["round"], expected["chips"]) == ("a", "v9.0", 8)
    for paths in ([folder.parent], ["v9.0"], [".", folder], sorted(folder.glob("result_*"))):
        assert only(*paths) == expected
    for index, file in enumerate(sorted(folder.glob("result_*"))):
        (folder / f"job-{index}.log.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert only("v9.0") == expected


def test_a_bad_result_gives_a_partial_row_with_the_remedy_and_stops_nothing():
    write_result("good", [10])
    write_result("lost", [10], chip=None)
    write_result("broken", [10])
    Path("v9.0/Acme/systems/broken.json").write_text("[")
    write_result("new", [10], chip="Acme X9 PCIe")
    write_result("noise", [["nothing here\n"]])
    rows = by_name(analyze("v9.0"))
    assert rows["good"]["cost_usd"] == pytest.approx(8 * 11.06 / 6)
    assert [rows[name]["minutes_to_train"] for name in ("lost", "broken", "new")] == [10] * 3
    assert "lost.json is missing" in rows["lost"]["unknown"]["chips"]
    assert "broken.json is not a JSON object" in rows["broken"]["unknown"]["cost_usd"]
    assert "--price x9=N" in rows["new"]["unknown"]["cost_usd"]
    assert "--peak x9=N" in rows["new"]["unknown"]["emfu"]
    for row in rows.values():
        assert {key for key, value in row.items() if value is None} == set(row["unknown"])
    mended = by_name(analyze("v9.0", prices={"X9": 3}, peaks={"x9": 1978}))["new"]
    assert mended["cost_usd"] == pytest.approx(4)
    assert mended["emfu"] == pytest.approx(rows["good"]["emfu"] / 2)


def test_a_long_log_is_not_held_in_memory():
    lines = log_lines(20)
    noise = ["x" * 40_000_000 + "\n", event(1, "tracked_stats", {"loss": 1}) * 20_000]
    folder = write_result("a", [lines[:5] + noise + lines[5:]])
    del noise
    tracemalloc.start()
    row, peak = only(folder), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row["minutes_to_train"] == 20
    assert peak < 20_000_000


def test_paths_with_no_results_are_named():
    Path("empty").mkdir()
    Path("notes.txt").write_text("hello")
    for path, message in [("absent", "not exist"), ("empty", "no results"), ("notes.txt", "MLLOG")]:
        with pytest.raises(InputError, match=message):
            analyze(path)
    assert "empty holds no results" in analyze([write_result("a", [1]), "empty"])["problems"][0]


def test_files_beside_the_logs_are_not_runs():
    folder = write_result("a", [10, 20, 40])
    (folder / "scaling.json").write_text('{"scaling_factor": 1}')
    (folder / "README.txt").write_text("hello")
    (folder / "compliance_checker.log").write_text("".join(log_lines(1)))
    expected = only(folder)
    assert only(*sorted(folder.iterdir())) == expected  # as a shell's * gives them
    for index, file in enumerate(sorted(folder.glob("result_*"))):
        file.rename(folder / f"from-checkpoint-{index}.log")
    assert only(folder) == expected


def test_a_run_counts_once_whether_plain_or_gzipped_or_both():
    folder = write_result("a", [10, 20, 40])
    expected = only(folder)
    for file in sorted(folder.iterdir())[1:]:
        Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
    (folder / "result_2.txt").unlink()
    assert only(folder) == expected


def test_logs_of_different_systems_are_not_averaged_in_silence():
    folder = write_result("a", [log_lines(10), log_lines(20, batch=64)])
    assert "the runs differ in global_batch_size (32, 64)" in only(folder)["notes"][0]
    row = only(folder.rename("loose"))
    assert "give each system a folder" in row["unknown"]["minutes_to_train"]


def test_a_run_that_lost_its_sequence_length_still_counts_tokens():
    damaged = [line[:50] + "\n" if "max_seq" in line else line for line in log_lines(20)]
    row = only(write_result("a", [20, damaged]))
    assert row["tokens_per_second"] == pytest.approx(4000 * 8192 / 1200)


def test_our_logs_keep_their_names_under_results_and_other_models_are_not_scaled():
    for name, flops in (("narrow", 1e6), ("wide", 4e6)):
        facts = {"number_of_nodes": 1, "accelerators_per_node": 1, "flops_per_token": flops}
        facts["accelerator_model_name"] = "cpu"
        folder = Path("results/study", name)
        folder.mkdir(parents=True)
        (folder / "run.json").touch()
        lines = [event(-9, key, value) for key, value in facts.items()] + log_lines(10)
        (folder / "mllog.txt").write_text("".join(lines))
    rows = by_name(analyze(list(Path("results").rglob("mllog.txt"))))
    assert [rows[name]["base"] for name in ("narrow", "wide")] == ["narrow", "wide"]


def test_results_that_cannot_be_read_as_usual_say_why():
    write_result("old", [[":::MLL 1558000000.0 run_start: {}\n"]])
    write_result("huge", [[*log_lines(10), event(0, "run_start").replace("17", "9" * 400)]])
    write_result("cpus", [10])
    for name, count in (("huge", "1e308"), ("cpus", "0")):
        about = {"number_of_nodes": "2", "accelerators_per_node": count}
        about["accelerator_model_name"] = "N/A"
        Path(f"v9.0/Acme/systems/{name}.json").write_text(json.dumps(about))
    rows = by_name(analyze("v9.0"))
    assert "no :::MLLOG event" in rows["old"]["unknown"]["minutes_to_train"]
    assert (rows["huge"]["skipped_lines"], rows["huge"]["chips"]) == (1, None)
    assert "no accelerators" in rows["cpus"]["unknown"]["usd_per_chip_hour"]
