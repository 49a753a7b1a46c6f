"""The decoder as a textbook writes it: one document at a time, with none of the product's code."""

import jax
import jax.numpy as jnp
import numpy as np


def logits(weights, tokens, model):
    length, size = len(tokens), model.head_dim

    def norm(x, w, name):
        if model.norm == "rmsnorm":
            return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + model.norm_eps) * w[name]
        deviation = jnp.sqrt(x.var(-1, keepdims=True) + model.norm_eps)
        return (x - x.mean(-1, keepdims=True)) / deviation * w[name] + w[name + "_bias"]

    def linear(x, w, name):
        return x @ w[name] + (w[name + "_bias"] if model.bias else 0)

    def rope(x):
        if model.positions != "rope":
            return x
        angles = np.outer(np.arange(length), model.rope_theta ** (-np.arange(0, size, 2) / size))
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)[:, None]
        return jnp.concatenate([turned.real, turned.imag], -1)

    activation = {
        "silu": lambda x: x / (1 + jnp.exp(-x)),
        "gelu": lambda x: x * (1 + jax.scipy.special.erf(x / 2**0.5)) / 2,
        "gelu_tanh": lambda x: x * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "relu": lambda x: jnp.maximum(x, 0),
        "relu2": lambda x: jnp.maximum(x, 0) ** 2,
    }[model.activation]

    x = weights["embedding"][tokens]
    if model.smear:
        x = jnp.asarray(x).at[1:].add(weights["smear"] * x[:-1])
    if model.bigram_rows:
        ids = jnp.asarray(tokens, jnp.uint32)
        hashed = ids.at[1:].add((ids[:-1] + 1) * np.uint32(2654435761))
        x = x + jnp.asarray(weights["bigrams"])[hashed % model.bigram_rows]
    if model.positions == "learned":
        x = x + weights["positions"][:length]
    for layer in range(model.layers):
        w = {k[len("layers.") :]: v[layer] for k, v in weights.items() if k.startswith("layers.")}
        h = norm(x, w, "attention_norm")
        q, k, v = (linear(h, w, n).reshape(length, -1, size) for n in ("query", "key", "value"))
        k, v = (jnp.repeat(y, model.heads // model.kv_heads, axis=1) for y in (k, v))
        scores = jnp.einsum("qhd,khd->hqk", rope(q), rope(k)) / size**0.5
        attention = jax.nn.softmax(jnp.where(np.tri(length), scores, -jnp.inf))
        mixed = jnp.einsum("hqk,khd->qhd", attention, v).reshape(length, -1)
        x = x + linear(mixed, w, "attention_out")
        h = norm(x, w, "mlp_norm")
        up = linear(h, w, "up")
        inner = activation(linear(h, w, "gate")) * up if model.gated_mlp else activation(up)
        x = x + linear(inner, w, "down")
    head = weights["embedding" if model.tie_embeddings else "head"]
    return norm(x, weights, "final_norm") @ head.T


def loss_and_gradients(weights, batch, model):
    """The mean cross-entropy, and the gradients of that plus the z-loss."""

    def objective(weights):
        nats = penalty = 0.0
        for row, segments in enumerate(batch.segments):
            for segment in set(segments) - {0}:
                own = segments == segment
                scores = logits(weights, batch.tokens[row, own], model)
                picked = jax.nn.log_softmax(scores)[np.arange(own.sum()), batch.targets[row, own]]
                nats -= (picked * batch.loss_mask[row, own]).sum()
                penalty += (jax.nn.logsumexp(scores, -1) ** 2 * batch.loss_mask[row, own]).sum()
        return (nats + model.z_loss * penalty) / batch.loss_mask.sum(), nats / batch.loss_mask.sum()

    gradients, loss = jax.jit(jax.grad(objective, has_aux=True))(weights)
    return loss, gradients
