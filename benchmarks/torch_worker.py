"""The PyTorch peer: transformers under torch.compile, with fused AdamW."""

import json
import sys
import time
import timeit
from importlib.util import find_spec

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM


def matmul_seconds(dtype: torch.dtype) -> float:
    square = torch.ones(512, 512, dtype=dtype)
    return min(timeit.repeat(lambda: square @ square, number=1, repeat=3))


def make_model(shape: dict) -> torch.nn.Module:
    common = {"vocab_size": shape["vocab_size"], "use_cache": False, "attn_implementation": "sdpa"}
    if shape.get("preset") == "gpt2":
        no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        sizes = {"n_layer": shape["layers"], "n_embd": shape["width"], "n_head": shape["heads"]}
        return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **common))
    return LlamaForCausalLM(
        LlamaConfig(
            num_hidden_layers=shape["layers"],
            hidden_size=shape["width"],
            num_attention_heads=shape["heads"],
            num_key_value_heads=shape.get("kv_heads"),
            intermediate_size=shape["mlp_width"],
            tie_word_embeddings=shape.get("tie_embeddings", False),
            **common,
        )
    )


def reason_to_skip(shape: dict, dtype: str, device: str) -> str | None:
    if dtype == "fp8" and (device == "cpu" or not find_spec("torchao") or "preset" in shape):
        return "its fp8 needs a GPU, torchao, and a model of Linear layers"
    if dtype == "bfloat16" and device == "cpu":
        # Without bf16 instructions a step would take many minutes.
        slower = matmul_seconds(torch.bfloat16) / matmul_seconds(torch.float32)
        return f"its matmul is {slower:.0f} times slower" if slower > 3 else None
    return None


def main() -> None:
    job, dtype, device = json.loads(sys.argv[1]), sys.argv[2], [*sys.argv[3:], "cpu"][0]
    shape, data, name = job["model"], job["data"], f"torch {torch.__version__}, {dtype}"
    if reason := reason_to_skip(shape, dtype, device):
        print(json.dumps({"name": name, "skipped": reason}))
        return
    torch.set_default_device(device)
    model = make_model(shape)
    if dtype == "fp8":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, path: path != "lm_head")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), fused=True)
    loss_of = torch.compile(lambda tokens: model(input_ids=tokens, labels=tokens).loss)
    torch.set_default_device(None)
    print(json.dumps({"name": name, "parameters": model.num_parameters()}))
    for _ in sys.stdin:
        size = (data["batch_size"], data["seq_len"])
        tokens = torch.randint(shape["vocab_size"], size, device=device)
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=dtype != "float32"):
            loss = loss_of(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # which waits for a GPU
        memory = torch.cuda.max_memory_allocated() if device == "cuda" else None
        print(json.dumps({"seconds": time.perf_counter() - started, "device_bytes": memory}))


if __name__ == "__main__":
    main()
