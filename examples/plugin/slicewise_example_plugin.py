"""A block, an optimizer and a family, added from outside Slicewise. See docs/porting.md.

pip install ./examples/plugin
slicewise train model.attention_block=gated_attention optim.name=lion optim.lr=5e-4
"""

import jax
import optax

from slicewise.extend import Family, Parameter, register_block, register_family, register_optimizer


def gated_attention_parameters(model):
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    sizes = {"query": queries, "key": keys, "value": keys, "attention_gate": queries}
    inward = {
        name: Parameter((model.width, size), ("width", "heads"), "matrix", std=model.init_std)
        for name, size in sizes.items()
    }
    std = model.init_std / (2 * model.layers) ** 0.5
    outward = Parameter((queries, model.width), ("heads", "width"), "matrix", std=std)
    return inward | {"attention_out": outward}


def gated_attention(x, layer):
    """Attention whose result passes a sigmoid gate."""
    *projected, gate = layer.linear(x, "query", "key", "value", "attention_gate")
    q, k, v = (y.reshape(*y.shape[:2], -1, layer.model.head_dim) for y in projected)
    attended = layer.attend(layer.rotate(q), layer.rotate(k), v).reshape(gate.shape)
    return layer.linear(attended * jax.nn.sigmoid(gate), "attention_out")[0]


register_block("gated_attention", gated_attention_parameters, gated_attention)
register_optimizer("lion", lambda optim, table: optax.scale_by_lion(optim.beta1, optim.beta2))

# Arcee's models are Llamas with a plain MLP and a squared ReLU.
FIELDS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
}


def read_arcee(config):
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default":
        raise ValueError(f"this example leaves out RoPE of type {rope['rope_type']}")
    keys = {ours: config[theirs] for ours, theirs in FIELDS.items()}
    return keys | {"gated_mlp": False, "rope_theta": rope["rope_theta"]}


def write_arcee(model):
    rope = {"rope_type": "default", "rope_theta": model.rope_theta}
    return {theirs: getattr(model, ours) for ours, theirs in FIELDS.items()} | {
        "rope_parameters": rope
    }


MODULES = {
    "model.embed_tokens": "embedding",
    "model.layers.{}.input_layernorm": "attention_norm",
    "model.layers.{}.self_attn.q_proj": "query",
    "model.layers.{}.self_attn.k_proj": "key",
    "model.layers.{}.self_attn.v_proj": "value",
    "model.layers.{}.self_attn.o_proj": "attention_out",
    "model.layers.{}.post_attention_layernorm": "mlp_norm",
    "model.layers.{}.mlp.up_proj": "up",
    "model.layers.{}.mlp.down_proj": "down",
    "model.norm": "final_norm",
    "lm_head": "head",
}
register_family(Family("arcee", "ArceeForCausalLM", read_arcee, write_arcee, MODULES))
