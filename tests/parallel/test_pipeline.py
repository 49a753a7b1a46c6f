import pytest

from slicewise.parallel.pipeline import _schedule
from slicewise.spec.config_file import load_config
from slicewise.spec.mesh import mesh_shape
from slicewise.training.report import mesh_facts


@pytest.mark.parametrize(
    ("stages", "microbatches", "interleave"), [(2, 3, 1), (4, 8, 3), (3, 3, 2)]
)
def test_the_printed_bubble_is_the_schedules_and_each_hand_over_is_on_time(
    stages, microbatches, interleave
):
    microbatch, lap, busy = _schedule(stages, microbatches, interleave)
    for one in range(microbatches):
        ticks = [
            (busy[stage] & (microbatch[stage] == one) & (lap[stage] == n)).nonzero()[0].item()
            for n in range(interleave)
            for stage in range(stages)
        ]
        assert ticks == list(range(ticks[0], ticks[0] + stages * interleave))
    keys = {
        "model.layers": stages * interleave,
        "mesh.ici.pipeline": stages,
        "compute.interleave": interleave,
    }
    config = load_config(keys | {"data.batch_size": microbatches})
    printed = mesh_facts(config, mesh_shape(config, stages, 1))["Pipeline"]
    assert printed.endswith(f"a bubble of {1 - busy.mean():.1%}")
