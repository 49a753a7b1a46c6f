import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import pytest
from model_support import llama_tensors, write_model

from slicewise.families.source import identity, open_source
from slicewise.families.tensor_files import Stored


@pytest.fixture
def reads(monkeypatch):
    """The tensors that were read whole."""
    read, checksum = [], Stored.checksum
    monkeypatch.setattr(Stored, "checksum", lambda one: read.append(one) or checksum(one))
    return read


def test_it_is_of_the_values_and_their_places():
    narrow = llama_tensors(ml_dtypes.bfloat16)
    wide = {name: tensor.astype("float32") for name, tensor in narrow.items()}
    up, gate = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))
    swapped = wide | {up: wide[gate], gate: wide[up]}
    models = [write_model(str(n), tensors) for n, tensors in enumerate((narrow, wide, swapped))]
    first, second, third = (identity(open_source(model)) for model in models)
    assert first == second != third


def test_hosts_share_the_reading_and_a_warm_start_reads_nothing(reads):
    source, values, barrier = open_source(write_model()), [None] * 3, threading.Barrier(3)

    def on_host(host):
        def gather(value):
            values[host] = value
            barrier.wait()
            everyone = [*values]
            barrier.wait()
            return everyone

        return identity(source, host, gather)

    with ThreadPoolExecutor(3) as pool:
        (shared,) = set(pool.map(on_host, range(3)))
    assert identity(source) == shared
    assert sorted(reads) == sorted(source.tensors.values())
    assert identity(open_source(write_model("copy"))) == shared
