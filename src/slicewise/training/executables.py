"""All that a run executes: compiled while the run loads, or read from a saved file."""

import io
import json
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from slicewise.report.outputs import is_saved_step, option_output
from slicewise.spec.config_file import flatten
from slicewise.spec.errors import InputError
from slicewise.training.program import Program
from slicewise.training.step import Controls

VERSION = 1
_OUTER = "outer"
# The loop applies these, so one executable serves any value of them.
_AT_RUN_TIME = {
    "model": {"preset", "load", "init_std"},
    "optim": {"lr", "warmup_steps", "schedule", "final_lr_fraction", "decay_fraction"},
    "compute": {"executable"},
}


@dataclass(frozen=True)
class Executables:
    steps: dict[int, jax.stages.Compiled]  # for each batch size of the run
    outer: jax.stages.Compiled | None  # DiLoCo's
    seconds: float


def compile_all(program: Program) -> Executables:
    started = time.perf_counter()
    steps = {size: program.at(size).compile() for _, size in program.config.data.ramp}
    return Executables(steps, program.compile_outer(), time.perf_counter() - started)


def start_compiling(program: Program) -> "Future[Executables]":
    """The compiler needs neither data nor weights, so they are read meanwhile."""
    file = program.config.compute.executable
    header = _matching_header(program, file) if file else None
    pool = ThreadPoolExecutor(1, thread_name_prefix="compiler")
    work = pool.submit(_load, program, file, header) if file else pool.submit(compile_all, program)
    pool.shutdown(wait=False)
    return work


def save(program: Program, executables: Executables, file: str) -> None:
    named = {str(size): step for size, step in executables.steps.items()}
    figures = {name: list(step.out_info[1]) for name, step in named.items()}
    header = {"version": VERSION, "made_for": _made_for(program), "figures": figures}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", json.dumps(header, indent=2))
        for name, compiled in (named | {_OUTER: executables.outer}).items():
            if compiled:
                archive.writestr(name, serialize(compiled)[0])
    output = option_output("save", file)
    output.check(is_saved_step)
    output.write(content.getvalue())


def _made_for(program: Program) -> dict[str, Any]:
    config = program.config.model_copy(update={"compute": program.compute})
    keys = config.model_dump(include={"model", "lora", "optim", "compute"}, exclude=_AT_RUN_TIME)  # type: ignore[arg-type]
    tpu = program.device.platform == "tpu" and find_spec("libtpu")
    facts = flatten(keys) | {
        "data.seq_len": config.data.seq_len,
        "batch sizes": [size for _, size in config.data.ramp],
        "diloco": config.diloco.sync_every and [config.diloco.lr, config.diloco.momentum],
        "the mesh": {axis: size for axis, size in program.mesh.shape.items() if size > 1},
        "the chip": program.accelerator.name if program.accelerator else program.device.device_kind,
        **{name: version(name) for name in ["slicewise", "jax", "jaxlib", *["libtpu"] * bool(tpu)]},
    }
    return dict(json.loads(json.dumps(facts)))


def _matching_header(program: Program, file: str) -> dict[str, Any]:
    remedy = "make it again with slicewise compile --save, or unset compute.executable"
    try:
        with zipfile.ZipFile(Path(file).expanduser()) as archive:
            header: dict[str, Any] = json.loads(archive.read("header.json"))
            if header["version"] != VERSION or archive.testzip():
                raise ValueError("it is damaged, or of another version")
            made_for = dict(header["made_for"])
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"compute.executable={file} can't be read ({error}); {remedy}") from None
    differences = [
        f"{key}={made_for.get(key)}, not {now}"
        for key, now in _made_for(program).items()
        if made_for.get(key) != now
    ]
    if differences:
        raise InputError(f"{file} was compiled for {'; '.join(differences)}: {remedy}")
    return header


def _load(program: Program, file: str, header: Any) -> Executables:
    """This unpickles, so the file must be one that the user has named."""
    started, memory, devices = time.perf_counter(), program.memory, list(program.mesh.devices.flat)
    with zipfile.ZipFile(Path(file).expanduser()) as archive:

        def read(name: str, arguments: tuple[Any, ...], results: Any) -> jax.stages.Compiled:
            trees = jax.tree.structure((arguments, {})), jax.tree.structure(results)
            return deserialize_and_load(archive.read(name), *trees, devices[0].client, devices)

        arguments = (memory.state, memory.frozen, program.batch, Controls(0))
        steps = {
            int(size): read(size, arguments, (memory.state, dict.fromkeys(figures, 0)))
            for size, figures in header["figures"].items()
        }
        has_outer = _OUTER in archive.namelist()
        outer = read(_OUTER, (memory.state,), memory.state) if has_outer else None
    return Executables(steps, outer, time.perf_counter() - started)
