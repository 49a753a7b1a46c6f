"""Without a GPU, the adapter is run against what cuDNN's documentation promises, and lowered."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, assert_close, mesh_of

from slicewise import InputError
from slicewise.ops import cudnn
from slicewise.ops.attention import Scoring, attention
from slicewise.parallel.platforms import hardware_of, speeds_up
from slicewise.spec.config_file import load_config
from slicewise.spec.kernels import Case, choose_attention
from slicewise.spec.model import ModelConfig
from slicewise.training.executables import trace_train_step
from slicewise.training.program import Program

H100 = SimpleNamespace(
    platform="gpu", compute_capability="9.0", device_kind="NVIDIA H100 80GB HBM3"
)
A100 = SimpleNamespace(
    platform="gpu", compute_capability="8.0", device_kind="NVIDIA A100-SXM4-80GB"
)
on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="it needs a GPU")


def as_documented(q, k, v, *, scale, sliding_window_length, mask_type, **spans):
    distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    mask = ((distance >= 0) & (distance < (sliding_window_length or q.shape[1])))[None]
    if spans:
        starts, lengths = spans["q_offsets"][:, :-1, None], spans["q_seqlen"][:, :, None]
        inside = (starts <= np.arange(q.shape[1])) & (np.arange(q.shape[1]) < starts + lengths)
        mask &= (inside[..., None] & inside[..., None, :]).any(1)
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None], scale=scale)


def compare(dtype, tolerance, window):
    normal = np.random.default_rng(0).normal
    q, k, v, d_out = (normal(size=(2, 128, n, 64)).astype(dtype) for n in (4, 2, 2, 4))

    def run(kernel, segments):
        attend = lambda *qkv: attention(*qkv, segments, kernel, Scoring(window))  # noqa: E731
        out, backward = jax.vjp(attend, q, k, v)
        return out, backward(d_out)

    run = jax.jit(run, static_argnums=0)
    for length in (128, 50, 4, 3):  # one document, a few, as many as fit, and more
        segments = np.int32([1 + np.arange(128) // length, np.arange(128) < (length + 1) * 2])
        with jax.set_mesh(mesh_of()):
            assert_close(run("cudnn", segments), run("reference", segments), tolerance)


def test_any_packing_reaches_a_kernel_that_is_right_for_it(monkeypatch):
    monkeypatch.setattr(cudnn.wrapper, "dot_product_attention", as_documented)
    compare(np.float32, 1e-5 if jax.default_backend() == "cpu" else 1e-2, window=40)


@on_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 40])
def test_cudnn_matches_the_reference_forward_and_backward(window):
    compare(jnp.bfloat16, 3e-2, window)


def test_the_step_lowers_for_cuda_and_runs_each_kernel_forward_once(monkeypatch):
    for check in ("check_cudnn_version", "check_compute_capability"):
        monkeypatch.setattr(cudnn.wrapper, check, None)  # so that they are put back
    cudnn.assume_hopper()
    monkeypatch.setattr(Program, "device", H100)
    keys = ["compute.dtype=auto", "compute.quantize=fp8", "model.kv_heads=2", "model.window=8"]
    program = Program(load_config(None, [*TINY, *keys]), mesh_of())
    text = trace_train_step(program).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@__cudnn$fmhaSoftmax(") == text.count("@__cudnn$fmhaSoftmaxBackward(") == 2
    assert "f8E5M2" in text


@pytest.mark.parametrize(
    ("device", "dtype", "keys", "stripes", "reason"),
    [
        (A100, "bfloat16", {}, 1, "Hopper"),
        (H100, "float32", {}, 1, "bfloat16"),
        (H100, "bfloat16", {"head_dim": 20}, 1, "head_dim"),
        (H100, "bfloat16", {"attention_softcap": 50}, 1, "softcap"),
        (H100, "bfloat16", {}, 2, "context"),
    ],
)
def test_where_cudnn_would_be_wrong_it_is_passed_over_or_refused(
    device, dtype, keys, stripes, reason
):
    case = Case(hardware_of(device), dtype, ModelConfig(**keys), stripes)
    kernel, why = choose_attention("auto", case)
    assert kernel == "blocked" and reason in why
    with pytest.raises(InputError, match=reason):
        choose_attention("cudnn", case)


def test_8_bits_are_said_to_gain_only_where_their_peak_is_higher():
    v4, v6e = (SimpleNamespace(platform="tpu", device_kind=f"TPU {name}") for name in ("v4", "v6e"))
    gains = [[speeds_up(mode, chip) for mode in ("int8", "fp8")] for chip in (v4, v6e, A100, H100)]
    assert gains == [[False, False], [True, False], [True, False], [True, True]]
