"""How far the gradients in each half precision are from float32's, on real text.

    python benchmarks/gradient_error.py TEXT_FILE model.load=HuggingFaceTB/SmolLM2-135M-Instruct

Any keys of `train` may follow the file.
"""

import sys
from pathlib import Path

import jax
import numpy as np

from slicewise.data.corpus import tokenizer_for
from slicewise.data.packing import pack
from slicewise.families.source import open_source
from slicewise.intake.resolve import resolve_config
from slicewise.parallel.devices import start_devices
from slicewise.parallel.mesh import on_devices
from slicewise.training.program import Program
from slicewise.training.state import initial_state, read_frozen
from slicewise.training.step import objective_of, with_seeds


def gradients(text: str, keys: list[str]) -> tuple[float, dict[str, np.ndarray]]:
    config = resolve_config(None, ["data.batch_size=2", "data.seq_len=256", *keys])
    program, (rows, length) = (
        Program.on(config, start_devices()[:1]),
        (config.data.batch_size, config.data.seq_len + 1),
    )
    ids = np.array(tokenizer_for(config.data).encode([text])[0][: rows * length]).reshape(
        rows, length
    )
    batch = pack([(row, np.zeros(length, bool)) for row in ids], length - 1)

    def loss(weights, frozen, batch):
        return (
            objective_of(program)(weights, frozen, with_seeds(batch, np.uint32(0)))
            .minimized[0]
            .value
        )

    with jax.set_mesh(program.mesh):
        base = config.model.load and open_source(config.model.load)
        weights, frozen = initial_state(program, base).weights, read_frozen(program, base)
        found = jax.jit(jax.value_and_grad(loss))(weights, frozen, on_devices(batch, program.batch))
    return jax.device_get(found)


def main() -> None:
    text, keys = Path(sys.argv[1]).read_text()[:100_000], sys.argv[2:]
    exact_loss, exact = gradients(text, [*keys, "compute.dtype=float32"])
    sizes = {path: np.linalg.norm(x) for path, x in exact.items() if x.any()}
    for dtype in ("int16", "bfloat16"):
        loss, found = gradients(text, [*keys, f"compute.dtype={dtype}"])
        errors = {path: np.linalg.norm(found[path] - exact[path]) for path in sizes}
        whole = np.linalg.norm([*errors.values()]) / np.linalg.norm([*sizes.values()])
        worst = max(sizes, key=lambda path: errors[path] / sizes[path])
        print(
            f"{dtype}: loss off by {loss - exact_loss:+.5f}, gradient by {whole:.2%}; "
            f"at most by {errors[worst] / sizes[worst]:.2%}, in {worst}"
        )


if __name__ == "__main__":
    main()
