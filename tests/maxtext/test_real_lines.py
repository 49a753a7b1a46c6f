"""The settings of MaxText's tutorials, and of the recipes in AI-Hypercomputer/tpu-recipes."""

import re

import pytest
from support import ROOT

from slicewise import InputError
from slicewise.maxtext.line import tables
from slicewise.maxtext.translate import translate
from slicewise.spec.config_file import make_config
from slicewise.spec.mesh import mesh_shape
from slicewise.spec.objectives import with_options
from slicewise.spec.schedule import learning_rate

SHARED = (
    "attention=flash gcs_metrics=True dataset_type=synthetic enable_checkpointing=False steps=30 "
    "sa_block_q=1024 sa_block_q_dkv=2048 sa_block_q_dq=2048 base_output_directory=gs://b run_name=r"
)
PUBLISHED = [
    (
        "src/maxtext/configs/base.yml run_name=r base_output_directory=gs://b "
        "dataset_type=synthetic steps=10",
        (8, 1),
        {"run.dir": "gs://b/r", "data.batch_size": 96, "optim.decay_all": True},
    ),
    (
        "MaxText/configs/base.yml model_name=gpt3-175b per_device_batch_size=3 "
        f"ici_fsdp_parallelism=-1 remat_policy=full reuse_example_batch=1 {SHARED}",
        (256, 1),
        {"model.layers": 96, "data.batch_size": 768, "checkpoint.every": 0},
    ),
    (
        "model_name=llama2-70b per_device_batch_size=3 ici_fsdp_parallelism=1 "
        "ici_fsdp_transpose_parallelism=-1 ici_tensor_parallelism=1 use_iota_embed=True "
        f"remat_policy=qkv_proj_offloaded max_target_length=4096 {SHARED}",
        (256, 1),
        {"mesh.ici.fsdp": -1, "compute.remat": "qkv_offloaded", "data.seq_len": 4096},
    ),
    (
        "model_name=llama3.1-405b per_device_batch_size=1 ici_fsdp_parallelism=256 "
        "dcn_fsdp_parallelism=2 remat_policy=custom decoder_layer_input=offload "
        f"max_target_length=8192 use_iota_embed=True reuse_example_batch=1 {SHARED}",
        (512, 2),
        {"mesh.dcn.fsdp": 2, "compute.remat": "full_offloaded", "model.rope_scaling.factor": 8},
    ),
    (
        "model_name=gemma3-12b per_device_batch_size=1 num_vocab_tiling=16 remat_policy=custom "
        "decoder_layer_input=device query_proj=remat max_target_length=32768 profiler=xplane "
        "skip_first_n_steps_for_profiler=10 profiler_steps=2 dataset_path=gs://d "
        f"tokenizer_path=assets/tokenizer.gemma3 {SHARED}",
        (256, 1),
        {"compute.remat": "full", "profile.start": 11, "profile.steps": 2, "model.window": 1024},
    ),
]
# Each has the keys that set it apart, and all have those that Ironwood's recipes tune.
TUNED = (
    f"maxtext/configs/base.yml {SHARED} use_tokamax_splash=True use_splash_scheduler=True "
    "use_max_logit_estimate=30 sa_q_layout=SEQ_MINOR local_use_splash_scheduler=False "
    "dq_reduction_steps=3 cost_estimate_flops_fwd=5000000000000 use_gmm_v2=True "
    "wi_tile_fwd_buffer_count=2 tile_batch_seq=512 tile_embed_dim=1024 use_custom_sort_vjp=True "
    "fsdp_shard_on_exp=True shard_exp_on_fsdp=True use_2d_fsdp_sharding=True output_dir=gs://o "
    "moe_fsdp_use_two_stage_all_gather=True dense_fsdp_use_two_stage_all_gather=True "
    "profile_periodically_period=10000 allow_split_physical_axes=True dataset_path=gs://d "
    "float32_weight_sum=False grad_dtype=bfloat16 skip_jax_distributed_system=True"
)
FP8 = (
    "quantization=fp8_full use_qwix_quantization=True "
    "weight_quantization_calibration_method=fixed,-224,224"
)
IRONWOOD = [
    (
        f"model_name=deepseek3-671b per_device_batch_size=8.0 attn_logits_soft_cap=15 {FP8} "
        "ici_fsdp_transpose_parallelism=2 max_target_length=4096 mu_dtype=bfloat16",
        512,
        {"model.attention_softcap": 15, "optim.moments_dtype": "bfloat16", "data.batch_size": 4096},
    ),
    (
        "model_name=deepseek3-671b use_random_routing=True dataset_type='grain' "
        "grain_train_files=/d/*.arrayrecord checkpoint_storage_concurrent_gb=400",
        512,
        {"model.random_routing": True, "data.train": "/d/*.arrayrecord"},
    ),
    (
        "model_name=gpt-oss-120b per_device_batch_size=10.0 use_random_routing=True mlpwo=offload "
        "remat_policy=custom ici_fsdp_parallelism=64 ici_data_parallelism=8",
        512,
        {"mesh.ici.data": 8, "compute.remat": "full_offloaded"},
    ),
    (f"model_name=qwen3-235b-a22b per_device_batch_size=16.0 {FP8}", 512, {"model.experts": 128}),
    (
        "model_name=llama3.1-70b per_device_batch_size=0.125 ici_context_parallelism=8 "
        "max_target_length=131072 opt_type=adam_pax",
        512,
        {"data.batch_size": 64, "mesh.ici.context": 8, "mesh.ici.tensor": None},
    ),
    (
        "model_name=llama3.1-8b override_model_config=true head_dim=256 base_num_query_heads=16 "
        "base_num_kv_heads=4 per_device_batch_size=0.0078125 max_target_length=10485760 "
        "packing=false use_jax_splash=false context_parallel_strategy=ring ring_scan_unroll=16 "
        "ici_context_parallelism=128 ici_fsdp_parallelism=1",
        128,
        {"data.batch_size": 1},
    ),
    ("model_name=gemma4-26b per_device_batch_size=16", 128, {"model.expert_width": 704}),
    ("model_name=gemma4-e2b scan_layers=False ici_data_parallelism=4", 128, {"model.layers": 35}),
    (
        "model_name=gemma4-31b ici_fsdp_parallelism=16 ici_fsdp_transpose_parallelism=8",
        128,
        {"mesh.ici.fsdp": 128},
    ),
]
LOADED = "model_name=llama3.1-8b-Instruct load_parameters_path=c/0/items"
GSM8K = "hf_path=openai/gsm8k hf_data_dir=main train_data_columns=['question','answer']"
LORA = "lora.enable_lora=True lora.lora_rank=16 lora.lora_alpha=32.0"
TEACHER = "teacher_overrides.model_name=qwen3-8b teacher_overrides.load_parameters_path=t/0/items"
TUTORIALS = [
    (
        "model_name=deepseek2-16b per_device_batch_size=1 dataset_type=hf hf_path=allenai/c4 "
        "hf_data_dir=en eval_interval=5 eval_steps=10 hf_eval_split=validation",
        (8, 1),
        {"model.shared_experts": 2, "data.eval": "hf://datasets/allenai/c4:en:validation"},
    ),
    (
        "src/MaxText/configs/base.yml load_parameters_path=c model_name='llama2-7b' "
        "dataset_path=gs://d per_device_batch_size=.25",
        (8, 1),
        {"data.train": "gs://d/c4/en/3.0.1/*-train.tfrecord-*", "mesh.ici.tensor": 4},
    ),
    (
        f"{LOADED} hf_path=me/chats train_split=train train_data_columns=['messages']",
        (8, 1),
        {"data.train": "hf://datasets/me/chats:train", "data.field": "messages", "optim.lr": 2e-5},
    ),
    (
        f"maxtext.trainers.post_train.sft.train_sft {LOADED} enable_single_controller=True",
        (256, 1),
        {
            "data.train": "hf://datasets/HuggingFaceH4/ultrachat_200k:train_sft",
            "data.tokenizer": "meta-llama/Llama-3.1-8B-Instruct",
        },
    ),
    (
        f"src/maxtext/configs/post_train/sft.yml {LOADED} hf_path=parquet hf_train_files=a.parquet "
        "ici_expert_parallelism=-1 ici_fsdp_parallelism=4 hf_access_token=secret",
        (8, 1),
        {"data.train": "a.parquet", "mesh.ici.fsdp": -1, "mesh.ici.expert": None},
    ),
    (
        f"{LOADED} {GSM8K} weight_dtype=bfloat16 enable_nnx=True pure_nnx_decoder=True "
        "enable_lora=True lora_rank=16 lora_alpha=8 chat_template_path=templates/math_qa.json",
        (8, 1),
        {"lora.rank": 16, "lora.alpha": 8, "data.prompt_field": "question", "data.field": "answer"},
    ),
    (
        f"model_name=gemma4-e2b dataset_type=synthetic {LORA} lora.lora_weight_qtype=int8 "
        "lora.lora_tile_size=32",
        (8, 1),
        {"lora.base_dtype": "int8"},
    ),
    (
        "model_name=qwen3-0.6b dataset_type=hf hf_path=argilla/pairs eval_interval=0 use_dpo=1 "
        "train_data_columns=['input','chosen','rejected'] dpo.algo=dpo",
        (8, 1),
        {"objective.name": "dpo", "optim.lr": 5e-7, "data.tokenizer": "Qwen/Qwen3-0.6B"},
    ),
    (
        f"post_train/distillation.yml student_overrides.model_name=qwen3-0.6b {TEACHER} "
        "student_overrides.base_num_decoder_layers=24 distill_alpha=0.9 distill_temperature=2.0",
        (8, 1),
        {
            "objective.teacher": "t/0/items@model_name=qwen3-8b",
            "objective.lm_weight": pytest.approx(0.1 / 3.7),
            "model.layers": 24,
        },
    ),
    (
        f"{LOADED} chips_per_vm=8 loss_algo=gspo-token rl.use_agentic_rollout=True",
        (8, 1),
        {
            "objective.importance_sampling_level": "sequence",
            "objective.max_tokens": 768,
            "data.train": "hf://datasets/openai/gsm8k:main:train",
            "run.steps": 4,
        },
    ),
    (
        "src/maxtext/trainers/post_train/rl/train_rl.py post_train/rl.yml model_name=qwen3-30b-a3b "
        "load_parameters_path=c num_batches=500 num_test_batches=10 rl.num_generations=8 "
        "rl.grpo_beta=0.05 rl.epsilon_high=0.28 decode_sampling_top_k=50 batch_size=256 "
        "dataset_name=nvidia/OpenMathInstruct-2 hf_train_files=hf://datasets/n/o/*.parquet "
        "eval_mode=pass_at_1 train_micro_batch_size=16 rollout_data_parallelism=16 debug=True "
        "enable_dp_attention=True hbm_utilization_vllm=0.75 max_num_seqs=256 kv_cache_buffer=512 "
        "vllm_hf_overrides={} enable_tunix_perf_metrics=True data_template_path=a.json",
        (128, 1),
        {"objective.generations": 8, "objective.beta": 0.05, "optim.accumulate": 2},
    ),
    (
        "model_name=qwen3-8b dataset_path=gs://d dataset_name='c4/en:3.0.1' enable_diloco=true "
        "tokenizer_path=maxtext/assets/tokenizers/qwen3-tokenizer enable_streaming_diloco=true "
        "dcn_diloco_parallelism=2 diloco_sync_period=37 num_diloco_fragments=37 "
        "use_sequential_layers=false num_communication_overlapping_steps=2",
        (128, 2),
        {"diloco.fragments": 37, "diloco.sync_every": 37, "diloco.alpha": 0, "mesh.slices": 2},
    ),
]
LINES = [*PUBLISHED, *((f"{TUNED} {a}", (n, 1), b) for a, n, b in IRONWOOD), *TUTORIALS]
LACKING = {
    f"{LOADED} use_dpo=1 dpo.algo=orpo": "dpo.algo=orpo",
    f"{LOADED} {GSM8K} {LORA} lora_restore_path=a": "lora.lora_restore_path",
    f"{GSM8K} formatting_func_path=a.b formatting_func_kwargs={{}}": "formatting_func_path",
    f"{TEACHER} distill_beta=1.0 distill_layer_indices=[2,5]": "distill_beta",
    f"{TEACHER} distill_alpha_end=0.5 distill_alpha_schedule=cosine": "distill_alpha_end",
    "configs/sft-vision-chartqa.yml max_num_images_per_example=1": "use_multimodal",
    "dataset_type=olmo_grain olmo_index_path=a.json": "dataset_type=olmo_grain",
    "enable_diloco=true load_full_state_path=a": "load_full_state_path",
}


@pytest.mark.parametrize("line, job, expected", LINES, ids=range(len(LINES)))
def test_a_line_translates_and_fits_its_hardware(line, job, expected):
    found = translate(line.split(), job[0])
    assert {key: found.keys.get(key) for key in expected} == expected
    assert "secret" not in repr(found)
    mesh_shape(with_options(make_config(found.keys)), *job)


def test_what_stops_a_line_is_listed_as_missing():
    missing = (ROOT / "docs/maxtext.md").read_text().partition("has that we don't")[2]
    for line, key in LACKING.items():
        with pytest.raises(InputError, match=rf"^MaxText's {re.escape(key)}\S* is not supported"):
            translate(line.split(), 8)
        assert f"`{key}`" in missing
    reasons = tables("keys")["refused"] | tables("keys")["refused_with_data"]
    unlisted = [keys for keys in reasons.values() if not any(f"`{k}" in missing for k in keys)]
    assert not unlisted


def test_the_rate_of_reinforcement_learning_is_that_of_its_own_schedule():
    import optax

    config = make_config(translate(["rl.yml", *LOADED.split(), "num_batches=30"], 1).keys)
    theirs = optax.warmup_cosine_decay_schedule(0.0, 3e-6, 3, 30, 0.0)
    ours = [learning_rate(config.optim, step + 1, config.steps) for step in range(30)]
    assert ours == pytest.approx([float(theirs(step)) for step in range(30)], abs=1e-11)
