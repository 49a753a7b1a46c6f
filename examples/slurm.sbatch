#!/bin/bash
# Llama 3 8B on four hosts of eight GPUs. Each host is a slice.
# Submit it from a folder on a shared disk: sbatch examples/slurm.sbatch
#SBATCH --job-name=slicewise
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Five minutes before the limit, the run saves and exits, and is queued again below.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Once one task has ended, the others have two minutes to end with an exit code of their own.
srun --wait=120 slicewise train llama3-8b \
  run.dir=runs/llama3-8b optim.accumulate=16 \
  data.train=corpus/ data.tokenizer=tokenizer.json data.cache=cache
code=$?

# srun gives its tasks' highest code. Another try can't cure bad input (2), nor as a rule an error
# that every host raised (1). Anything else is a lost host, a hang, a bad chip or a preemption.
if ((code > 2 && ${SLURM_RESTART_COUNT:-0} < 100)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
