"""The expert layer's forward and backward passes, with 8 experts and with 32, taking turns."""

import argparse
import statistics
import time

from slicewise.parallel.backend import restart_with_huge_pages
from slicewise.parallel.topology import absent_devices, prepare_compiler
from slicewise.spec.hardware import parse_slice

WIDTH, EXPERT_WIDTH, TOKENS, CHOSEN = 512, 1408, 8192, 2
ACTIVE_FLOPS = 6 * 3 * WIDTH * EXPERT_WIDTH * TOKENS * CHOSEN


def compile_layer(experts, device):
    """The compiled gradient, and a description of its arguments."""
    import jax
    import jax.numpy as jnp

    from slicewise.model.layer import Layer, Rows
    from slicewise.parallel.mesh import inference_mesh
    from slicewise.parallel.platforms import hardware_of
    from slicewise.parallel.sharding import described
    from slicewise.spec.blocks import BLOCKS
    from slicewise.spec.config import ComputeConfig
    from slicewise.spec.kernels import choose_compute
    from slicewise.spec.model import ModelConfig

    keys = {"width": WIDTH, "expert_width": EXPERT_WIDTH, "experts_per_token": CHOSEN}
    model = ModelConfig(layers=1, experts=experts, **keys)
    compute, mesh = (
        choose_compute(ComputeConfig(), hardware_of(device), model),
        inference_mesh(model, [device]),
    )

    def loss(x, weights):
        ones = jnp.ones(x.shape[:2], int)
        layer = Layer(
            model,
            compute,
            model.kinds[0],
            0,
            {"experts": weights},
            Rows(ones, ones, ones > 0),
            None,
        )
        return jnp.square(layer.run("experts", x)).sum() + layer.logs.losses["balance_loss"]

    table = BLOCKS["experts"].parameters(model)
    like = (
        described(mesh, ("batch", None, None), (8, TOKENS // 8, WIDTH), compute.dtype),
        {name: described(mesh, one.axes, one.shape, "float32") for name, one in table.items()},
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(jax.grad(loss, (0, 1))).lower(*like).compile(), like


def time_on_this_machine(turns):
    restart_with_huge_pages()
    import jax
    import numpy as np

    from slicewise.parallel.devices import start_devices

    def filled(like):
        values = np.random.default_rng(like.size).standard_normal(like.shape, np.float32) * 0.05
        return jax.device_put(values.astype(like.dtype), like.sharding)

    def seconds(run, arguments):
        started = time.perf_counter()
        jax.block_until_ready(run(*arguments))
        return time.perf_counter() - started

    layers = [compile_layer(experts, start_devices()[0]) for experts in (8, 32)]
    layers = [(run, jax.tree.map(filled, like)) for run, like in layers]
    rounds = [[seconds(*layer) for layer in layers] for _ in range(turns + 1)][1:]
    for experts, times in zip((8, 32), zip(*rounds, strict=True), strict=True):
        middle = statistics.median(times)
        print(f"{experts} experts: {middle:.2f} s, {ACTIVE_FLOPS / middle / 1e9:.0f} GFLOP/s")
    low, middle, high = statistics.quantiles(many / few for few, many in rounds)
    print(f"32 take {middle:.2f} times as long (quartiles {low:.2f} and {high:.2f})")


def count_on_a_tpu():
    prepare_compiler(target := parse_slice("v5e-1"))
    for experts in (8, 32):
        flops = compile_layer(experts, absent_devices(target, 1)[0])[0].cost_analysis()["flops"]
        print(f"{experts} experts, compiled over active FLOPs: {flops / ACTIVE_FLOPS:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--tpu-flops", action="store_true", help="compile for a TPU instead")
    options = parser.parse_args()
    count_on_a_tpu() if options.tpu_flops else time_on_this_machine(options.turns)
