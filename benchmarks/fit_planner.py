"""Fit the planner's constants to published runs, and measure its error on runs left out.

    python benchmarks/fit_planner.py [--write]

With --write it replaces src/slicewise/planning/constants.json and docs/planning.svg.
"""

import json
import math
import re
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, logit

from slicewise.planning.clusters import Catalogue
from slicewise.planning.compute import Compute
from slicewise.planning.job import Workload
from slicewise.planning.published import check, read_runs, summary
from slicewise.planning.search import Search
from slicewise.planning.step import BORROWED_FROM, Constants, Work, count_work, step_parts
from slicewise.planning.traffic import Traffic
from slicewise.spec.config_file import make_config

ROOT = Path(__file__).parents[1]
RUNS = ROOT / "benchmarks/published_runs.csv"

# What is expected of each constant before any run is seen. Then how far its log-odds may stray from
# that (a standard deviation): for all runs, for an accelerator, for a stack, and for a pair.
PRIORS = {
    "matmul": (0.8, 0.5, 0.4, 0.15, 0.2),
    "eight_bit": (0.75, 0.5, 0.4, 0.4, 0),
    "experts": (0.7, 0.7, 0.5, 0, 0),
    "attention": (0.5, 0.15, 0, 0.25, 0.4),
    "scores": (0.7, 0.7, 0.7, 0, 0),
    "streaming": (0.6, 0.5, 0.3, 0.7, 0.2),
    "routing": (0.3, 1, 0.5, 0, 0),
    "ici": (0.75, 0.5, 0.4, 0, 0),
    "dcn": (0.6, 0.5, 0.2, 0.2, 0.7),
    "overlap": (0.7, 0.7, 0.5, 0.5, 0),
    "tensor_overlap": (0.3, 0.5, 0.3, 0.5, 1.5),
    "in_step": (0.99, 0.5, 0.3, 0.3, 0.5),
}
NOISE = 0.03  # of a run's time. A larger miss counts by its size, not by its square.

# Google's GPT-3 175B in MLPerf Training 4.1, in int8: the slice, how many, the batch, and the
# steady tokens a second that `slicewise analyze` finds. The logs don't give the layouts.
MLPERF = {
    "tpu-v6e": [
        ("v6e-256", 2, 1536, 198_337),
        ("v6e-256", 4, 2048, 390_752),
        ("v6e-256", 8, 4096, 780_481),
        ("v6e-256", 12, 6144, 1_166_624),
    ],
    "tpu-v5p": [
        ("v5p-4096", 1, 4096, 745_753),
        ("v5p-8192", 1, 4096, 1_358_076),
        ("v5p-12288", 1, 6144, 2_100_215),
    ],
}


def names(run):
    chip, stack = run.job.placement.cluster.chip.name, run.job.placement.stack
    return [
        ("usual", ""),
        ("accelerators", chip),
        ("stacks", stack),
        ("pairs", f"{stack} on {chip}"),
    ]


def fit(runs, works):
    """The most probable constants, by Gauss-Newton steps on the logarithm of the time."""
    fields = list(zip(*(works[run.id] for run in runs), strict=True))
    work = Work(
        Compute(*np.transpose(fields[0])),
        Traffic(*np.transpose(fields[1])),
        *map(np.array, fields[2:]),
    )
    measured = np.log([run.seconds for run in runs])
    owners = sorted({(level, name) for run in runs for level, name in enumerate(names(run))})
    has = np.array([[name in names(run) for _, name in owners] for run in runs], float)
    priors = np.array([PRIORS[name] for name in Constants._fields])
    centre, spread = logit(priors[:, 0]), np.array([priors[:, 1 + level] for level, _ in owners])
    # At one sequence length, a slow attention kernel can't be told from anything else that is slow.
    for row, (_, name) in zip(spread, owners, strict=True):
        lengths = {run.job.placement.work.seq_len for run in runs if name in names(run)}
        row[Constants._fields.index("attention")] *= len(lengths) > 1
    free, shifts = spread > 0, np.zeros(spread.shape)  # in standard deviations

    def misses(odds):
        seconds = sum(step_parts(work, Constants(*expit(odds).T)).values())
        return (np.log(seconds) - measured) / NOISE

    for _ in range(20):
        odds = centre + has @ (shifts * spread)
        miss = misses(odds)
        slopes = np.transpose(
            [(misses(odds + 1e-5 * e) - miss) / 1e-5 for e in np.eye(len(centre))]
        )
        jacobian = (has[:, :, None] * slopes[:, None, :] * spread)[:, free]
        weighted = jacobian.T / np.sqrt(1 + miss**2)
        curvature = weighted @ jacobian + np.eye(free.sum())
        shifts[free] -= 0.8 * np.linalg.solve(curvature, weighted @ miss + shifts[free])

    moved = {name: row for (_, name), row in zip(owners, shifts * spread, strict=True)}

    def constants(*applying):
        return expit(centre + sum(moved[name] for name in applying)).round(4).tolist()

    found = {"version": 1, "names": Constants._fields, "usual": constants(("usual", ""))}
    for run in runs:
        usual, chip, stack, pair = names(run)
        for applying in ([usual, chip], [usual, stack], [usual, chip, stack, pair]):
            kind, name = applying[-1]
            found.setdefault(kind, {})[name] = constants(*applying)
    return found


def alike_models(runs):
    """A label for each run. Models within 7% in width and 10% in depth count as one."""
    models = [run.job.placement.work.model for run in runs]
    near = [
        [
            abs(math.log(a.width / b.width)) < 0.07
            and abs(math.log(a.layers / b.layers)) < 0.1
            and bool(a.experts) == bool(b.experts)
            for a in models
        ]
        for b in models
    ]
    return connected_components(np.array(near))[1].tolist()


def left_out(runs, works, labels):
    rows = {}
    for label in set(labels):
        others = [run for run, own in zip(runs, labels, strict=True) if own != label]
        held = [run for run, own in zip(runs, labels, strict=True) if own == label]
        rows |= {row["id"]: row for row in check(held, fit(others, works))["runs"]}
    return summary([rows[run.id] for run in runs])


def mlperf_rate(found, name, slices, batch):
    """Of the layout that the planner finds best."""
    keys = {"model.preset": "gpt3-175b", "data.seq_len": 2048, "data.batch_size": batch}
    work = Workload(make_config(keys | {"compute.quantize": "int8"}))
    search = Search(work, Catalogue().cluster(name, slices), keys, found)
    return batch * 2048 / search.best(1)[0].seconds


def fit_int8(found):
    """One constant for each accelerator, from its smallest system. Gives every system's error."""
    errors, place = {}, Constants._fields.index("eight_bit")
    for chip, systems in MLPERF.items():
        constants = found["pairs"][f"{BORROWED_FROM} on {chip}"]

        def miss(value, system=systems[0], constants=constants):
            constants[place] = round(value, 4)
            return mlperf_rate(found, *system[:3]) / system[3] - 1

        value = brentq(miss, 0.2, 0.99, xtol=2e-3)
        errors |= {f"{s[1]} x {s[0]}": miss(value, s) for s in systems}
    return errors


def plot(rows):
    def place(seconds):
        return 60 + 120 * (math.log10(seconds) + 1)

    text = 'font-family="sans-serif" font-size="13" fill="#333" text-anchor="middle"'
    parts = ['<rect width="520" height="520" fill="#fff"/>']
    for tick in (0.1, 1, 10, 100):
        at = place(tick)
        parts += [
            f'<path d="M{at} 20V460M60 {520 - at}H500" stroke="#ddd"/>',
            f'<text x="{at}" y="478" {text}>{tick}</text>',
            f'<text x="42" y="{524 - at}" {text}>{tick}</text>',
        ]
    for ratio, dash in ((1, "none"), (1.2, "3"), (0.8, "3")):
        ends = " ".join(f"{place(s):.1f} {520 - place(s * ratio):.1f}" for s in (0.125, 380))
        parts.append(f'<path d="M{ends}" stroke="#888" stroke-dasharray="{dash}"/>')
    for row, on_tpu in rows:
        x, y = place(row["step_seconds"]), 520 - place(row["predicted_step_seconds"])
        colour = "#2f7ed8" if on_tpu else "#e8710a"
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}" opacity=".6"/>')
    parts += [
        f'<text x="280" y="504" {text}>Measured seconds a step</text>',
        f'<text transform="translate(18 240) rotate(-90)" {text}>Predicted, left out</text>',
        f'<text x="180" y="44" {text}><tspan fill="#2f7ed8">TPUs</tspan>, '
        '<tspan fill="#e8710a">GPUs</tspan>; dotted at 20%</text>',
    ]
    return "\n".join(
        ['<svg xmlns="http://www.w3.org/2000/svg" width="520" height="520">', *parts, "</svg>\n"]
    )


def main():
    runs = read_runs(RUNS, Catalogue())
    works = {run.id: count_work(run.job) for run in runs}
    found = fit(runs, works)
    inside, outside = check(runs, found), left_out(runs, works, alike_models(runs))
    unseen = left_out(runs, works, [run.group for run in runs])
    print(f"{len(set(alike_models(runs)))} sets of models")
    print(
        "| Group | Runs | Fitted, mean | Left out, median | mean | 90th | Group left out, median |"
    )
    for a, b, c in zip(*([*one["groups"], one] for one in (inside, outside, unseen)), strict=True):
        errors = [
            a["mean_error"],
            b["median_error"],
            b["mean_error"],
            b["p90_error"],
            c["median_error"],
        ]
        print(f"| {a.get('group', 'All')} | {a['compared']} |", *(f"{e:.1%} |" for e in errors))
    print(f"With a group left out, the 90th percentile is {unseen['p90_error']:.1%}")
    for system, error in fit_int8(found).items():
        print(f"MLPerf, {system}: {error:+.1%} in throughput")

    ratios = [1 / (1 + row["error"]) for row in outside["runs"]]
    found["range"] = np.quantile(ratios, [0.05, 0.95]).round(3).tolist()
    found["left_out"] = {key: round(outside[key], 4) for key in ("median_error", "p90_error")}
    if "--write" in sys.argv:
        text = re.sub(
            r"\[[^\]]*\]", lambda m: json.dumps(json.loads(m[0])), json.dumps(found, indent=1)
        )
        (ROOT / "src/slicewise/planning/constants.json").write_text(text + "\n")
        on_tpu = [bool(run.job.placement.cluster.chip.torus_axes) for run in runs]
        (ROOT / "docs/planning.svg").write_text(plot(zip(outside["runs"], on_tpu, strict=True)))


if __name__ == "__main__":
    main()
