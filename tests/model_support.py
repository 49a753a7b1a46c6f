"""Small Hugging Face folders, written with NumPy alone."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 257,
    "max_position_embeddings": 64,
}
LAYER = {
    "input_layernorm": ("attention_norm", (32,)),
    "self_attn.q_proj": ("query", (32, 32)),
    "self_attn.k_proj": ("key", (16, 32)),
    "self_attn.v_proj": ("value", (16, 32)),
    "self_attn.o_proj": ("attention_out", (32, 32)),
    "post_attention_layernorm": ("mlp_norm", (32,)),
    "mlp.gate_proj": ("gate", (48, 32)),
    "mlp.up_proj": ("up", (48, 32)),
    "mlp.down_proj": ("down", (32, 48)),
}


def llama_tensors(dtype=np.float32, seed=0):
    normal = np.random.default_rng(seed).normal
    shapes = {f"model.layers.{n}.{name}": LAYER[name][1] for n in range(2) for name in LAYER}
    shapes |= {"model.embed_tokens": (257, 32), "model.norm": (32,), "lm_head": (257, 32)}
    return {
        f"{name}.weight": normal(len(shape) == 1, 0.2, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def write_model(folder="base", tensors=None, **config):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(CONFIG | config))
    save_file(tensors or llama_tensors(), Path(folder, "model.safetensors"))
    return str(folder)


def write_chats(path, pairs):
    turns = ("user", "assistant")
    rows = [[{"role": turns[n % 2], "content": text} for n, text in enumerate(p)] for p in pairs]
    Path(path).write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return str(path)


def export(*arguments, code=0):
    from typer.testing import CliRunner

    from slicewise.cli.app import app

    result = CliRunner().invoke(
        app, ["export", *map(str, arguments), "--json"], catch_exceptions=False
    )
    assert result.exit_code == code, result.stderr
    return result.stderr if code else json.loads(result.stdout)
