"""Stand-ins for a GPU: devices' descriptions, and cuDNN's kernel as its documentation has it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from slicewise.ops import cudnn


def gpu(capability, kind):
    return SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=kind)


A100 = gpu("8.0", "NVIDIA A100-SXM4-80GB")
H100 = gpu("9.0", "NVIDIA H100 80GB HBM3")
B200 = gpu("10.0", "NVIDIA B200")


def _documents(x, lengths, offsets):
    """For each of the packed layout's sequences, the places in `x` of its elements."""
    _, seq, heads, size = x.shape
    lengths = lengths.ravel()
    starts = offsets.ravel()[: len(lengths)]  # the list is read flat, and counts elements
    places = starts[:, None] + jnp.arange(seq * heads * size)
    exists = jnp.arange(seq)[None, :, None, None] < lengths[:, None, None, None]
    return jnp.where(exists, places.reshape(-1, seq, heads, size), x.size)


def _read(x, places):
    return x.ravel().at[places].get(mode="fill", fill_value=0).astype(jnp.float32)


def _written(like, places, values):
    """What no sequence covers is left as it was found."""
    found = jnp.full(like.size, jnp.nan, like.dtype)
    return found.at[places].set(values.astype(like.dtype), mode="drop").reshape(like.shape)


def _packed(q, k, v, places, scale, sliding_window_length, mask_type, **_):
    assert mask_type == cudnn.binding.MaskType.PADDING_CAUSAL
    of_q, of_k = _documents(q, *places[::2]), _documents(k, *places[1::2])
    window = sliding_window_length and (sliding_window_length - 1, 0)

    def attend(*arrays):
        options = dict(scale=scale, is_causal=True, local_window_size=window, return_residual=True)
        return jax.nn.dot_product_attention(*arrays, **options)

    return attend, (_read(q, of_q), _read(k, of_k), _read(v, of_k)), of_q, of_k


def _forward(q, k, v, _bias, *rest, **options):
    attend, arrays, of_q, _ = _packed(q, k, v, rest[:4], **options)
    out, log_sums = attend(*arrays)
    return _written(q, of_q, out), log_sums.swapaxes(1, 2)


def _backward(q, k, v, _bias, *rest, **options):
    attend, arrays, of_q, of_k = _packed(q, k, v, rest[:4], **options)
    stats, given, d_out = rest[6:]
    (out, log_sums), backward = jax.vjp(attend, *arrays)
    dq, dk, dv = backward((_read(d_out, of_q), jnp.zeros_like(log_sums)))
    # The real kernel relies on these two for being the forward pass's.
    off = jnp.where(of_q < q.size, _read(given, of_q) - out, 0), stats - log_sums.swapaxes(1, 2)
    dq = jnp.where((abs(off[0]) < 0.05).all() & (abs(off[1]) < 0.05).all(), dq, jnp.nan)
    return _written(q, of_q, dq), _written(k, of_k, dk), _written(v, of_k, dv)


for primitive, rule in ((cudnn.FORWARD, _forward), (cudnn.BACKWARD, _backward)):
    mlir.register_lowering(primitive, mlir.lower_fun(rule), platform="cpu")
