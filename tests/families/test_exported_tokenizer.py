"""What other tools need of an export. llama.cpp's own programs judge it where they are at hand."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
from model_support import export
from support import prose, train

from slicewise.data import portable
from slicewise.data.tokenizer import load_tokenizer
from slicewise.data.tokenizer_export import exported_files
from slicewise.families.catalogue import read_model, write_model

END = "<|im_end|>"


def save_pieces(folder, seed=0, **keys):
    """As Llama 2's are made."""
    Path(folder).mkdir(exist_ok=True)
    Path("a.txt").write_text(prose(2000, seed))
    keys |= {"byte_fallback": True, "normalization_rule_name": "identity", "model_type": "bpe"}
    keys |= {"remove_extra_whitespaces": False, "vocab_size": 300, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input="a.txt", model_prefix=f"{folder}/tokenizer", **keys
    )
    return Path(folder, "tokenizer.model").read_bytes()


def save_both(folder):
    """As transformers 5 saves a chat model's: only tokenizer.json has the token that was added."""
    model = portable.from_sentencepiece(content := save_pieces(folder), [1])
    model.add_special_tokens([END])
    model.save(f"{folder}/tokenizer.json")
    return content


def exported(name):
    return exported_files(load_tokenizer(name).portable)


def test_sentencepieces_file_is_exported_with_the_tokens_that_it_lacks():
    assert save_pieces("alone") == exported("alone")["tokenizer.model"]
    assert save_both("both") == exported("both")["tokenizer.model"]
    settings = json.loads(exported("both")["tokenizer_config.json"])
    assert settings["added_tokens_decoder"]["300"]["content"] == END


def test_the_file_beside_tokenizer_json_is_no_part_of_the_fingerprint():
    save_both("both")
    fingerprint = load_tokenizer("both").fingerprint
    Path("both/tokenizer.model").unlink()
    assert load_tokenizer("both").fingerprint == fingerprint


def test_a_file_of_that_name_is_left_out_unless_it_is_this_tokenizers():
    save_both("both")
    for content in (save_pieces("other", seed=1, split_digits=True, unk_id=3), b"IQ== 0\nIg== 1\n"):
        Path("both/tokenizer.model").write_bytes(content)
        assert "tokenizer.model" not in exported("both")


def test_an_exported_tokenizer_gives_a_decoder_only_what_it_takes():
    settings = json.loads(exported("bytes")["tokenizer_config.json"])
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def test_gpt2s_context_is_written_under_both_its_names():
    model = read_model({"model_type": "gpt2", "n_positions": 96})[1]
    config = write_model(model, {"model_type": "gpt2", "n_ctx": 1024})[1]
    assert config["n_ctx"] == config["n_positions"] == 96


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["alone", "both", "bare"])
def test_a_runs_export_has_its_tokens_in_transformers_and_in_llama_cpp(kind):
    transformers = pytest.importorskip("transformers")
    if kind == "both":
        save_both("own")
    else:
        save_pieces("own", **{"add_dummy_prefix": False, "bos_id": -1} if kind == "bare" else {})
    train("data.train=a.txt", "data.tokenizer=own", "run.steps=1", "run.dir=run")
    assert not export("run", "out")["notes"]
    ours, text = load_tokenizer("own"), prose(300, seed=2) + " over quickly" + END
    expected = [*ours.start, *ours.encode([text])[0]]
    inputs = transformers.AutoTokenizer.from_pretrained("out")(text)
    assert dict(inputs) == {"input_ids": expected, "attention_mask": [1] * len(expected)}

    converter = shutil.which("convert_hf_to_gguf.py")
    if not (converter and shutil.which("llama-tokenize")):
        pytest.skip("needs llama.cpp's convert_hf_to_gguf.py and llama-tokenize on the PATH")
    subprocess.run([sys.executable, converter, "out", "--outfile", "out.gguf"], check=True)
    Path("text").write_text(text)
    command = ["llama-tokenize", "--model", "out.gguf", "--file", "text", "--ids", "--no-escape"]
    assert json.loads(subprocess.check_output(command)) == expected
