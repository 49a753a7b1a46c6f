import json
import shutil
import statistics
from itertools import accumulate
from pathlib import Path

import pytest
from mlperf_support import by_name
from support import TINY, charts_of, rows_of, train, write_corpus

from slicewise import InputError, analyze, plan
from slicewise.analysis.run_folder import read_run
from slicewise.spec.config_file import dump_config, load_config

TARGET = 2.0
RUNS = {"one": (1, 8), "strong": (2, 8), "weak": (2, 16)}  # devices and batch


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    keys = [f"data.train={write_corpus(home / 'corpus.jsonl', 400)}", f"data.cache={home}/.cache"]
    keys += ["run.steps=200", "eval.every=4", f"eval.target_loss={TARGET}", "run.mllog=true"]
    for name, (devices, batch) in RUNS.items():
        train(*keys, f"run.dir={home / name}", f"data.batch_size={batch}", devices=devices)
    return home


def rewrite(folder, name, rows, tail=""):
    Path(folder, name).write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)


def test_three_real_runs_match_values_worked_out_from_their_metrics(runs):
    seconds, tokens, steady = {}, {}, {}
    for name, (_, batch) in RUNS.items():
        rows = rows_of(runs / name)
        assert rows[-1]["eval_loss"] <= TARGET
        seconds[name], tokens[name] = sum(r["step_seconds"] for r in rows), len(rows) * batch * 16
        steady[name] = batch * 16 / statistics.median(row["step_seconds"] for row in rows)
    found = by_name(analyze(runs, prices={"cpu": 36}))
    for name, (chips, batch) in RUNS.items():
        expected = {
            "chips": chips,
            "global_batch": batch,
            "minutes_to_train": seconds[name] / 60,
            "tokens_per_second": tokens[name] / seconds[name],
            "steady_tokens_per_second": steady[name],
            "cost_usd": chips * seconds[name] / 100,
            "convergence_scaling": seconds["one"] / seconds[name] / chips,
            "sample_efficiency_part": tokens["one"] / tokens[name],
            "weak_scaling" if name == "weak" else "strong_scaling": (
                steady[name] / steady["one"] / chips
            ),
        }
        assert {key: found[name][key] for key in expected} == pytest.approx(expected)
        events = rows_of(runs / name, "events.jsonl")
        wall = events[-1]["time"] - events[0]["time"]
        assert sum(found[name]["wall_seconds"].values()) == pytest.approx(wall)
        assert 0 < found[name]["goodput"] < seconds[name] / wall
        assert name in (runs / name / "report.html").read_text()


def test_a_runs_mllog_is_scored_as_its_folder_is(runs):
    options = {"prices": {"cpu": 1}}
    folders = by_name(analyze(runs, **options))
    logs = by_name(analyze([runs / name / "mllog.txt" for name in RUNS], **options))
    keys = ["chips", "global_batch", "minutes_to_train", "tokens_to_train", "tokens_per_second"]
    keys += ["steady_tokens_per_second", "cost_usd", "weak_scaling", "convergence_scaling"]
    for name in RUNS:
        rounding = 0.003 / (60 * min(row["minutes_to_train"] for row in folders.values()))
        logged, recorded = ({k: row[name][k] or 0 for k in keys} for row in (logs, folders))
        assert logged == pytest.approx(recorded, rel=rounding)  # the log has whole milliseconds


@pytest.mark.slow
def test_mlcommons_parser_reads_a_runs_mllog(runs):
    parser = pytest.importorskip("mlperf_logging.compliance_checker.mlp_parser")
    lines, failed = parser.parse_file(runs / "one/mllog.txt", ruleset="5.1.0")
    last = {line.key: line for line in lines}
    assert not failed
    assert last["run_stop"].value["metadata"] == {"status": "success"}
    seconds = sum(row["step_seconds"] for row in rows_of(runs / "one"))
    assert last["run_stop"].timestamp - last["run_start"].timestamp == pytest.approx(
        1000 * seconds, abs=1
    )
    assert last["eval_accuracy"].value["value"] == rows_of(runs / "one")[-1]["eval_loss"]


def test_a_live_run_gives_its_figures_so_far_and_another_target_can_be_asked(runs):
    shutil.copytree(runs / "one", "live")
    rows = rows_of("live")[:5]
    rewrite("live", "metrics.jsonl", [*rows, "noise"], '{"step": 6, "lo')
    rewrite("live", "events.jsonl", rows_of("live", "events.jsonl")[:-1])
    (row,) = analyze("live")["systems"]
    assert (row["minutes_to_train"], row["skipped_lines"]) == (None, 1)
    assert f"its best is {rows[3]['eval_loss']:.4f}" in row["unknown"]["minutes_to_train"]
    assert row["steady_tokens_per_second"] and row["goodput"] and "still going" in row["notes"][0]
    (row,) = analyze("live", target_loss=9)["systems"]
    assert row["minutes_to_train"] == pytest.approx(sum(r["step_seconds"] for r in rows[:4]) / 60)


def test_goodput_counts_lost_steps_and_downtime_and_not_a_pause_after_the_end(runs):
    shutil.copytree(runs / "one", "run")
    timeline = [
        (0, "start", {"step": 0}),
        (3, "imports", {"seconds": 3}),
        (10, "compile", {"seconds": 7}),
        (13, "steps", {"step": 3, "seconds": 3}),
        (15, "save", {"step": 3, "seconds": 2}),
        (16, "steps", {"step": 4, "seconds": 1}),  # lost, with its evaluation
        (19, "evaluation", {"step": 4, "seconds": 3}),
        (25, "failure", {"host": 1, "seconds": 5}),  # a freeze, which began at 20
        (100, "start", {"step": 3}),
        (104, "restore", {"step": 3, "seconds": 4}),
        (105, "straggler", {"host": 1, "finding": "host 1 is slow"}),
        (107, "steps", {"step": 5, "seconds": 3, "data_seconds": 1}),
        (108, "stop", {"step": 5, "status": "finished"}),
        (9000, "start", {"step": 5}),
        (9001, "steps", {"step": 6, "seconds": 1}),
        (9001, "stop", {"step": 6, "status": "finished"}),
    ]
    rewrite("run", "events.jsonl", [{"event": e, "time": t, **more} for t, e, more in timeline])
    (row,) = analyze("run", html="page.html")["systems"]
    parts = dict(steps=6, startup=3, compile=7, restore=4, data_wait=1, save=2, evaluation=0)
    assert row["wall_seconds"] == parts | dict(verify=0, lost=5, downtime=80, other=1)
    assert (row["goodput"], row["failures"]) == (pytest.approx(6 / 109), 1)
    assert row["suggested_checkpoint_seconds"] == pytest.approx((2 * 2 * 29) ** 0.5)
    assert "a straggler: host 1 is slow" in row["notes"]
    columns = read_run(Path("run")).wall_time.timeline()
    spent = {part: seconds for part, seconds in row["wall_seconds"].items() if seconds}
    assert {part: sum(seconds) for part, seconds in columns.items()} == pytest.approx(spent)
    assert "Timeline of run" in Path("page.html").read_text()


def test_runs_on_other_data_or_hardware_are_not_passed_off_as_alike(runs):
    for name in ("other", "moved", "damaged"):
        shutil.copytree(runs / "weak", name)
    info = json.loads(Path("other/run.json").read_text())
    info["data_fingerprint"]["train"] = "other"
    Path("other/run.json").write_text(json.dumps(info))
    events = rows_of("moved", "events.jsonl")
    rewrite("moved", "events.jsonl", [*events, events[0] | {"step": 4, "hardware": "8 x cpu"}])
    Path("damaged/run.json").write_text("{")
    rows = by_name(analyze([runs / "one", "other", "moved", "damaged"]))
    assert rows["other"]["weak_scaling"] and "other data" in str(rows["other"]["unknown"])
    assert rows["moved"]["unknown"]["chips"] == "the run moved between 2 x cpu and 8 x cpu"
    assert "or is damaged" in rows["damaged"]["unknown"]["minutes_to_train"]
    with pytest.raises(InputError, match="--calibrate moved: the run moved between"):
        plan(None, TINY, on="cpu-2", calibrate="moved")

    # A table of them keeps them as far apart.
    analyze([runs / "one", "other", runs / "strong"], csv="table.csv")
    rows = by_name(analyze("table.csv"))
    assert rows["strong"]["convergence_scaling"] and not rows["other"]["convergence_scaling"]


def test_runs_on_the_same_chips_have_no_scaling(runs):
    shutil.copytree(runs / "strong", "twin")
    result = analyze([runs / "strong", "twin", runs / "weak"], html="page.html")
    for row in result["systems"]:
        assert [row[f"{kind}_scaling"] for kind in ("strong", "weak", "convergence")] == [None] * 3
    assert "on the same number of chips" in result["findings"][0]
    assert "scaling" not in result["findings"][0]

    rows = by_name(analyze([runs / "one", runs / "strong", "twin"], base="strong"))
    assert [rows[name]["strong_scaling"] is None for name in ("one", "twin")] == [False, True]


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "events.jsonl", "checkpoints/1"])
def test_no_output_takes_the_place_of_a_runs_file_even_if_that_is_empty_or_to_come(runs, name):
    shutil.copytree(runs / "one", "run")
    Path("run/events.jsonl").write_text("")
    with pytest.raises(InputError, match=f"--csv run/{name} would overwrite"):
        analyze("run", csv=f"run/{name}")


def test_another_optimizer_is_not_credited_to_the_chips(runs):
    shutil.copytree(runs / "strong", "muon")
    config = Path("muon/config.yaml")
    config.write_text(config.read_text().replace("name: adamw", "name: muon"))
    row = by_name(analyze([runs / "one", "muon"]))["muon"]
    assert "optimizer" in row["unknown"]["convergence_scaling"]


def test_a_run_with_steps_missing_has_no_time_to_train(runs):
    shutil.copytree(runs / "one", "run")
    rewrite("run", "metrics.jsonl", rows_of("run")[2:])
    (row,) = analyze("run", html="run/report.html")["systems"]
    assert "leave out 2 of the steps" in row["unknown"]["minutes_to_train"]


@pytest.mark.parametrize(
    "damage",
    [
        {"data_fingerprint": None},
        {"flops_per_token": "many"},
        {"hardware": {"device_kind": "cpu", "chips": 0, "slices": 1}},
    ],
)
def test_a_run_with_wrong_values_in_run_json_stops_no_other(runs, damage):
    shutil.copytree(runs / "one", "damaged")
    file = Path("damaged/run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    rows = by_name(analyze([runs / "one", "damaged"]))
    assert "run.json is damaged" in rows["damaged"]["unknown"]["minutes_to_train"]
    assert rows["one"]["minutes_to_train"]


def test_a_ramped_runs_rate_counts_each_steps_own_batch(runs):
    shutil.copytree(runs / "one", "run")
    config = load_config("run/config.yaml", ["data.start_batch_size=2", "data.ramp_steps=2"])
    Path("run/config.yaml").write_text(dump_config(config))
    tokens = accumulate(16 * batch for batch in (2, 4, 8, 8))
    rows = [{"step": n, "tokens": total, "step_seconds": 1} for n, total in enumerate(tokens, 1)]
    rewrite("run", "metrics.jsonl", rows)
    assert analyze("run")["systems"][0]["tokens_per_second"] == 16 * 22 / 4


def test_steps_count_once_and_missing_ones_are_pointed_out(runs):
    shutil.copytree(runs / "one", "run")
    rows = [{"step": n, "tokens": 128 * n, "step_seconds": 1} for n in (1, 2, 3, 2, 3, 5)]
    rewrite("run", "metrics.jsonl", rows)
    # The third start found the newer checkpoint damaged, and went back to an older one.
    starts = [{"event": "start", "time": t, "step": n} for t, n in ((0, 0), (10, 3), (20, 1))]
    taken = [(3, 1, 1), (5, 3, 2), (15, 4, 1), (25, 5, 3)]
    steps = [{"event": "steps", "time": t, "step": n, "seconds": s} for t, n, s in taken]
    rewrite("run", "events.jsonl", [*starts, *steps, {"event": "stop", "time": float("inf")}])
    (row,) = analyze("run")["systems"]
    assert (row["wall_seconds"]["steps"], row["skipped_lines"]) == (4, 1)
    assert "leave out 1 of the steps" in row["notes"][0]
    rewrite("run", "events.jsonl", [{"event": "start", "time": 0, "step": 9}])
    assert analyze("run")["systems"][0]["goodput"] is None


def test_a_runs_page_charts_its_own_metrics_and_none_of_the_fixed_ones(runs):
    keys = ["model.experts=4", "optim.noise_scale=true", "optim.accumulate=2", "run.steps=4"]
    train(f"data.train={write_corpus()}", *keys, "run.dir=run")
    charts, rows = charts_of("run/report.html"), rows_of("run")
    own = ["balance_loss", "expert_load_max", "expert_load_min", "noise_scale", "router_z_loss"]
    assert [title for title in charts if title in rows[-1]] == own
    (line,) = charts["balance_loss"]
    assert line["x"] == [row["tokens"] for row in rows]
    assert line["y"] == [row["balance_loss"] for row in rows]


def test_a_metric_is_charted_for_the_runs_that_have_it_in_at_most_500_points(runs):
    name = "</script><b>&%{y}"
    for run in ("with", "without"):
        shutil.copytree(runs / "one", run)
    steps = [{"step": n, "tokens": 128 * n, "step_seconds": 1, "loss": 3} for n in range(1, 1001)]
    rewrite("with", "metrics.jsonl", [row | {name: row["step"]} for row in steps])
    analyze(["with", "without"], html="page.html")
    (line,) = charts_of("page.html")[name]
    assert line["name"] == "with" and line["y"] == [n + 0.5 for n in range(1, 1000, 2)]
