"""All that a run executes: compiled while the run loads, or read from a saved file."""

import io
import json
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from slicewise.parallel.platforms import compiler_options
from slicewise.parallel.sharding import described
from slicewise.report.outputs import is_saved_step, option_output
from slicewise.spec.blocks import blocks_of
from slicewise.spec.config import DilocoConfig
from slicewise.spec.config_file import flatten
from slicewise.spec.errors import InputError
from slicewise.spec.objectives import plugins_in
from slicewise.training import diloco
from slicewise.training.lowering import SCHEDULE, StateFunction
from slicewise.training.program import Program
from slicewise.training.state import describe_frozen, describe_state
from slicewise.training.step import Controls, Metrics, train_step

VERSION = 2
# The loop applies these, so one executable serves any value of them.
_AT_RUN_TIME = {
    "model": {"preset", "load", "init_std"},
    "optim": SCHEDULE,
    "compute": {"executable"},
}


@dataclass(frozen=True)
class Executables:
    """`executables[train_step, N]` is that function, compiled for a batch of N examples. DiLoCo's
    `streaming_step` is likewise, and its `outer_step` takes no batch, and so has 0. All are given
    the state to overwrite."""

    by_name: dict[str, jax.stages.Compiled]
    seconds: float

    def __getitem__(self, key: tuple[Callable[..., Any], int]) -> jax.stages.Compiled:
        return self.by_name[_name(*key)]

    def take_step(
        self, rounds: DilocoConfig, step: int, batch_size: int, state: Any, *inputs: Any
    ) -> tuple[Any, Metrics]:
        """Queue all that a step runs. `inputs` are the rest of `train_step`'s arguments."""
        if (fragment := diloco.fragment_at(rounds, step)) is not None:
            state, metrics = self[diloco.streaming_step, batch_size](
                state, *inputs, np.int32(fragment)
            )
            return state, metrics
        state, metrics = self[train_step, batch_size](state, *inputs)
        if rounds.sync_every and not rounds.streams and step % rounds.sync_every == 0:
            state = self[diloco.outer_step, 0](state)
        return state, metrics


def compile_all(program: Program) -> Executables:
    started, sizes = time.perf_counter(), [size for _, size in program.config.data.ramp]
    found = {_name(train_step, size): compile_train_step(program.at(size)) for size in sizes}
    if program.config.diloco.streams:
        for size in sizes:
            found[_name(diloco.streaming_step, size)] = compile_streaming_step(program.at(size))
    elif program.config.diloco.sync_every:
        state = describe_state(program)
        outer = StateFunction(_outer_step, (state,), state)
        found[_name(diloco.outer_step, 0)] = _compile(program, outer)
    return Executables(found, time.perf_counter() - started)


def with_batch_like(compiled: Executables, program: Program, batch: Any) -> Executables:
    """With its steps compiled anew, for a batch of other shapes than the objective's example."""
    started, size = time.perf_counter(), program.config.data.batch_size
    like = jax.tree.map(lambda own, x: own.update(shape=x.shape), program.step_batch, batch)
    found = {_name(train_step, size): compile_train_step(program, like)}
    if program.config.diloco.streams:
        found[_name(diloco.streaming_step, size)] = compile_streaming_step(program, like)
    return Executables(compiled.by_name | found, time.perf_counter() - started)


def compile_train_step(program: Program, batch: Any = None) -> jax.stages.Compiled:
    return _compile(program, _train_step(program, batch))


def compile_streaming_step(program: Program, batch: Any = None) -> jax.stages.Compiled:
    """One program serves all fragments."""
    arguments = (*_arguments(program, batch), described(program.mesh, (), (), np.int32))
    step = StateFunction(_streaming_step, arguments, arguments[0], has_metrics=True)
    return _compile(program, step, streams=True)


def step_bytes(compiled: jax.stages.Compiled) -> int:
    """Arguments and temporaries on each device. The results reuse the arguments' memory."""
    memory: Any = compiled.memory_analysis()
    return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)


def start_compiling(program: Program, from_file: bool = True) -> "Future[Executables]":
    """The compiler needs neither data nor weights, so they are read meanwhile."""
    file = program.config.compute.executable if from_file else None
    header = _matching_header(program, file) if file else None
    pool = ThreadPoolExecutor(1, thread_name_prefix="compiler")
    work = pool.submit(_load, program, file, header) if file else pool.submit(compile_all, program)
    pool.shutdown(wait=False)
    return work


def save(program: Program, executables: Executables, file: str) -> None:
    steps = {name: one for name, one in executables.by_name.items() if "outer_step" not in name}
    metrics = {name: list(step.out_info[1]) for name, step in steps.items()}
    header = {"version": VERSION, "made_for": _made_for(program), "figures": metrics}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", json.dumps(header, indent=2))
        for name, compiled in executables.by_name.items():
            archive.writestr(name, serialize(compiled)[0])
    output = option_output("save", file)
    output.check(is_saved_step)
    output.write(content.getvalue())


def _name(function: Callable[..., Any], batch_size: int) -> str:
    return f"{function.__name__}-{batch_size}"


def _arguments(program: Program, batch: Any = None) -> tuple[Any, ...]:
    numbers = Controls(0).as_arguments()
    controls = Controls(*(described(program.mesh, (), (), one.dtype) for one in numbers))
    batch = program.step_batch if batch is None else batch
    return describe_state(program), describe_frozen(program), batch, controls


def _train_step(program: Program, batch: Any = None) -> StateFunction:
    step = _inner_step if program.config.diloco.sync_every else train_step
    arguments = _arguments(program, batch)
    return StateFunction(step, arguments, arguments[0], has_metrics=True)


def _inner_step(*arguments: Any, program: Program) -> Any:
    return diloco.inner_step(partial(train_step, program=program), *arguments)


def _streaming_step(*arguments: Any, program: Program) -> Any:
    return diloco.streaming_step(partial(train_step, program=program), program, *arguments)


def _outer_step(state: Any, program: Program) -> Any:
    return diloco.outer_step(state, program.config.diloco, program.optimized)


def _compile(program: Program, step: StateFunction, streams: bool = False) -> jax.stages.Compiled:
    chip = program.accelerator.name if program.accelerator else ""
    recurs = any(block.state for model, _ in program.models for block in blocks_of(model).values())
    options: Any = compiler_options(
        program.device.platform, chip, program.compute, streams=streams, recurs=recurs
    )
    with jax.sharding.use_abstract_mesh(program.mesh.abstract_mesh):
        return step.lower(program).compile(options)


def _made_for(program: Program) -> dict[str, Any]:
    config = program.config.model_copy(update={"compute": program.compute})
    sections = {"objective", "model", "lora", "optim", "compute"}
    keys = config.model_dump(include=sections, exclude=_AT_RUN_TIME)  # type: ignore[arg-type]
    packages = ["slicewise", "jax", "jaxlib"]
    if program.device.platform == "tpu" and find_spec("libtpu"):
        packages.append("libtpu")
    facts = flatten(keys) | {
        "the plugins": {name: code.digest for name, code in plugins_in(config).items()},
        "the frozen models": {n: one[0].model_dump() for n, one in program.frozen_models.items()},
        "data.seq_len": config.data.seq_len,
        "sources with a loss": program.logged_sources,
        "batch sizes": [size for _, size in config.data.ramp],
        "diloco": config.diloco.sync_every and config.diloco.model_dump(exclude={"sync_every"}),
        "the mesh": {axis: size for axis, size in program.mesh.shape.items() if size > 1},
        "the chip": program.accelerator.name if program.accelerator else program.device.device_kind,
        **{name: version(name) for name in packages},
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
    started, devices, found = time.perf_counter(), list(program.mesh.devices.flat), {}
    arguments = _arguments(program)
    state = arguments[0]
    with zipfile.ZipFile(Path(file).expanduser()) as archive:
        for name in set(archive.namelist()) - {"header.json"}:
            trees: Any = ((state,), {}), state
            if name in header["figures"]:
                fragment = [0] if name.startswith(diloco.streaming_step.__name__) else []
                metrics = dict.fromkeys(header["figures"][name], 0)
                trees = ((*arguments, *fragment), {}), (state, metrics)
            given, returned = map(jax.tree.structure, trees)
            client = devices[0].client
            found[name] = deserialize_and_load(archive.read(name), given, returned, client, devices)
    return Executables(found, time.perf_counter() - started)
