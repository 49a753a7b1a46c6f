"""Slicewise for the speed benchmarks: the step of `slicewise train`, with its settings."""

import json
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

import web_rows

from slicewise.parallel.backend import restart_with_huge_pages, return_free_memory


def busiest(folder: str) -> dict[str, float]:
    """The seconds of each kernel in a trace: a GPU's streams, or else the CPU's operations."""
    from jax.profiler import ProfileData

    trace = ProfileData.from_file(str(max(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in trace.planes for line in plane.lines]
    streams = [line for line in lines if line.name.startswith("Stream")]
    seconds = Counter()
    for event in (event for line in streams or lines for event in line.events):
        if streams or re.fullmatch(r"[a-z_-]+[.\d]*", event.name):
            seconds[event.name.rstrip("0123456789._")] += event.duration_ns / 1e9
    return seconds


def main() -> None:
    restart_with_huge_pages()
    import jax

    from slicewise.data.batch import Batch
    from slicewise.families.catalogue import read_model
    from slicewise.families.source import open_source
    from slicewise.intake.resolve import resolve_config
    from slicewise.parallel.devices import start_devices
    from slicewise.parallel.mesh import on_devices
    from slicewise.spec.parameters import parameter_count
    from slicewise.training.executables import compile_train_step
    from slicewise.training.kernel_checks import with_sound_kernels
    from slicewise.training.program import Program
    from slicewise.training.state import initial_state, read_frozen
    from slicewise.training.step import Controls

    job = json.loads(sys.argv[1])
    sections = {name: job[name] for name in ("model", "data", "lora") if name in job}
    if "config" in job:
        sections["model"] = read_model(job["config"])[1].model_dump()
    config = resolve_config(sections, [f"compute.quantize={sys.argv[2]}", *sys.argv[3:]])
    program = with_sound_kernels(Program.on(config, start_devices()[:1]))
    with jax.set_mesh(program.mesh):
        step, state = compile_train_step(program), jax.block_until_ready(initial_state(program))
        frozen = read_frozen(program, config.model.load and open_source(config.model.load))
        return_free_memory()
        name = f"Slicewise, jax {jax.__version__}, {program.compute.precision}"
        facts = {
            "name": name,
            "parameters": parameter_count(config.model),
            "flops": program.flops_per_token * config.tokens_per_step,
            "temporary_bytes": step.memory_analysis().temp_size_in_bytes,
            "device": program.device.device_kind,
            "compute": program.describe_compute(),
            "peak": program.accelerator and program.accelerator.peak_flops["bfloat16"],
            "xla_flags": os.getenv("XLA_FLAGS", ""),
        }
        print(json.dumps(facts))
        for index, line in enumerate(sys.stdin):
            batch = Batch(**web_rows.batch(job, index))
            batch = jax.block_until_ready(on_devices(batch, program.batch))
            if folder := line.strip():
                jax.profiler.start_trace(folder)
            started = time.perf_counter()
            state, metrics = jax.block_until_ready(
                step(state, frozen, batch, Controls(3e-4).as_arguments())
            )
            seconds, memory = time.perf_counter() - started, program.device.memory_stats() or {}
            reply = {"seconds": seconds, "device_bytes": memory.get("peak_bytes_in_use")}
            if folder:
                jax.profiler.stop_trace()
                reply["kernels"] = busiest(folder)
            print(json.dumps(reply | {"loss": float(metrics["loss"])}))


if __name__ == "__main__":
    main()
