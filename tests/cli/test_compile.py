import os
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT, command_json
from typer.testing import CliRunner

from slicewise.cli.app import app
from slicewise.parallel import topology
from slicewise.parallel.collectives import find_collectives

SMALL = [
    "model.layers=3",
    "model.width=256",
    "model.heads=2",
    "data.seq_len=256",
    "data.batch_size=16",
]


def needs_compiler(test):
    absent = pytest.mark.skipif(not find_spec("libtpu"), reason="the tpu extra is not installed")
    return pytest.mark.tpu(pytest.mark.slow(absent(test)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--on v6e-16", "pip install 'slicewise[tpu]'"),
        ("--on h100-8", "pip install '.[cuda-compiler]'"),
        ("--on h100-16", "use --on h100-8 --slices 2"),
        ("--on h100-8 --save step.zip", "--save is for TPUs"),
        ("--on b200-8", "use v4, v5e, v5p, v6e, a100, h100 or h200"),
        ("--on v6e-256 --slices 2", "does not divide over 512 devices; use 512"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_the_remedy(monkeypatch, arguments, message):
    monkeypatch.setattr(topology, "find_spec", lambda name: None)
    result = CliRunner().invoke(app, ["compile", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr


@needs_compiler
def test_only_gradients_cross_dcn_and_only_once_a_step():
    keys = [*SMALL, "optim.accumulate=4", "mesh.ici.tensor=2"]
    result = command_json("compile", *keys, "--on", "v6e-4", "--slices", 2)
    assert (result["chips"], result["fits"]) == (8, True)
    (dcn,) = [one for one in result["collectives"] if one["network"] == "dcn"]
    assert (dcn["kind"], dcn["times_per_step"]) == ("all-reduce", 1)
    # Each of a slice's four chips sends its quarter, in float32. Tables of 257 rows split in two.
    assert dcn["bytes"] == pytest.approx(4 * result["parameters"] / 4, rel=0.1)
    assert ("all-gather", 4 * 3) in {
        (o["kind"], o["times_per_step"]) for o in result["collectives"]
    }


@needs_compiler
@pytest.mark.parametrize("target", ["v4-8", "v5p-8"])
def test_each_generation_compiles_and_sends_each_layer_once(target):
    result = command_json("compile", *SMALL, "--on", target, "--slices", 2)
    assert (result["chips"], result["fits"]) == (8, True)
    dcn = [one for one in result["collectives"] if one["network"] == "dcn"]
    assert {one["kind"] for one in dcn} == {"all-reduce"}
    sent = sum(one["bytes"] * one["times_per_step"] for one in dcn)
    assert sent == pytest.approx(2 * result["parameters"] / 4, rel=0.15)


@needs_compiler
def test_a_step_that_does_not_fit_says_what_to_change():
    keys = [*SMALL, "model.layers=64", "data.seq_len=2048", "data.batch_size=256"]
    result = command_json("compile", *keys, "--on", "v5e-4")
    assert not result["fits"]
    assert result["hbm_gib"] > 16
    assert "compute.remat=full" in " ".join(result["advice"])


@needs_compiler
def test_offload_moves_activations_and_the_optimizer_to_the_host():
    keys = [*SMALL, "model.layers=96", "--on", "v6e-4"]
    offload = ["compute.remat=qkv_offloaded", "compute.offload_optimizer=true"]
    kept, moved = (
        command_json("compile", *keys, *more) for more in (["compute.remat=qkv"], offload)
    )
    saved = 96 * 4 * (4 * 256 * 256 * 2) / 2**30  # each layer's input, query, key and value
    assert kept["host_gib"] == 0 and moved["host_gib"] > saved
    assert moved["hbm_gib"] < kept["hbm_gib"] - 0.7 * saved
    assert moved["state_gib"] == pytest.approx(kept["state_gib"] / 3, rel=0.01)


@needs_compiler
def test_experts_context_and_an_interleaved_pipeline_compile_together():
    keys = "model.layers=4 model.experts=4 mesh.ici.expert=2 mesh.ici.context=2 model.window=100 "
    keys += "mesh.dcn.pipeline=2 compute.interleave=2 --on v5e-4 --slices 2"
    result = command_json("compile", *SMALL, *keys.split())
    dcn = {one["kind"] for one in result["collectives"] if one["network"] == "dcn"}
    assert result["fits"] and "collective-permute" in dcn


@needs_compiler
def test_dilocos_inner_step_sends_only_a_few_numbers_across_dcn():
    result = command_json("compile", *SMALL, "diloco.sync_every=20", "--on", "v6e-4", "--slices", 2)
    dcn = [one for one in result["collectives"] if one["network"] == "dcn"]
    assert 0 < sum(one["bytes"] * one["times_per_step"] for one in dcn) <= 512  # one padded tile


@needs_compiler
def test_the_expert_layer_does_little_more_than_its_active_flops():
    script = ROOT / "benchmarks/expert_speed.py"
    done = subprocess.run([sys.executable, script, "--tpu-flops"], capture_output=True, text=True)
    ratios = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(ratios) == 2 and all(0.99 < ratio <= 1.2 for ratio in ratios), done.stderr


@pytest.mark.slow
def test_the_script_that_counts_them_runs_without_the_tpu_compiler_too():
    command = [sys.executable, ROOT / "benchmarks/expert_speed.py", "--turns", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "32 experts: " in done.stdout, done.stderr


def compiled_text(*arguments):
    flags = "--xla_dump_to=dump --xla_dump_hlo_module_re=train_step"
    result = command_json("compile", *SMALL, *arguments, env=os.environ | {"XLA_FLAGS": flags})
    return result, next(Path("dump").glob("*after_optimizations.txt")).read_text()


@needs_compiler
def test_int8_reaches_the_matrix_units_and_the_step_can_be_saved():
    result, text = compiled_text("compute.quantize=int8", "--on", "v6e-4", "--save", "step.zip")
    assert len(re.findall(r"= s32\[.* convolution\(", text)) == 4 * 3  # each projection's three
    assert re.search(r"= .*s8\[.* all-gather", text)
    assert result["saved"] == "step.zip" and zipfile.ZipFile("step.zip").read("16")


@pytest.mark.parametrize(
    ("groups", "network"),
    [
        ("replica_groups={{0,1},{2,3}}", "ici"),
        ("replica_groups={{0,2},{1,3}}", "dcn"),
        ("source_target_pairs={{0,1},{1,2}}", "dcn"),
        ("replica_groups=[2,2]<=[4]", "ici"),
        ("replica_groups=[2,2]<=[2,2]T(1,0)", "dcn"),
        ("replica_groups=mesh['dcn_data'=2,'data'=2] {'data'}", "ici"),
        ("replica_groups=mesh['axis_0'=2,'axis_1'=2] {'axis_0'}", "dcn"),
    ],
)
def test_a_gpu_collective_is_placed_by_its_devices(groups, network):
    text = "ENTRY %main (x: f32[8]) -> f32[8] {\n  %x = f32[8]{0} parameter(0)\n"
    text += f"  ROOT %sum = f32[8]{{0}} all-reduce(%x), {groups}, to_apply=%add\n}}"
    assert find_collectives(text, slice_size=2) == [("all-reduce", network, 32, 1)]
