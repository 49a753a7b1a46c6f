#!/bin/bash
# Check and then train on all hosts of a queued resource of TPU VMs:
#   tpu-vm.sh NAME ZONE best.yaml run.dir=runs/first data.train=corpus/ data.cache=cache
# Every host needs Python 3.11 or later, and a disk at /shared (or at $SHARED) with a clone of
# Slicewise, the config and the data. Each host's output is added to its ~/slicewise.log.
set -euo pipefail
name=$1 zone=$2 shared=$(printf %q "${SHARED:-/shared}")
shift 2

# By default gcloud starts 64 hosts and waits for them, while they wait for the rest.
on_every_host() {
  gcloud compute tpus queued-resources ssh "$name" --zone="$zone" \
    --node=all --worker=all --batch-size=all --command="$1"
}

on_every_host "python3 -m venv ~/venv && ~/venv/bin/pip install $shared/'slicewise[tpu]'"

# The job outlives the connection. Its two commands meet on different ports, since one host may
# start the second while another is still in the first.
job='JAX_COORDINATOR_PORT=8477 ~/venv/bin/slicewise check "$@" && exec ~/venv/bin/slicewise train "$@"'
on_every_host "cd $shared && trap '' HUP && setsid --fork bash -c $(printf '%q ' "$job" slicewise "$@") \
  </dev/null >>~/slicewise.log 2>&1"
