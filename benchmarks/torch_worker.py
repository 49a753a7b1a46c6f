"""The peer for train_speed.py: transformers' Llama under torch.compile, with fused AdamW."""

import json
import sys
import time
import timeit

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def matmul_seconds(dtype: torch.dtype) -> float:
    square = torch.ones(512, 512, dtype=dtype)
    return min(timeit.repeat(lambda: square @ square, number=1, repeat=3))


def main() -> None:
    job, dtype = json.loads(sys.argv[1]), sys.argv[2]
    shape, data, mixed = job["model"], job["data"], dtype == "bfloat16"
    name = f"torch {torch.__version__}, {dtype}"
    # Without bf16 instructions a step would take many minutes.
    if mixed and (slower := matmul_seconds(torch.bfloat16) / matmul_seconds(torch.float32)) > 3:
        print(json.dumps({"name": name, "skipped": f"its matmul is {slower:.0f} times slower"}))
        return
    model = LlamaForCausalLM(
        LlamaConfig(
            num_hidden_layers=shape["layers"],
            hidden_size=shape["width"],
            num_attention_heads=shape["heads"],
            intermediate_size=shape["mlp_width"],
            vocab_size=shape["vocab_size"],
            tie_word_embeddings=False,
            use_cache=False,
            attn_implementation="sdpa",
        )
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), fused=True)
    loss_of = torch.compile(lambda tokens: model(input_ids=tokens, labels=tokens).loss)
    print(json.dumps({"name": name, "parameters": model.num_parameters()}))
    for _ in sys.stdin:
        tokens = torch.randint(shape["vocab_size"], (data["batch_size"], data["seq_len"]))
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss = loss_of(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
