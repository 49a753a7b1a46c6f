"""Milliseconds that Muon takes for one layer of the speedrun recipe."""

from functools import partial

import jax
from kernel_speed import normal, seconds
from train_speed import cpu_name

from slicewise.cli.shared import read_config
from slicewise.parallel.backend import restart_with_huge_pages
from slicewise.parallel.devices import start_devices
from slicewise.parallel.mesh import make_mesh
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.parameters import parameter_table
from slicewise.training.muon import scale_by_muon


def milliseconds(layers: int, polar_steps: int, dtype: str) -> float:
    table = parameter_table(read_config(["speedrun", f"model.layers={layers}"]).model)
    gradients = {path: normal(*one.shape) for path, one in table.items() if one.role == "matrix"}
    muon = scale_by_muon(0.9, polar_steps)
    update = partial(muon.update, dtype=dtype)
    return 1e3 * seconds(update, gradients, muon.init(gradients)) / layers


if __name__ == "__main__":
    restart_with_huge_pages()
    start_devices(1)
    jax.set_mesh(make_mesh(dict.fromkeys(MESH_AXES, 1), jax.devices()[:1]))
    print(f"{cpu_name()}; widths 128 and 512")
    for steps, name in ((0, "Five iterations"), (3, "Three steps")):
        for dtype in ("float32", "int16"):
            found = (f"{milliseconds(layers, steps, dtype):.1f}" for layers in (2, 8))
            print(f"{name}, {dtype}:", *found)
