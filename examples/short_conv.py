"""A block with a decoding state: a gated short convolution, in place of attention.

slicewise train --plugin examples/short_conv.py 'model.layer_kinds=[conv, attention]'
"""

import jax.numpy as jnp

from slicewise.extend import Parameter, State, register_block

TAPS = 4


def parameters(model):
    square = (model.width, model.width)
    return {
        "conv_in": Parameter(square, ("width", "mlp"), "matrix", std=model.init_std),
        "conv_gate": Parameter(square, ("width", "mlp"), "matrix", std=model.init_std),
        "taps": Parameter((TAPS, model.width), (None, "mlp"), "scale", std=TAPS**-0.5),
        "conv_out": Parameter(square, ("mlp", "width"), "matrix", std=model.residual_std),
    }


def state(model):  # it also tells Slicewise to refuse the context axis, which parts neighbours
    return {"recent": State((TAPS - 1, model.width), (None, "mlp"))}


def conv(x, layer):
    inputs, gate = layer.linear(x, "conv_in", "conv_gate")
    padded = jnp.concatenate([layer.state["recent"], inputs], axis=1)  # zeros, unless decoding
    layer.state["recent"] = padded[:, 1 - TAPS :]
    mixed = 0
    for lag, tap in enumerate(layer.weights["taps"]):
        earlier = padded[:, TAPS - 1 - lag : padded.shape[1] - lag]
        in_document = layer.positions[..., None] >= lag
        mixed += tap * earlier * in_document
    return layer.linear(gate * mixed.astype(x.dtype), "conv_out")[0]


register_block("conv", parameters, conv, state=state, flops=lambda model: 2 * TAPS * model.width)
