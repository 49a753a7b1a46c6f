import json
import re
from pathlib import Path

import pytest
import yaml
from support import ROOT, command_json, rows_of
from typer.testing import CliRunner

from slicewise import InputError
from slicewise.cli.app import app
from slicewise.cli.from_maxtext import translated
from slicewise.cli.shared import command
from slicewise.maxtext.line import named_models, tables
from slicewise.maxtext.translate import translate
from slicewise.spec.config_file import KEYS, load_config, make_config
from slicewise.spec.objectives import with_options


def test_its_dpo_line_becomes_the_objective(tmp_path):
    line = "src/maxtext/configs/post_train/dpo.yml run_name=r dpo.dpo_beta=0.2 packing=false"
    keys = keys_of(line)
    expected = {"objective.name": "dpo", "objective.beta": 0.2, "optim.lr": 5e-7}
    expected |= {"data.train": "hf://datasets/Anthropic/hh-rlhf:train", "data.batch_size": 16}
    assert {key: keys[key] for key in expected} == expected
    (tmp_path / "own.yml").write_text("base_config: dpo.yml\ndpo: {dpo_label_smoothing: 0.1}")
    columns = "train_data_columns=[input,chosen,rejected] eval_interval=0"
    keys = keys_of(f"{tmp_path}/own.yml {columns}")
    assert (keys["objective.label_smoothing"], keys["data.prompt_field"]) == (0.1, "input")
    for word in ("dpo.algo=orpo", "train_data_columns=[good,bad]"):
        with pytest.raises(InputError, match=re.escape(f"{word} is not supported")):
            keys_of(f"{line} {word}")


def keys_of(line, devices=8):
    return translate(line.split(), devices).keys


GRAIN = "dataset_type=grain grain_train_files=a*"
MEANINGS = {
    "quantization=int8 dtype=float32": {"compute.quantize": "int8", "compute.dtype": "float32"},
    "quantization='' remat_policy=none": {"compute.quantize": None, "compute.remat": "none"},
    "remat_policy=custom context=device key_proj=offload": {"compute.remat": "attention_offloaded"},
    "remat_policy=custom context=device mlpwo=device": {"compute.remat": "attention"},
    "remat_policy=custom mlpwi_0=device mlpwo=device": {"compute.remat": "matmuls"},
    "adamw_mask=['bias','.*norm']": {"optim.decay_all": False},
    "model_name=deepseek3-671b n_routing_groups=8 topk_routing_group=4 mtp_num_layers=1 "
    "routed_bias_update_rate=0.01": {
        "model.groups_per_token": 4,
        "model.mtp_layers": 1,
        "model.balance_rate": 0.01,
    },
    "model_name=mixtral-8x7b capacity_factor=1.25 use_random_routing=True dropout_rate=0.1": {
        "model.capacity_factor": 1.25,
        "model.random_routing": True,
        "model.dropout": 0.1,
    },
    "capacity_factor=1.25 dropout_rate=0.1 enable_dropout=false": {
        "model.capacity_factor": None,
        "model.dropout": None,
    },
    "opt_type=muon muon_consistent_rms=0.2 muon_beta=0.9": {"optim.momentum": 0.9},
    "dcn_tensor_parallelism=2 dcn_fsdp_parallelism=2": {"mesh.dcn.fsdp": 4},
    "enable_diloco=true enable_streaming_diloco=true num_diloco_fragments=5": {
        "diloco.sync_every": 35,
        "diloco.fragments": 5,
    },
    "steps=-1 learning_rate_schedule_steps=70": {"run.steps": 70},
    "model_name=qwen3-8b convert_checkpoint_if_possible=true": {
        "model.load": "Qwen/Qwen3-8B",
        "model.layers": None,
    },
    "rl.yml model.load=runs/a objective.rewards=exact_match": {"model.load": "runs/a"},
    "load_parameters_path=hf source_checkpoint_layout=safetensors": {"model.load": "hf"},
    "enable_lora=true lora_rank=2 lora_alpha=1 lora_module_path=.*attention/(query|out)": {
        "lora.targets": ["query", "attention_out"]
    },
    "grain_train_files=a grain_file_type=mmap tokenize_train_data=false enable_data_shuffling=0": {
        "data.train": "a",
        "data.shuffle": False,
    },
    "hf_path=me/text": {"data.train": "hf://datasets/me/text:train", "optim.lr": 3e-5},
    "hf_train_files=a.json hf_path=json": {"data.train": "a.json"},
    "sft.yml grain_train_files=a*": {"data.train": "a*", "data.field": "messages"},
    "opt_type=sgd": {"optim.weight_decay": 0},
    "steps=1e3 checkpoint_period=100": {"checkpoint.every": 100, "checkpoint.keep_every": 100},
    "ici_tensor_parallelism=2 ici_tensor_sequence_parallelism=2": {"mesh.ici.tensor": 4},
    "dcn_context_parallelism=2 dcn_sequence_parallelism=2": {"mesh.dcn.context": 4},
    "model_name=mixtral-8x7b dcn_expert_parallelism=2": {"mesh.dcn.expert": 2},
    "shard_optimizer_over_data=true": {"compute.shard_optimizer": True},
    "ici_pipeline_parallelism=4 num_layers_per_pipeline_stage=2": {"compute.interleave": 2},
    "enable_diloco=true dcn_diloco_parallelism=2": {"diloco.sync_every": 36},
    "skip_step_on_spikes=true": {"faults.spikes": "skip", "faults.spike_sigmas": 6},
    "enable_wandb=true": {"run.wandb": "maxtext"},
    "cosine_learning_rate_final_fraction=0.5": {"optim.final_lr_fraction": 0.5},
    "steps=7 optim.lr=0.5 compute.remat=null": {"optim.lr": "0.5", "compute.remat": None},
    "model_name=llama2-7b head_dim=64 override_model_config=true": {"model.head_dim": 64},
    f"{GRAIN},0.3;gs://b/c*,0.7": {"data.train": {"a*": "0.3", "gs://b/c*": "0.7"}},
    f"{GRAIN} model_name=qwen3-8b grain_eval_files=e": {
        "data.tokenizer": "Qwen/Qwen3-8B",
        "data.eval": None,
    },
    f"{GRAIN} model_name=llama3.1-8b-Instruct": {
        "data.tokenizer": "meta-llama/Llama-3.1-8B-Instruct"
    },
    "dataset_type=tfds dataset_path=gs://b/ eval_interval=5": {
        "data.train": "gs://b/c4/en/3.1.0/*-train.tfrecord-*",
        "data.eval": "gs://b/c4/en/3.1.0/*-validation.tfrecord-*",
    },
    "dataset_type=hf hf_path=allenai/c4 hf_data_dir=en": {
        "data.train": "hf://datasets/allenai/c4:en:train"
    },
    "dataset_type=hf hf_path=parquet hf_train_files=a* use_sft=true "
    "sft_train_on_completion_only=true train_data_columns=[q,a]": {
        "data.train": "a*",
        "data.prompt_field": "q",
        "data.field": "a",
    },
}


@pytest.mark.parametrize("line", MEANINGS)
def test_keys_keep_their_meanings(line):
    keys = keys_of(line)
    assert {key: keys.get(key) for key in MEANINGS[line]} == MEANINGS[line]


REFUSED = {
    "use_audio=true moba=true": r"moba=true .* sparse attention.*\n.*use_audio=true",
    "stepz=10": "stepz is not a key .* did you mean steps",
    "steps=ten": "steps=ten should be like its default",
    "steps=2.5": "steps=2.5 should be like its default",
    "steps=0": "run.steps=0",
    "steps=0 lr_schedule_type=wsd": "run.steps=0",
    "steps": "steps does not exist",
    "steps=1 10": "'10' sets nothing",
    "model_name=deepseek3.2-671b": "671b is not supported: there is no sparse attention",
    "model_name=llama2-7b attention_sink=true": "attention_sink=true is not supported",
    "model_name=deepseek3-671b attention_sink=true": "attention_sink=true is not supported",
    "decoder_block=deepseek num_experts=8": "attention_type=global is not supported",
    "model_name=llama3-7b": "the nearest is llama",
    "model_name=llama2-7b head_dim=64": "head_dim=64 and model_name=llama2-7b disagree",
    "decoder_block=default": "decoder_block=default is not supported",
    "global_parameter_scale=3": "power of two",
    "quantization=int4": "the nearest is int8",
    "adamw_mask=embedding": "all but norms and biases",
    "adamw_mask=[norm,query]": "all but norms and biases",
    "adamw_mask=norm model_name=qwen2.5-7b": "all but norms and biases",
    "per_device_batch_size=0.1": "no sequence",
    "opt_type=muon": "set muon_consistent_rms=0.2",
    "lora.enable_lora=true": "lora.lora_rank=0 is not supported",
    "enable_lora=1 lora_rank=2 lora_alpha=1 lora_module_path=(": "matches no matrix",
    "enable_diloco=true enable_streaming_diloco=true": "needs 2 or more",
    "batch_size=8": "is a key of train_rl",
    "distillation.yml": "needs a teacher",
    "load_full_state_path=a": "give load_parameters_path",
    "dataset_type=grain": "needs grain_train_files",
    f"{GRAIN} packing=false": "always share rows",
    f"{GRAIN} use_sft=true": "only answers are learnt",
    "run_name=${steps}": "refers to another value",
}


@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(line):
    with pytest.raises(InputError, match=REFUSED[line]):
        keys_of(line)


def test_no_key_outside_the_translated_ones_is_dropped_in_silence():
    for kind in ("refused", "refused_with_data", "differs"):
        for why, keys in tables("keys")[kind].items():
            for key, default in keys.items():
                other = not default if isinstance(default, bool) else 7
                try:
                    said = "\n".join(
                        translate(["base.yml", *GRAIN.split(), f"{key}={other}"]).notes
                    )
                except InputError as error:
                    said = str(error)
                assert re.search(rf"{key}=.*{re.escape(why)}", said)
    assert "No effect: gcs_metrics (" in translate(["gcs_metrics=true"]).notes[-1]


def test_the_tables_name_only_keys_that_exist_and_the_manual_has_every_translated_one():
    text = json.dumps([[*tables("keys")[kind]] for kind in ("refused", "differs", "no_effect")])
    named = set(re.findall(r"\b(?:run|model|data|optim|lora|compute|faults)\.\w+", text))
    assert not [name for name in named if not any(key.startswith(name) for key in KEYS)]
    manual = set(re.findall(r"[\w.-]+", (ROOT / "docs/maxtext.md").read_text()))
    by_block = [key for keys in tables("keys")["by_block"].values() for key in keys]
    translated = {*tables("keys")["translated"], *tables("keys")["rl"], *by_block}
    assert not {*translated, *named_models()} - manual


@pytest.mark.parametrize("name", named_models())
def test_every_named_model_translates(name):
    assert keys_of(f"model_name={name}")["model.width"] == named_models()[name]["base_emb_dim"]


def test_files_the_model_words_and_variables_go_over_each_other_in_that_order(monkeypatch):
    Path("configs/models").mkdir(parents=True)
    Path("configs/gpu").mkdir()
    Path("configs/base.yml").write_text("steps: 5\nadam_b1: 0.8\nlog_period: 1\nadam_eps: 1.e-6\n")
    Path("configs/models/own.yml").write_text("base_emb_dim: 64\nvocab_size: 1_000")
    Path("configs/gpu/a.yml").write_text(
        "base_config: 'base.yml'\nmodel_name: own\nsteps: 6\nbase_emb_dim: 8\ngcs_metrics: True"
    )
    monkeypatch.setenv("M_ADAM_B1", "0.7")
    found = translate(["configs/gpu/a.yml", "learning_rate=3e-4"], 1)
    expected = {"run.steps": 6, "optim.beta1": 0.7, "optim.eps": 1e-6, "optim.lr": 3e-4}
    assert (expected | {"model.width": 64, "model.vocab_size": 1000}).items() <= found.keys.items()
    assert "No effect: gcs_metrics (" in found.notes[-1]


def test_data_that_a_line_does_not_train_on_is_reported():
    notes = translate(["dataset_type=synthetic", "hf_path=me/text", "dataset_path=d"], 1).notes
    assert "No effect: hf_path dataset_path (dataset_type=synthetic doesn't read it)." in notes
    assert any("random tokens" in note for note in translate(["steps=5"], 1).notes)


def test_the_config_of_an_earlier_release_keeps_its_meaning():
    Path("configs/models").mkdir(parents=True)
    Path("configs/base.yml").write_text(
        "{dataset_type: c4, dataset_name: 'c4/en:3.0.1', shared_experts: 1, base_moe_mlp_dim: 7168,"
        " enable_profiler: True, tile_batch_seq: 512, long_forgotten: 3, eval_interval: -1}"
    )
    Path("configs/models/mixtral-8x7b.yml").write_text(
        "{decoder_block: mistral, num_experts: 8, num_experts_per_tok: 2, base_mlp_dim: 14336}"
    )
    found = translate(["configs/base.yml", "model_name=mixtral-8x7b", "dataset_path=d"], 1)
    expected = {"model.experts": 8, "model.expert_width": 14336, "profile.start": 2}
    expected |= {"data.train": "d/c4/en/3.0.1/*-train.tfrecord-*"}
    assert expected.items() <= found.keys.items()
    assert "No effect: long_forgotten (" in found.notes[-1]
    assert keys_of("base_num_heads=32")["model.kv_heads"] == 32


def test_a_file_that_inherits_from_itself_is_refused():
    Path("a.yml").write_text("base_config: b.yml")
    Path("b.yml").write_text("base_config: a.yml")
    with pytest.raises(InputError, match=r"a\.yml, the base_config of .*b\.yml, inherits from"):
        keys_of("a.yml")


def test_what_is_printed_is_a_config_with_the_notes_as_comments():
    line = [*f"{GRAIN},1;b,3 per_device_batch_size=0.5 mu_dtype=bfloat16".split(), "run_name=a: #b"]
    printed = CliRunner().invoke(app, ["from-maxtext", *line, "--on", "v5p-16", "--slices", "3"])
    Path("a.yaml").write_text(printed.stdout)
    config = load_config("a.yaml")
    assert (config.data.batch_size, config.mesh.slices) == (12, 3)
    assert (config.run.dir, config.data.train) == ("maxtext_output/a: #b", {"a*": 1, "b": 3})
    assert "# Differs: mu_dtype=bfloat16" in printed.stdout
    as_json = CliRunner().invoke(app, ["from-maxtext", *line, "--devices", "24", "--json"])
    assert json.loads(as_json.stdout)["config"]["data"] == yaml.safe_load(printed.stdout)["data"]


def test_the_other_commands_get_the_same_config():
    words = [
        "model_name=qwen3.5-9b",
        "enable_lora=1",
        "lora_rank=2",
        "lora_alpha=2",
        *GRAIN.split(),
    ]
    words += ["lora_module_path=query|wo", "grain_train_files=a,1;b,3"]
    with command(as_json=True) as output:
        settings, _ = translated(words, output, devices=1)
    expected = make_config(translate(words, 1).keys)
    assert with_options(load_config(None, settings)) == with_options(expected)


def test_a_plan_has_the_lines_batch_and_chooses_the_layout():
    line = ["model_name=llama2-7b", "per_device_batch_size=1", "compile_topology=v5p-16"]
    planned = CliRunner().invoke(app, ["plan", "--maxtext", *line, "--yaml", "a.yaml"])
    assert planned.exit_code == 0, planned.output
    config = load_config("a.yaml")
    assert config.data.batch_size == 8 and config.compute.remat != "full"


@pytest.mark.parametrize(
    "topology, on, rows",
    [("tpu7x-128", "tpu7x-128", 256), ("tpu7x-4x4x4", "tpu7x-4x4x4", 256), ("a3", "h100-8", 16)],
)
def test_the_batch_is_for_each_device_of_the_topology(topology, on, rows):
    found = translate(["per_device_batch_size=2", f"compile_topology={topology}"])
    assert (found.on, found.keys["data.batch_size"]) == (on, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb", ["train --devices 2", "launch --hosts 2 --devices 1"], ids=["train", "launch"]
)
def test_a_line_trains_with_a_batch_for_all_the_devices(verb):
    line = (
        "base.yml base_emb_dim=16 base_num_query_heads=2 base_num_kv_heads=2 head_dim=8 steps=3 "
        "base_mlp_dim=32 base_num_decoder_layers=1 vocab_size=64 max_target_length=16 "
        "per_device_batch_size=3 dtype=float32 base_output_directory=out run_name=one"
    )
    assert command_json(*verb.split(), "--maxtext", *line.split())["steps"] == 3
    assert rows_of("out/one")[0]["tokens"] == 2 * 3 * 16
