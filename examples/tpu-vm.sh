#!/bin/bash
# GPT-3 175B on a queued resource of four v6e-256 slices: tpu-vm.sh NAME ZONE
# Every host needs Python 3.11 or later, and a disk at /shared with a clone of Slicewise and the data.
set -euo pipefail
name=$1 zone=$2

on_every_host() {
  gcloud compute tpus queued-resources ssh "$name" --zone="$zone" --node=all --worker=all --command="$1"
}

on_every_host "python3 -m venv ~/venv && ~/venv/bin/pip install '/shared/slicewise[tpu]'"
on_every_host "cd /shared && ~/venv/bin/slicewise train gpt3-175b run.dir=runs/gpt3 mesh.slices=4 \
  data.train=corpus/ data.tokenizer=tokenizer.json data.cache=cache"
