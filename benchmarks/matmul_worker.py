"""For train_speed.py: how long a step's FLOPs take at the rate of XLA's fastest large matmul."""

import json
import sys
import timeit
from functools import partial

import jax
import jax.numpy as jnp

SHAPES = [(2048, 1024, 2048), (2048, 512, 2816), (512, 512, 16_384)]


def rate(a: jax.Array, b: jax.Array) -> float:
    product = partial(jnp.dot, a, b, preferred_element_type=jnp.float32)
    return (
        4 * 2 * a.size * b.shape[1] / timeit.timeit(lambda: product().block_until_ready(), number=4)
    )


def main() -> None:
    flops = json.loads(sys.argv[1])
    pairs = [
        (jnp.ones((rows, summed), dtype), jnp.ones((summed, columns), dtype))
        for rows, summed, columns in SHAPES
        for dtype in ("float32", "bfloat16")
    ]
    # Chosen once: the best of each turn would be the best of the machine's noise.
    best = max(pairs, key=lambda pair: max(rate(*pair) for _ in range(3)))
    print(json.dumps({"name": f"The matmul limit, in {best[0].dtype}"}))
    for _ in sys.stdin:
        print(json.dumps({"seconds": flops * sum(1 / rate(*best) for _ in range(3)) / 3}))


if __name__ == "__main__":
    main()
