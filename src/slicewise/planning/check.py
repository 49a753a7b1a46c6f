"""The planner's error on a table of measured runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slicewise.planning.published import Run
from slicewise.planning.step import step_seconds


def check(runs: Sequence[Run], fit: Mapping[str, Any] | None = None) -> dict[str, Any]:
    rows = []
    for run in runs:
        seconds = step_seconds(run.job, fit) if run.job else None
        rows.append(
            {
                "id": run.id,
                "group": run.group,
                "predicted_step_seconds": seconds,
                "step_seconds": run.seconds,
                "error": seconds / run.seconds - 1 if seconds and run.seconds else None,
                "notes": run.notes,
            }
        )
    return summary(rows)


def summary(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    groups = [
        {"group": group} | _errors([row for row in rows if row["group"] == group])
        for group in dict.fromkeys(row["group"] for row in rows)
    ]
    return {"runs": rows, "groups": groups} | _errors(rows)


def _errors(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    errors = np.array([row["error"] for row in rows if row["error"] is not None])
    measures = {
        "median_error": lambda: np.median(abs(errors)),
        "mean_error": lambda: abs(errors).mean(),
        "p90_error": lambda: np.quantile(abs(errors), 0.9),
        "bias": lambda: np.median(errors),
    }
    found = {name: float(value()) if len(errors) else None for name, value in measures.items()}
    return {"compared": len(errors)} | found
