"""What MLPerf Training's rules fix for each benchmark, and its logs don't say."""

from functools import cache

from slicewise.analysis.unknown import Maybe, Unknown
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import flops_per_token

# The runs of an official result, from `benchmark_meta.py` in mlperf-logging 4.1.68.
RUNS = {
    benchmark: runs
    for runs, benchmarks in {
        3: "gpt3 llama31_405b deepseekv3_671b qwen35_397b_grpo",
        5: "dlrm maskrcnn resnet retinanet ssd",
        10: "bert dlrm_dcnv2 dlrmv4 flux1 gnmt gnn gpt_oss_20b llama2_70b_lora llama31_8b minigo "
        "ncf rgat rnnt stable_diffusion transformer",
        40: "unet3d",
    }.items()
    for benchmark in benchmarks.split()
}
DROPPED = {"unet3d": 4}  # at each end; all others drop one

# These log a greatest length, which their samples don't fill. Their tokens can't be counted.
PADDED = ("bert", "dlrmv4", "gnmt", "llama2_70b_lora", "qwen35_397b_grpo", "rnnt", "transformer")

# The preset, the sequence length and the target loss.
_MODELS = {
    "gpt3": ("gpt3-175b", 2048, 2.69),
    "llama31_8b": ("llama3-8b", 8192, 3.3),
    "llama31_405b": ("llama3-405b", 8192, 5.6),
}


@cache
def benchmark_flops(benchmark: str) -> Maybe[float]:
    if benchmark.casefold() not in _MODELS:
        return Unknown(f"the FLOPs of {benchmark} are not known; a CSV can give flops_per_token")
    preset, length, _ = _MODELS[benchmark.casefold()]
    return flops_per_token(ModelConfig(preset=preset), length)


def benchmark_target(benchmark: str) -> Maybe[float]:
    model = _MODELS.get(benchmark.casefold())
    return model[2] if model else Unknown("the input does not say")
