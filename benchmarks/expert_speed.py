"""The expert layer's forward and backward passes: timed with 8 experts and with 32, or counted."""

import argparse
import statistics
import time

from slicewise.parallel.backend import restart_with_huge_pages
from slicewise.parallel.collectives import find_collectives
from slicewise.parallel.topology import absent_devices, prepare_compiler
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.hardware import parse_slice
from slicewise.spec.model import LayerKind, ModelConfig

WIDTH, EXPERT_WIDTH, TOKENS, CHOSEN = 512, 1408, 8192, 2
ACTIVE_FLOPS = 6 * 3 * WIDTH * EXPERT_WIDTH * TOKENS * CHOSEN


def compile_layer(model, mesh, rows, length, remat="none"):
    """The compiled gradient, and a description of its arguments."""
    import jax
    import jax.numpy as jnp

    from slicewise.model.layer import Layer, Rows
    from slicewise.parallel.platforms import compiler_options, hardware_of
    from slicewise.parallel.sharding import described
    from slicewise.spec.blocks import BLOCKS
    from slicewise.spec.config import ComputeConfig
    from slicewise.spec.kernels import choose_compute

    hardware = hardware_of(mesh.devices.flat[0])
    compute = choose_compute(ComputeConfig(), hardware, model)

    def loss(x, weights):
        ones = jnp.ones_like(x[..., 0], int)
        rows = Rows(ones, ones, ones > 0)
        layer = Layer(
            model, compute, LayerKind(["experts"] * 2), 0, {"experts": weights}, rows, None
        )
        return layer.run("experts", x), layer.logs.losses["balance_loss"]

    table = BLOCKS["experts"].parameters(model)
    if remat != "none":
        kept = ("indices", *(table if remat == "matmuls" else ()))
        loss = jax.checkpoint(loss, policy=jax.checkpoint_policies.save_only_these_names(*kept))

    def total(x, weights):
        y, balance_loss = loss(x, weights)
        return jnp.square(y).sum() + balance_loss

    like = (
        described(mesh, ("batch", None, None), (rows, length, model.width), compute.floats),
        {name: described(mesh, one.axes, one.shape, "float32") for name, one in table.items()},
    )
    platform, options = hardware.platform, {}
    if platform == "gpu":
        platform, options = "cuda", compiler_options("gpu", "", compute, one_host=True)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(jax.grad(total, (0, 1))).trace(*like)
        return traced.lower(lowering_platforms=(platform,)).compile(options), like


def mesh_of(devices, **degrees):
    from slicewise.parallel.mesh import make_mesh

    return make_mesh(dict.fromkeys(MESH_AXES, 1) | degrees, devices)


def small_layer(experts, device):
    keys = {"width": WIDTH, "expert_width": EXPERT_WIDTH, "experts_per_token": CHOSEN}
    model = ModelConfig(layers=1, experts=experts, **keys)
    return compile_layer(model, mesh_of([device]), 8, TOKENS // 8)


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

    layers = [small_layer(experts, start_devices()[0]) for experts in (8, 32)]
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
        flops = small_layer(experts, absent_devices(target, 1)[0])[0].cost_analysis()["flops"]
        print(f"{experts} experts, compiled over active FLOPs: {flops / ACTIVE_FLOPS:.3f}")


def count_on_gpus(remat):
    """DeepSeek-V3's layer with four experts on each chip, so that only the degree changes. The
    least that it can hold is what one chip does for as many rows, with no exchange."""
    prepare_compiler(parse_slice("h100-8"))
    tokens, k, width = 4096, 8, 7168

    def compiled(degree, tokens, k):
        keys = {"width": width, "heads": 56, "expert_width": 2048, "experts_per_token": k}
        model, ici = ModelConfig(layers=1, experts=4 * degree, **keys), min(degree, 8)
        devices = absent_devices(parse_slice(f"h100-{ici}"), degree // ici)
        mesh = mesh_of(devices, expert=ici, dcn_expert=degree // ici)
        return compile_layer(model, mesh, degree, tokens, remat)[0]

    least_sent = (5 if remat == "full" else 4) * tokens * k * width * 2
    least_held = compiled(1, 2 * tokens, k // 2).memory_analysis().temp_size_in_bytes
    for degree in (4, 16, 64):
        layer = compiled(degree, tokens, k)
        found = find_collectives(layer.as_text())
        sent = sum(one.bytes for one in found if one.kind == "all-to-all")
        held = layer.memory_analysis().temp_size_in_bytes
        print(
            f"degree {degree}: sends {sent / 2**30:.2f} GiB, {sent / least_sent:.2f} of the least; "
            f"holds {held / 2**30:.2f} GiB, {held / least_held:.2f} of the least"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--tpu-flops", action="store_true", help="compile for a TPU instead")
    parser.add_argument(
        "--gpu-bytes",
        choices=["none", "matmuls", "full"],
        help="compile for H100s instead, with an expert axis and this compute.remat",
    )
    options = parser.parse_args()
    if options.gpu_bytes:
        count_on_gpus(options.gpu_bytes)
    elif options.tpu_flops:
        count_on_a_tpu()
    else:
        time_on_this_machine(options.turns)
