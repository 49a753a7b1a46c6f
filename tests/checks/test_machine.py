"""The machine's checks on real processes, and the measured rates as the planner reads them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from support import ROOT, TINY, finish, mesh_of

from slicewise.checks import rates
from slicewise.checks.machine import Machine, ring_rounds
from slicewise.launch.supervisor import _free_port
from slicewise.planning.clusters import Catalogue
from slicewise.planning.job import OWN
from slicewise.planning.step import constants_for
from slicewise.spec.hardware import find_accelerator


@pytest.mark.parametrize("count", [3, 4, 7, 4096])
def test_every_link_of_a_ring_is_tried_in_three_rounds_at_most(count):
    rounds = ring_rounds(count)
    assert len(rounds) <= 3
    assert sorted(pair for pairs in rounds for pair in pairs) == [
        (n, (n + 1) % count) for n in range(count)
    ]
    assert all(len({*sum(pairs, ())}) == 2 * len(pairs) for pairs in rounds)


def planned(kind, chip, flops, devices=8, **all_reduce):
    """What the planner then expects of a matmul and of each network."""
    device = SimpleNamespace(device_kind=kind, platform="cpu" if kind == "cpu" else "gpu")
    program = SimpleNamespace(device=device, accelerator=chip, chips=devices, slices=1)
    program.mesh = SimpleNamespace(size=devices, local_devices=mesh_of().local_devices)
    machine = Machine(program, SimpleNamespace(stalled_seconds=0))
    machine.flops, machine.all_reduce = flops, all_reduce
    table, name = rates.hardware_table(machine)
    Path("rates.csv").write_text(table)
    cluster = Catalogue("rates.csv").cluster(name, 1)
    shares, links = constants_for(cluster.chip.name, OWN), cluster.links({"fsdp": devices})
    return (
        cluster.peak("bfloat16") * shares.matmul,
        cluster.chip.link_bandwidth * links.get("fsdp", 1) * shares.ici,
        cluster.chip.dcn_bandwidth * shares.dcn,
    ), cluster


@pytest.mark.parametrize("name", ["h100", "v6e", None])
def test_the_planner_expects_the_rates_that_were_measured(name, monkeypatch):
    monkeypatch.setattr(rates, "_memory_bandwidth", lambda device: 2e11)
    chip = name and find_accelerator(name)
    expected, _ = planned("NVIDIA H100 PCIe", chip, 2e14, ici=3e10, dcn=2e9)
    assert expected == pytest.approx((2e14, 3e10, 2e9), rel=1e-4)


def test_a_healthy_chip_keeps_its_makers_peaks():
    h100 = find_accelerator("h100")
    _, cluster = planned("NVIDIA H100 80GB HBM3", h100, 7e14, ici=4.4e11)
    assert cluster.chip.peak_flops == pytest.approx(h100.peak_flops)
    assert cluster.chip.link_bandwidth == h100.link_bandwidth


def test_simulated_devices_share_the_rate_of_their_cpu(monkeypatch):
    monkeypatch.setattr(rates, "_memory_bandwidth", lambda device: 2e10)
    assert planned(jax.devices()[0].device_kind, None, 8e10, 4)[0][0] == pytest.approx(
        2e10, rel=1e-4
    )


def hosts_with(fault, count, *keys, folders=None):
    command = [sys.executable, ROOT / "tests/faults.py", fault, "check", f"--hosts={count}"]
    command += [f"--coordinator=127.0.0.1:{_free_port()}", "--devices=1", "--json", *TINY, *keys]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        subprocess.Popen([*command, f"--host-id={n}"], cwd=folders and folders[n], **pipes)
        for n in range(count)
    ]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, to give hosts different disks")
def test_a_slow_process_a_slow_link_and_a_disk_that_is_not_shared_are_named():
    folders = [Path(name) for name in ("shared", "shared", "own")]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    keys = ("data.batch_size=6", "run.dir=/proc/self/cwd/run")
    hosts = hosts_with("bad_machine", 3, *keys, folders=folders)
    try:
        while not any(folder.joinpath("run").exists() for folder in folders):
            assert hosts[0].poll() is None, hosts[0].communicate()
            time.sleep(0.001)
        while hosts[2].poll() is None:
            for number, seconds in ((signal.SIGSTOP, 0.15), (signal.SIGCONT, 0.05)):
                os.kill(hosts[2].pid, number)
                time.sleep(seconds)
        outputs = [finish(host, 1)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert outputs[1:] == ["", ""]
    result = json.loads(outputs[0])
    failed = {one["name"]: one["detail"] for one in result["checks"] if not one["passed"]}
    assert failed["checkpoint"].startswith("on host 2, ") and "shared disk" in failed["checkpoint"]
    assert "host 2 is slow" in failed["matmul"] and "host 0" not in failed["matmul"]
    assert failed["dcn"].startswith("the links of host 1 are slow")
    assert not result["passed"] and not any(any(folder.iterdir()) for folder in folders)
