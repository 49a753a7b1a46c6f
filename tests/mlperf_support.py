"""Made-up MLPerf results, in the published layout."""

import json
from pathlib import Path


def event(seconds, key, value=None, **metadata):
    row = {"namespace": "", "time_ms": 1_700_000_000_000 + round(seconds * 1000), "key": key}
    row |= {"event_type": "POINT_IN_TIME", "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(row)}\n"


def log_lines(minutes, status="success", benchmark="llama31_8b", batch=32, samples=4000):
    """Four evaluations. The first stretch takes 40% of the time, and the others 20% each."""
    facts = {"submission_benchmark": benchmark, "global_batch_size": batch}
    lines = [
        event(-9, key, value) for key, value in (facts | {"max_sequence_length": 8192}).items()
    ]
    lines.append(event(0, "run_start"))
    for index, share in enumerate((0.4, 0.6, 0.8, 1.0), 1):
        count = index * samples // 4
        lines.append(event(share * minutes * 60, "eval_accuracy", 8 - index, samples_count=count))
    return lines + [event(minutes * 60, "run_stop", status=status)] * bool(status)


def write_result(name, runs, chips=8, chip="NVIDIA H100-SXM5-80GB", home="v9.0/Acme", **keys):
    """Each run is its minutes, or its lines."""
    folder = Path(home, "results", name, keys.get("benchmark", "llama31_8b"))
    folder.mkdir(parents=True)
    for index, run in enumerate(runs):
        lines = run if isinstance(run, list) else log_lines(run, **keys)
        (folder / f"result_{index}.txt").write_text("".join(lines))
    if chip:
        about = {"number_of_nodes": str(chips // 4), "accelerators_per_node": "4"}
        about |= {"accelerator_model_name": chip, "submitter": Path(home).name}
        Path(home, "systems").mkdir(exist_ok=True)
        Path(home, "systems", f"{name}.json").write_text(json.dumps(about))
    return folder


def by_name(result):
    return {row["name"]: row for row in result["systems"]}
