"""MaxText for train_speed.py: its own training loop, held after each step until its next turn."""

import json
import os
import sys
import tempfile
import time

# It would otherwise look for Google Cloud's services.
UNSHARE = ["unshare", "--map-root-user", "--net"]
OFFLINE = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
MODULE = "maxtext.trainers.pre_train.train"
# Its fastest on a CPU. Its fused projections gain nothing there.
BEST_KEYS = ["remat_policy=none", "scan_layers=false"]
WIDE_VECTORS = {"XLA_FLAGS": "--xla_cpu_prefer_vector_width=512"}
_OFF = ["checkpointing", "goodput_recording", "gcp_goodput_metrics", "tensorboard"]


def command_line(job: dict, folder: str) -> list[str]:
    model, data = job["model"], job["data"]
    keys = {
        "base_num_decoder_layers": model["layers"],
        "base_emb_dim": model["width"],
        "base_num_query_heads": model["heads"],
        "base_num_kv_heads": model["heads"],
        "head_dim": model["width"] // model["heads"],
        "base_mlp_dim": model["mlp_width"],
        "vocab_size": model["vocab_size"],
        "per_device_batch_size": data["batch_size"],
        "max_target_length": data["seq_len"],
        "steps": 1000,
        "run_name": "benchmark",
        "base_output_directory": folder,
        "jax_cache_dir": f"{folder}/cache",
        "hardware": "cpu",
        "skip_jax_distributed_system": True,
        "dataset_type": "synthetic",
        "attention": "dot_product",
        "monitor_goodput": False,
    } | {f"enable_{name}": False for name in _OFF}
    return [f"{key}={value}" for key, value in keys.items()]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    log = tempfile.NamedTemporaryFile(prefix="maxtext-", suffix=".log", delete=False)  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    from importlib import import_module, metadata

    import jax
    from maxtext.common.metric_logger import MetricLogger
    from maxtext.utils import max_utils

    facts = {"name": ", ".join([f"MaxText {metadata.version('maxtext')}", *sys.argv[2:]])}
    count, record = (
        max_utils.calculate_num_params_from_pytree,
        MetricLogger.buffer_and_write_metrics,
    )
    started = []

    def counted(weights):
        return facts.setdefault("parameters", int(count(weights)))

    def held(logger, metrics, *others, **options):
        record(logger, jax.block_until_ready(metrics), *others, **options)
        reply = {"seconds": time.perf_counter() - started.pop()} if started else facts
        print(json.dumps(reply), file=replies)
        if not sys.stdin.readline():
            folder.cleanup()
            os.unlink(log.name)
            os._exit(0)
        started.append(time.perf_counter())

    max_utils.calculate_num_params_from_pytree = counted
    MetricLogger.buffer_and_write_metrics = held
    folder = tempfile.TemporaryDirectory()
    keys = [*command_line(json.loads(sys.argv[1]), folder.name), *sys.argv[2:]]
    import_module(MODULE).main([MODULE, *keys])


if __name__ == "__main__":
    main()
