"""Options that would take a command hours, or all the memory."""

from pathlib import Path

import pytest
from sweep_support import invoke

HUGE = 10**18
TEN = ",".join(map(str, range(1, 11)))


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("sweep seeds.yaml", "10,000"),
        ("sweep range.yaml", "10,000"),
        (f"sweep run.seed={TEN} optim.lr={TEN} run.steps={TEN} model.layers={TEN},11", "10,000"),
        (f"sweep optim.lr=1,2 --parallel {HUGE}", "256"),
        (f"sweep optim.lr=1,2 --devices {HUGE}", "1,024"),
        (f"scale --hosts 1,{HUGE}", "256"),
        (f"scale --hosts 1,{'9' * 5000} --slurm", "4,194,304"),
        (f"scale --hosts 1,2 --devices {HUGE}", "1,024"),
        (f"launch --hosts {HUGE}", "256"),
        (f"launch --hosts 2 --devices {HUGE}", "1,024"),
        (f"plan --on cpu-{HUGE}", "4,194,304"),
        (f"plan --on v6e-256 --slices {HUGE}", "4,194,304"),
        ("plan --on v6e-256 mesh.slices=1e6", "4,194,304"),
        (f"plan --on v6e-256 --top {HUGE}", "1,000"),
        (f"plan --on v6e-256 --slices {','.join(map(str, range(1, 2000)))}", "1,000"),
        ("plan --on v6e-256 data.batch_size=1e18", "16,777,216"),
        ("compile --on v6e-256 --slices 1000", "131,072"),
        (f"train --devices {HUGE}", "1,024"),
    ],
    ids=lambda text: text[:50],
)
def test_a_huge_number_is_refused_before_any_work(line, limit):
    Path("seeds.yaml").write_text("sweep: {seeds: 1000000000}")
    Path("range.yaml").write_text("sweep: {optim.lr: {from: 1, to: 2, count: 1e9}}")
    assert f"past the limit of {limit};" in invoke(*line.split(), code=2)[1]
    assert not Path("runs").exists()
