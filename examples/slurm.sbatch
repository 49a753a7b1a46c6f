#!/bin/bash
# Llama 3 8B on four hosts of eight GPUs. Each host is a slice.
# Submit it from a folder on a shared disk: sbatch examples/slurm.sbatch
#SBATCH --job-name=slicewise
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Five minutes before the limit, the run saves and exits. Submit it again to resume.
#SBATCH --signal=TERM@300

srun --kill-on-bad-exit=1 slicewise train llama3-8b \
  run.dir=runs/llama3-8b optim.accumulate=16 \
  data.train=corpus/ data.tokenizer=tokenizer.json data.cache=cache
