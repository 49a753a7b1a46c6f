"""Which jobs use the compilation cache. CPU processes stand in for GPU hosts."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax._src.compiler import get_compile_options

from slicewise.parallel.compile_cache import keep_compiled_programs

# For each place of the cache, whether a compiled program asks the cache for itself.
HOST = """
import json, sys, jax, numpy
from slicewise.parallel.compile_cache import keep_compiled_programs
from slicewise.parallel.devices import start_devices
start_devices(1, join=True)
events, used = [], []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for number, place in enumerate(json.loads(sys.argv[1])):
    jax.config.update("jax_compilation_cache_dir", place)
    jax.config.update("jax_enable_compilation_cache", True)
    keep_compiled_programs("gpu")
    events.clear()
    jax.jit(lambda x: x + number).lower(numpy.int32(0)).compile()
    used.append(any("compile_requests_use_cache" in event for event in events))
open("used.json", "w").write(json.dumps(used))
"""


@pytest.mark.slow
def test_gpu_hosts_use_a_cache_only_if_all_see_the_same_one():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"SLICEWISE_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}"}
    shared, hosts = os.path.abspath("shared"), []
    for host in "01":
        Path(host).mkdir()
        places = [None, shared, "same-name-on-its-own-disk", shared if host == "0" else None]
        environment = os.environ | job | {"SLICEWISE_HOSTS": "2", "SLICEWISE_HOST_ID": host}
        command = [sys.executable, "-c", HOST, json.dumps(places)]
        hosts.append(subprocess.Popen(command, cwd=host, env=environment))
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for host in "01":
        assert json.loads(Path(host, "used.json").read_text()) == [False, True, False, False]
    assert not [*Path().rglob(".probe*")]


@pytest.mark.parametrize(("place", "given"), [("disk", True), ("gs://bucket/compiled", False)])
def test_the_gpu_autotuner_is_never_given_a_bucket(place, given):
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches")
    before = {name: jax.config.values[name] for name in names}
    try:  # nothing is compiled meanwhile, so the place is never opened
        jax.config.update(names[0], place)
        keep_compiled_programs("gpu")
        options = get_compile_options(1, 1)
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    debug = options.executable_build_options.debug_options
    assert bool(debug.xla_gpu_per_fusion_autotune_cache_dir) == given
