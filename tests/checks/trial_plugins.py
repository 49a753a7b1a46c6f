"""A plugin with blocks and objectives that are wrong on purpose, and right ones that look wrong."""

import jax
import jax.numpy as jnp

from slicewise.extend import (
    Mean,
    Parameter,
    State,
    register_block,
    register_objective,
    register_optimizer,
)


def parameters(model):
    square = (model.width, model.width)
    return {
        "into": Parameter(square, ("width", "mlp"), "matrix", std=model.init_std),
        "gate": Parameter((), (), "bias", mean=-100),
        "out": Parameter(square, ("mlp", "width"), "matrix"),  # which starts at zero
    }


def block(name, mix, **keywords):
    def apply(x, layer):
        (h,) = layer.linear(x, "into")
        return layer.linear((h + mix(h, layer)).astype(x.dtype), "out")[0]

    register_block(name, parameters, apply, attends=False, **keywords)


def shifted(h, by):
    return jnp.pad(h, [(0, 0), (max(by, 0), max(-by, 0)), (0, 0)])[:, max(-by, 0) :][
        :, : h.shape[1]
    ]


def ahead(h, layer, by=1):
    """Within the document, so that this is the only fault."""
    same = shifted(layer.segments[..., None], -by) == layer.segments[..., None]
    return shifted(h, -by) * same


def before(h, layer):
    return shifted(h, 1) * (layer.positions[..., None] > 0)


def remembered(h, layer):
    last, layer.state["last"] = layer.state["last"], h[:, -1:]
    return jnp.concatenate([last, h[:, :-1]], axis=1)


def running_sum(h, layer):
    """The sum over the row, less what it was when the document began."""
    h = h.astype(jnp.float32)
    sums = jnp.cumsum(h, axis=1) + layer.state["last"]
    places = jnp.arange(h.shape[1]) - layer.positions
    at_start = jnp.take_along_axis(sums - h, jnp.maximum(places, 0)[..., None], axis=1)
    own = sums - at_start * (places >= 0)[..., None]
    layer.state["last"] = own[:, -1:]
    return own / (layer.positions[..., None] + 1)


def raises(h, layer):
    return 1 / 0


LAST = {"state": lambda model: {"last": State((1, model.width), (None, "mlp"))}}
block("ahead", ahead)
block("faint", lambda h, layer: 1e-8 * ahead(h, layer))
block("far", lambda h, layer: ahead(h, layer, 700))
block("shut", lambda h, layer: jax.nn.relu(layer.weights["gate"]) * ahead(h, layer))
block("detached", lambda h, layer: 1e-3 * jax.lax.stop_gradient(ahead(h, layer)))
block("deep", lambda h, layer: (layer.index == layer.model.layers - 1) * ahead(h, layer))
block("evaluated", lambda h, layer: 0 if layer.training else ahead(h, layer))
block("seam", lambda h, layer: (layer.positions[..., None] % 64 == 63) * ahead(h, layer))
block("mixes", remembered, **LAST)
block("batch_norm", lambda h, layer: -h.mean(0, keepdims=True) / 100)
block("stateless", before)
block("raises", raises)
block("running_sum", running_sum, **LAST)


def centred(model, batch, options):
    log_probs = model(batch).log_probs()
    return {"loss": Mean.of(jnp.square(log_probs - log_probs.mean()), batch.loss_mask)}


def mean_of_means(model, batch, options):
    return {"loss": Mean(model(batch).cross_entropy().value, 1)}


register_objective("centred", centred)
register_objective("mean_of_means", mean_of_means)
register_objective("raises", lambda model, batch, options: options.missing)
register_optimizer("raises", lambda optim, table: table["missing"])
register_block("shapeless", lambda model: model.missing, lambda x, layer: x)
