"""Each native kernel's rate on the 36M model's shapes, as a share of the cores' peak, beside XLA's.

The peaks are measured too: that of arithmetic by a loop of multiply-adds on every core, which needs
g++, and that of memory by the read that `generate` takes its `mbu` against. The first is the
vector units', which AMX's matmul passes.
"""

import os
import subprocess
import tempfile
import timeit
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from train_speed import cpu_name

from slicewise.inference.bandwidth import peak_bandwidth
from slicewise.ops import int16, native, rows
from slicewise.ops.attention import Scoring, attention
from slicewise.ops.matvec import matvec
from slicewise.ops.native_linear import Held, linear
from slicewise.parallel.backend import restart_with_huge_pages
from slicewise.parallel.mesh import make_mesh
from slicewise.spec.axes import MESH_AXES

_PEAK = """
#include <chrono>
#include <cstdio>
using Floats = float __attribute__((vector_size(4 * LANES)));
int main(int count, char**) {
  Floats sums[12], x = 0.5f * count - Floats{};
  for (int i = 0; i < 12; i++) sums[i] = x + float(i);
  auto began = std::chrono::steady_clock::now();
  for (int turn = 0; turn < 100000000; turn++) {
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = sums[i] * x + x;
  }
  _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) asm volatile("" : : "v"(sums[i]));
  std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  std::printf("%g", 1e8 * 12 * 2 * LANES / took.count());
}
"""


def float32_peak() -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O2", "-march=native", f"-DLANES={native.LANES}", "-xc++", "-"]
        subprocess.run(["g++", *options, "-o", f"{folder}/peak"], input=_PEAK.encode(), check=True)

        def all_cores() -> float:
            start = partial(subprocess.Popen, f"{folder}/peak", stdout=subprocess.PIPE)
            return sum(
                float(one.communicate()[0]) for one in [start() for _ in os.sched_getaffinity(0)]
            )

        return max(all_cores() for _ in range(3))


def seconds(function, *arrays) -> float:
    run = jax.jit(function)
    return min(timeit.repeat(lambda: jax.block_until_ready(run(*arrays)), number=1, repeat=8))


def normal(*shape: int) -> jax.Array:
    return jnp.array(np.random.default_rng(0).standard_normal(shape, np.float32))


def show(name: str, work: float, peak: float, ours: float, xla: float) -> None:
    print(f"{name:48}{work / ours / 1e9:6.0f}{work / ours / peak:7.0%}{xla / ours:7.2f}")


def matmuls(peak: float) -> None:
    def rounded(a, b):
        return int16.multiply((int16.left(a, 1), int16.right(b, 0)))

    for m, k, n in [(2048, 512, 1408), (512, 2048, 1408), (512, 512, 16_384)]:
        a, b = normal(m, k), normal(k, n)
        xla = min(
            seconds(partial(jnp.dot, preferred_element_type="float32"), a.astype(x), b.astype(x))
            for x in ("float32", "bfloat16")
        )
        show(
            f"int16 matmul {m} x {k} x {n}, with rounding",
            2 * m * k * n,
            2 * peak,
            seconds(rounded, a, b),
            xla,
        )


def attentions(peak: float) -> None:
    def both_passes(kernel, q, segments):
        attend = partial(attention, segments=segments, kernel=kernel, scoring=Scoring())
        out, backward = jax.vjp(attend, q, q, q)
        return backward(out)

    for batch, seq, length in [(4, 512, 512), (1, 4096, 4096), (1, 4096, 400)]:
        arrays = (
            normal(batch, seq, 8, 64),
            np.tile(np.arange(seq, dtype=np.int32) // length, (batch, 1)),
        )
        pairs = batch * (np.arange(seq) % length + 1).sum()  # of a query and a key that it sees
        times = (seconds(partial(both_passes, name), *arrays) for name in ("native", "blocked"))
        show(
            f"Attention {batch} x {seq}, documents of {length}",
            7 * 2 * 8 * 64 * pairs,
            peak,
            *times,
        )


def passes(peak: float) -> None:
    """Bound by memory, so their rates are of bytes. Each runs in a loop, which reuses its pages."""

    def looped(turn, x, *others) -> float:
        return (
            seconds(
                lambda x, *y: jax.lax.fori_loop(0, 10, lambda n, x: turn(turn(x, *y), *y), x),
                x,
                *others,
            )
            / 20
        )

    x, by = normal(8, 4096, 8, 64), (normal(8, 4096, 1, 32) / 2,) * 2
    for name, turn, arrays in [
        ("RMSNorm", partial(rows.rms_norm, eps=1e-5), (x.reshape(-1, 512), jnp.ones(512))),
        ("Rotation", rows.rotate, (x, by)),
    ]:
        times = (looped(partial(turn, integers=how), *arrays) for how in ("int16", "none"))
        show(f"{name}, bytes", 2 * x.nbytes, peak, *times)

    def decode(product, x, stack):
        return jax.lax.fori_loop(0, len(stack), lambda n, x: product(x, stack, n) / 32, x)

    stack = normal(128, 1024, 1024).astype(jnp.bfloat16).view(jnp.uint16)
    ways = lambda x, *at: linear(x, [Held(*at)])[0], lambda x, stack, n: matvec(x, stack[n])
    times = (seconds(partial(decode, way), normal(1, 1, 1024), stack) for way in ways)
    show("A row by bf16 matrices, bytes", stack.nbytes, peak, *times)


def main() -> None:
    restart_with_huge_pages()
    peak = float32_peak()
    mesh = make_mesh(dict.fromkeys(MESH_AXES, 1), jax.devices()[:1])
    bandwidth = peak_bandwidth(mesh)
    print(f"{cpu_name()}: {peak / 1e9:.0f} GFLOP/s in float32, and twice that in int16")
    print(f"Memory: {bandwidth / 1e9:.0f} GB/s")
    print(f"{'':48}{'G/s':>6}{'Share':>7} Over XLA")
    with jax.set_mesh(mesh):
        matmuls(peak)
        attentions(peak)
        passes(bandwidth)


if __name__ == "__main__":
    main()
