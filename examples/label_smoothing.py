"""An objective with an option and a metric: label smoothing (arXiv 1512.00567).

slicewise train --plugin examples/label_smoothing.py objective.name=smoothed objective.smoothing=0.2
"""

import jax
import jax.numpy as jnp
from pydantic import Field

from slicewise.extend import Mean, Options, register_objective


class Smoothing(Options):
    smoothing: float = Field(0.1, ge=0, lt=1)  # the share of the target that is spread evenly


def smoothed(model, batch, options):
    def per_token(logits, targets):  # [tokens, vocab] and [tokens], a chunk at a time
        log_probs = jax.nn.log_softmax(logits)
        target = jnp.take_along_axis(log_probs, targets[:, None], axis=-1)[:, 0]
        loss = -(1 - options.smoothing) * target - options.smoothing * log_probs.mean(-1)
        return loss, -(jnp.exp(log_probs) * log_probs).sum(-1)

    loss, entropy = model(batch).map_logits(per_token, batch.targets)
    terms = {"loss": Mean.of(loss, batch.loss_mask)}
    metrics = {"entropy": Mean.of(entropy, batch.loss_mask)}
    return terms, metrics


register_objective("smoothed", smoothed, options=Smoothing)
