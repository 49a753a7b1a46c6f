"""GGUF files, judged by llama.cpp's own server where that is on the PATH."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import gguf
import jax
import numpy as np
import pytest
import sentencepiece
import tokenizers
from model_support import CONFIG, export, llama_tensors, write_chats, write_model
from support import prose, train, wait_until
from tokenizers import AddedToken, normalizers, pre_tokenizers

import slicewise
from slicewise.data import portable
from slicewise.data.bpe import save_tokenizer, train_bpe
from slicewise.data.tokenizer import load_tokenizer
from slicewise.families.catalogue import read_model
from slicewise.inference.prompts import Prompts

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = [
    "Hello, world! It's 1234567 o'clock; I'LL pay $3.50.",
    "  two spaces,\ttabs\t\t and lines\n\n\r\n   end   ",
    "naïve café 日本語のテキスト Привет ١٢٣ 👩‍👩‍👧 \u00a0 ½ हिन्दी",
    "def f(x):\n        return x**2  # \\n <b>/</b>",
    prose(60, seed=5),
]
CHAT = [{"role": "user", "content": "Name a colour."}]


@contextmanager
def llama_cpp(file):
    """A function that posts to its server. The cache is in float32, as ours is."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -np 1 -t 1 -fa off -ctk f32 -ctv f32 -c 256"
    opener = build_opener(ProxyHandler({}))

    def post(route, **body):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    def ready():
        try:
            return post("tokenize", content="a")
        except OSError:
            return False

    with open("llama.log", "w") as log:
        command = ["llama-server", "-m", file, "--offline", "--no-warmup", *options.split()]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_until(ready, server)
        yield post
    finally:
        server.kill()
        server.wait()


def greedy(post, prompt, count):
    options = {"n_predict": count, "temperature": 0, "n_probs": 1, "return_tokens": True}
    return post("completion", prompt=prompt, cache_prompt=False, **options)


def assert_same_tokens(post, tokenizer, texts):
    for text in texts:
        expected = [*tokenizer.start, *map(int, tokenizer.encode([text])[0])]
        assert post("tokenize", content=text, add_special=True)["tokens"] == expected, text


def random_model(folder="base", **keys):
    """Its head can choose only ASCII, since the server holds back bytes of half a character."""
    keys = {"num_hidden_layers": 4, "intermediate_size": 64, "head_dim": 8} | keys
    family, model = read_model(CONFIG | {"max_position_embeddings": 256} | keys)
    normal, tensors = np.random.default_rng(0).normal, {}
    for one in family.tensors(model):
        mean = "norm" in one.name and model.norm == "rmsnorm"
        tensors[one.name] = normal(mean, 0.25, one.shape).astype(np.float32)
        if one.paths == ("embedding" if model.tie_embeddings else "head",):
            tensors[one.name][128:] = 0
    return write_model(folder, tensors, **{"max_position_embeddings": 256} | keys)


def rope(kind, **keys):
    sizes = {"factor": 8.0, "original_max_position_embeddings": 32}
    return {"rope_theta": 500.0, "rope_scaling": {"rope_type": kind, **sizes, **keys}}


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"query_pre_attn_scalar": 16, "head_dim": 16, "sliding_window": 8}
MODELS = {
    "llama3": ("llama", rope("llama3", low_freq_factor=1, high_freq_factor=4) | {"head_dim": 16}),
    "yarn": ("llama", rope("yarn") | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("llama", {"model_type": "mistral", "sliding_window": 100}),
    "mixtral": ("llama", {"model_type": "mixtral"} | EXPERTS),
    "qwen2": ("qwen2", {"model_type": "qwen2", "tie_word_embeddings": True} | rope("yarn")),
    "qwen3": ("qwen3", {"model_type": "qwen3", "head_dim": 16}),
    "qwen3_moe": (
        "qwen3moe",
        {"model_type": "qwen3_moe", "moe_intermediate_size": 96, "norm_topk_prob": True} | EXPERTS,
    ),
    "gemma2": ("gemma2", {"model_type": "gemma2", "attn_logit_softcapping": 2.0} | GEMMA),
    "gemma3": (
        "gemma3",
        {"model_type": "gemma3_text", "sliding_window_pattern": 3, "rope_local_base_freq": 90.0}
        | GEMMA
        | rope("linear"),
    ),
    "olmo3": (
        "olmo2",
        {"model_type": "olmo3", "sliding_window": 8} | rope("yarn") | {"rope_theta": 500_000.0},
    ),
    "granite": (
        "granite",
        {"model_type": "granite", "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
        | {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "smollm3": ("smollm3", {"model_type": "smollm3"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_each_familys_greedy_tokens_and_their_probabilities(name):
    architecture, keys = MODELS[name]
    result = export(random_model(**keys), "out.gguf")
    assert (result["family"], result["dtype"]) == (architecture, "float32")
    assert result["context"] == (100 if name == "mistral" else 256)
    prompt = np.random.default_rng(1).integers(128, size=60).tolist()
    with llama_cpp("out.gguf") as post:
        theirs = greedy(post, prompt, 20)
    logits = slicewise.load("base", devices=1).logits([prompt + theirs["tokens"]])[0, 59:-1]
    assert logits.argmax(-1).tolist() == theirs["tokens"]
    found = [one["logprob"] for one in theirs["completion_probabilities"]]
    limit = 5e-3 if "gemma" in name else 2e-4  # llama.cpp looks GELU up in a table of float16
    np.testing.assert_allclose(found, np.max(jax.nn.log_softmax(logits), -1), 0, limit)


def save_pieces(folder, **keys):
    keys = {"byte_fallback": True, "model_type": "bpe", "vocab_size": 400} | keys
    keys |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    Path(folder).mkdir(exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([prose(2000), *AWKWARD[:2] * 9]),
        model_prefix=f"{folder}/tokenizer",
        max_sentence_length=10**5,
        hard_vocab_limit=False,
        minloglevel=2,
        **keys,
    )
    return portable.from_sentencepiece(Path(folder, "tokenizer.model").read_bytes(), [1])


def save_kind(kind):
    """A tokenizer in the folder `base`, as that family has it."""
    if kind == "sentencepiece":
        return save_pieces("base")
    if kind in ("llama2", "mistral", "gemma"):
        spaces = {"add_dummy_prefix": False, "user_defined_symbols": ["\n", "<b>"]}
        model = save_pieces("pieces", **spaces if kind == "gemma" else {})
    else:
        save_tokenizer(train_bpe([prose(2000), *AWKWARD * 9], 480), "base")
        model = tokenizers.Tokenizer.from_file("base/tokenizer.json")
    if kind == "mistral":
        model.normalizer = None
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        Path("base/chat_template.jinja").write_text(
            "{{ bos_token }}<|im_end|> {{ messages[0].content }}"
        )
    if kind == "qwen":
        words = portable.WORDS.replace("{1,3}", "")
        model.pre_tokenizer = portable.by_words({}, [], words).pre_tokenizer
        model.normalizer = normalizers.NFC()
    model.model.ignore_merges = kind == "llama3"
    model.add_special_tokens(["<|im_end|>"])
    model.add_tokens([AddedToken("<think>", normalized=False)])
    return model.save("base/tokenizer.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["own", "llama3", "qwen", "sentencepiece", "llama2", "mistral", "gemma"]
)
def test_llama_cpp_splits_text_as_each_kind_of_tokenizer_does(kind):
    Path("base").mkdir()
    save_kind(kind)
    notes = export(random_model(vocab_size=500), "out.gguf")["notes"]
    assert len(notes) == (kind in ("qwen", "mistral"))
    marked = ["<|im_end|>user\nHi<|im_end|> there <think>\n<think>x"] * (kind != "sentencepiece")
    texts = [" " + text.lstrip(" ") for text in AWKWARD] if kind == "mistral" else AWKWARD
    with llama_cpp("out.gguf") as post:
        assert_same_tokens(post, load_tokenizer("base"), texts + marked)
        if load_tokenizer("base").chat_template:
            chat = post("apply-template", messages=CHAT)["prompt"]
            ours = Prompts(load_tokenizer("base")).ids(CHAT)
            assert post("tokenize", content=chat, add_special=True)["tokens"] == ours
        ids = post("tokenize", content=AWKWARD[3])["tokens"]
        assert post("detokenize", tokens=ids)["content"].lstrip(" ") == AWKWARD[3]


@pytest.mark.slow
def test_a_lora_run_of_smollm2_chats_in_llama_cpp_as_it_does_here():
    write_chats("chats.jsonl", [("Name a colour.", "Teal, of course.")] * 8)
    keys = f"model.load={SMOLLM2} lora.rank=4 lora.targets=[down] data.train=chats.jsonl "
    keys += "data.field=messages data.seq_len=48 data.batch_size=1 "
    keys += "run.steps=4 optim.lr=1e-2 optim.warmup_steps=0 run.dir=run compute.dtype=float32"
    slicewise.train(None, keys.split(), devices=1, quiet=True)
    assert export("run", "out.gguf", "--dtype", "f16")["notes"] == []
    ours = slicewise.load("run", devices=1).generate(CHAT, temperature=0, max_tokens=12)
    assert "Teal" in ours["text"]
    with llama_cpp("out.gguf") as post:
        marked = "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>"
        assert_same_tokens(post, load_tokenizer(SMOLLM2), [*AWKWARD, marked])
        theirs = post("v1/chat/completions", messages=CHAT, temperature=0, max_tokens=12)
    assert theirs["choices"][0]["message"]["content"] == ours["text"]


@pytest.mark.slow
def test_a_run_on_bytes_with_the_simple_template_is_the_same_in_llama_cpp():
    write_chats("chats.jsonl", [("Name a colour.", "Teal.")] * 16)
    keys = "data.train=chats.jsonl data.field=messages data.chat_template=simple data.seq_len=64"
    train(*keys.split(), "run.steps=40", "optim.lr=1e-2", "run.dir=run")
    export("run", "out.gguf", "--dtype", "Q8_0")
    with llama_cpp("out.gguf") as post:
        assert_same_tokens(post, load_tokenizer("bytes"), AWKWARD)
        prompt = post("apply-template", messages=CHAT)["prompt"]
        theirs = greedy(post, prompt, 12)
    assert prompt == "User:\nName a colour.\n\nAssistant:\n"
    assert (theirs["content"], theirs["stop_type"]) == ("Teal.", "eos")


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("f16", "F16", 1e-3), ("bf16", "BF16", 8e-3), ("q8_0", "Q8_0", 8e-3)],
)
def test_matrices_are_in_the_type_asked_for_and_norms_in_float32(dtype, kind, error):
    result = export(write_model(), "out/a.GGUF", "--dtype", dtype)
    found = {one.name: one for one in gguf.GGUFReader("out/a.GGUF").tensors}
    up, expected = (
        found["blk.1.ffn_up.weight"],
        llama_tensors()["model.layers.1.mlp.up_proj.weight"],
    )
    assert (up.tensor_type.name, found["output_norm.weight"].tensor_type.name) == (kind, "F32")
    np.testing.assert_allclose(gguf.dequantize(up.data, up.tensor_type), expected, 0, error)
    assert ("2 matrices are in float16" in str(result["notes"])) == (dtype == "q8_0")


def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name_and_leaves_no_file():
    def refusal(*options, **keys):
        return export(random_model(**keys), "out.gguf", *options, code=2)

    assert "model.activation=relu" in refusal(hidden_act="relu")
    assert "dynamic" in refusal(**rope("dynamic"))
    assert "'beta_fast': 8" in refusal(**rope("yarn", beta_fast=8))
    assert "llama3" in refusal(model_type="qwen3", **MODELS["llama3"][1])
    assert "model.attention_scale" in refusal(model_type="gemma2", query_pre_attn_scalar=3)
    assert "this gpt_neox model" in refusal(model_type="gpt_neox")
    assert "llama-quantize" in refusal("--dtype", "q4_k_m")
    assert "--adapter" in refusal("--adapter")
    for change, named in (
        (
            lambda model: setattr(
                model, "pre_tokenizer", portable.by_words({}, [], "a+").pre_tokenizer
            ),
            "a+",
        ),
        (lambda model: setattr(model, "normalizer", normalizers.Lowercase()), "Lowercase"),
        (
            lambda model: model.add_tokens([AddedToken("<x>", rstrip=True)]),
            "rstrip on its token <x>",
        ),
    ):
        change(model := portable.from_bytes())
        model.save("base/tokenizer.json")
        assert named in refusal()
    save_pieces("pieces", model_type="unigram").save("base/tokenizer.json")
    assert "Unigram" in refusal()
    large = {name: values * 1e6 for name, values in llama_tensors().items()}
    assert "float16" in export(write_model("large", large), "out.gguf", "--dtype", "f16", code=2)
    assert not list(Path().glob("*gguf*"))
    Path("out.gguf").write_text("mine")
    assert "exists" in export("large", "out.gguf", code=2)
    assert Path("out.gguf").read_text() == "mine"


def test_a_refusal_advises_a_folder_only_where_that_export_works():
    model = random_model(hidden_act="relu")
    assert "to a folder" in export(model, "a.gguf", code=2)
    export(model, "a")
    train("model.smear=true", "run.steps=1", "run.dir=run")
    refusal = export("run", "b.gguf", code=2)
    assert "model.smear" in refusal and "slicewise serve" in refusal and "folder" not in refusal
    assert "model.smear" in export("run", "b", code=2)
