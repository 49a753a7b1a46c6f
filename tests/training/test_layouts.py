import pytest
from support import column, train, write_corpus

pytestmark = pytest.mark.slow

LAYOUTS = [
    "mesh.ici.fsdp=8",
    "mesh.ici.data=8",
    "mesh.ici.tensor=8",
    "mesh.dcn.data=8",
    "mesh.dcn.fsdp=8",
    "mesh.ici.data=2 mesh.ici.fsdp=2 mesh.ici.tensor=2",
    "mesh.slices=2 mesh.ici.tensor=2",
    "mesh.dcn.data=2 mesh.dcn.fsdp=2 mesh.ici.fsdp=2",
    "mesh.dcn.fsdp=2 mesh.ici.data=2 mesh.ici.tensor=2",
]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_five_steps_on_eight_devices_match_one_device(layout, accumulate):
    keys = [f"data.train={write_corpus()}", "data.batch_size=16", "run.steps=5", "model.heads=8"]
    keys += ["optim.name=sgd", "optim.lr=0.1", "optim.clip_norm=0"]
    train(*keys, "run.dir=one")
    train(*keys, *layout.split(), f"optim.accumulate={accumulate}", "run.dir=many", devices=8)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column("many", key) == pytest.approx(column("one", key), abs=1e-4)
