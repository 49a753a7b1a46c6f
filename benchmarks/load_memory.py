"""Peak memory while loading a 2 GB model in 8 shards, beside transformers. For Linux."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

MAKE = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    num_hidden_layers=20, hidden_size=2048, intermediate_size=5632, num_key_value_heads=4
)
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
for weight in model.to_empty(device="cpu").parameters():
    weight.data.uniform_(-0.02, 0.02)
model.save_pretrained(sys.argv[1], max_shard_size="270MB")
"""
LOAD = {
    "Slicewise": "import slicewise; slicewise.load(sys.argv[1])",
    # Its weights are mapped from the files, and count once they have been read.
    "transformers": "import transformers as t; [p.max() for p in "
    "t.AutoModelForCausalLM.from_pretrained(sys.argv[1]).parameters()]",
}
MEASURE = """
import re, sys, time
started = time.perf_counter()
{}
status = open("/proc/self/status").read()
print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", status)[1])
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    peer = parser.parse_args().peer_python
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([peer, "-c", MAKE, folder], check=True, capture_output=True)
        sizes = [file.stat().st_size / 1e9 for file in Path(folder).glob("*.safetensors")]
        bound = sum(sizes) + 2 * max(sizes)
        print(f"{sum(sizes):.2f} GB in {len(sizes)} shards; with two shards more, {bound:.2f} GB")
        peaks = []
        for python, (name, code) in zip((sys.executable, peer), LOAD.items(), strict=True):
            command = [python, "-c", MEASURE.format(code), folder]
            seconds, kib = subprocess.run(command, check=True, capture_output=True).stdout.split()
            peaks.append(int(kib) * 1024 / 1e9)
            print(f"{name}: {peaks[-1]:.2f} GB for the whole process, in {float(seconds):.1f} s")
        print(f"Ratio of peaks: {peaks[0] / peaks[1]:.2f}")
