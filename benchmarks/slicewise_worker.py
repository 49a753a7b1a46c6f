"""Slicewise for train_speed.py: the step of `slicewise train`, with the settings that it uses."""

import json
import os
import sys
import time

from slicewise.parallel.backend import restart_with_huge_pages, return_free_memory


def main() -> None:
    restart_with_huge_pages()
    import jax

    from slicewise.data.datasets import TrainSet
    from slicewise.data.order import Mixture
    from slicewise.data.packing import Span
    from slicewise.data.store import Synthetic
    from slicewise.parallel.devices import start_devices
    from slicewise.parallel.mesh import batch_reader
    from slicewise.spec.config_file import load_config
    from slicewise.spec.parameters import parameter_count
    from slicewise.training.executables import compile_train_step
    from slicewise.training.program import Program
    from slicewise.training.state import initial_state
    from slicewise.training.step import Controls

    config = load_config(json.loads(sys.argv[1]), [f"compute.quantize={sys.argv[2]}"])
    program = Program.on(config, start_devices()[:1])
    span = Span(Synthetic(config.model.vocab_size), [(0, Synthetic.tokens)])
    batch_at = batch_reader(
        TrainSet([span], Mixture([1]), config.data.seq_len, 0).batch, program.batch
    )
    with jax.set_mesh(program.mesh):
        step, state = compile_train_step(program), jax.block_until_ready(initial_state(program))
        return_free_memory()
        name = f"Slicewise, jax {jax.__version__}, {program.compute.precision}"
        facts = {
            "name": name,
            "parameters": parameter_count(config.model),
            "flops": program.flops_per_token * config.tokens_per_step,
            "platform": program.device.platform,
            "peak": program.accelerator and program.accelerator.peak_flops["bfloat16"],
            "xla_flags": os.getenv("XLA_FLAGS", ""),
        }
        print(json.dumps(facts))
        for index, _ in enumerate(sys.stdin):
            batch = batch_at(index * config.data.batch_size)
            started = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, {}, batch, Controls(3e-4).as_arguments()))
            seconds, memory = time.perf_counter() - started, program.device.memory_stats() or {}
            print(json.dumps({"seconds": seconds, "device_bytes": memory.get("peak_bytes_in_use")}))


if __name__ == "__main__":
    main()
